"""Random trees of draft tokens, and their attention computed one root-to-leaf path at a time."""

import numpy as np

from tests import reference


def random_trees(case, width, seed=0):
    """The mask, and for each request that fits it the tokens on the way to each of its tokens."""
    rng, mask, paths = np.random.default_rng(seed), np.zeros((len(case.q), width), bool), []
    for start, (count, _) in zip(case.starts, case.lengths, strict=False):
        own = []
        for token in range(count):
            parent = token - 1 if count > width else rng.integers(max(token - 4, -1), token)
            own.append([*(own[parent] if parent >= 0 else []), token])
            mask[start + token, own[-1] if count <= width else []] = True
        paths.append(own)
    return mask, paths


def path_by_path(case, paths, **options):
    out, lse = np.zeros(case.q.shape), np.full(case.q.shape[:2], -np.inf)
    for start, own, request in zip(case.starts, paths, case.requests, strict=False):
        q, k, v = (x.astype(np.float64) for x in request)
        context = len(k) - len(q)
        for path in own:
            keys = [*range(context), *(context + token for token in path)]
            row = start + path[-1]
            out[row : row + 1], lse[row : row + 1] = reference.attention(q[path[-1:]], k[keys], v[keys], **options)
    return out, lse
