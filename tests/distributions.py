"""The exact distributions that the samplers draw from, in float64 and by sorting, and a test of their frequencies."""

import numpy as np
from scipy import special, stats


def filtered(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, joint=False):
    """One row's probabilities."""
    logits = np.asarray(logits, np.float64)
    if temperature == 0:
        return np.eye(len(logits))[logits.argmax()]
    probs = special.softmax(logits / temperature)
    keep = logits >= np.sort(logits)[-top_k] if 0 < top_k < len(logits) else np.ones(len(logits), bool)
    if top_p < 1:
        descending = np.sort(probs if joint else probs[keep])[::-1]
        keep &= probs >= descending[np.searchsorted(descending.cumsum(), top_p * descending.sum())]
    keep &= probs >= min_p * probs.max()
    return probs * keep / probs[keep].sum()


def follows(tokens, probs):
    """Whether `tokens` lie in the support of `probs`, and pass a chi-square test that 1 fair sample in 10,000 fails."""
    counts, support = np.bincount(np.asarray(tokens), minlength=len(probs)), probs > 0
    if counts[support].sum() != len(tokens):
        return False
    return support.sum() == 1 or stats.chisquare(counts[support], len(tokens) * probs[support]).pvalue > 1e-4
