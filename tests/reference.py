"""Attention and fp8 from their definitions, in float64. Nothing here uses jaxattn or JAX."""

import ml_dtypes
import numpy as np


def attention(
    q,
    k,
    v,
    *,
    causal=True,
    scale=None,
    sliding_window=None,
    window=(None, None),
    soft_cap=None,
    alibi_slopes=None,
    sinks=None,
    key_ranges=None,
    mask=None,
):
    """One request: q is [Lq, Hq, D], k is [Lk, Hkv, D] and v is [Lk, Hkv, Dv]. Returns out and lse."""
    q, k, v = (np.asarray(x, np.float64) for x in (q, k, v))
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    scores = q.transpose(1, 0, 2) @ k.transpose(1, 2, 0) * (q.shape[2] ** -0.5 if scale is None else scale)
    distance = np.arange(len(k)) - np.arange(len(k) - len(q), len(k))[:, None]
    if soft_cap:
        scores = soft_cap * np.tanh(scores / soft_cap)
    if alibi_slopes is not None:
        scores -= np.asarray(alibi_slopes, np.float64)[:, None, None] * np.abs(distance)
    left, right = (sliding_window - 1, 0) if sliding_window else window
    hidden = (causal & (distance > 0)) | (distance < -(np.inf if left is None else left))
    hidden |= distance > (np.inf if right is None else right)
    if key_ranges is not None:
        begin, end = np.asarray(key_ranges).reshape(-1, 2).T[..., None]
        hidden = (np.arange(len(k)) < begin) | (np.arange(len(k)) >= end)
    if mask is not None:
        bits = np.unpackbits(mask, axis=1, bitorder="little") if mask.dtype == np.uint8 else mask
        hidden = bits[:, : len(k)] == 0
    scores[:, hidden] = -np.inf
    lse = np.logaddexp.reduce(scores, axis=2, initial=-np.inf)
    if sinks is not None:
        lse = np.logaddexp(lse, np.asarray(sinks, np.float64)[:, None])
    weights = np.exp(scores - np.where(np.isinf(lse), 0, lse)[..., None])
    return (weights @ v.transpose(1, 0, 2)).transpose(1, 0, 2), lse.T


def quantise(x, scale, dtype):
    """The fp8 array that stores x."""
    largest = float(ml_dtypes.finfo(dtype).max)
    with np.errstate(over="ignore", invalid="ignore"):
        return np.clip(np.asarray(x, np.float32) / np.float32(scale), -largest, largest).astype(dtype)
