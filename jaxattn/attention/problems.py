"""Check the arguments of an attention call, and put them in the form that the backends take."""

import dataclasses
import functools
from collections.abc import Collection
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxattn.attention.ranges import mask_of_bits, mask_of_ranges
from jaxattn.attention.tree import with_tree
from jaxattn.backends.problem import Pages, Problem
from jaxattn.cache import Batch, KVCache, LatentCache
from jaxattn.cache.paged import PooledCache
from jaxattn.core import checks, options, placement, rules
from jaxattn.core.checks import Floats, Indices
from jaxattn.core.lengths import Lengths
from jaxattn.core.masks import Mask
from jaxattn.core.metadata import check_offsets
from jaxattn.core.options import OPTIONS, VARLEN_OPTIONS, Given, Option, Options
from jaxattn.core.pool import CACHE_DTYPES, FLOAT_DTYPES, QUERY_DTYPES, Pool


def paged_problem(
    q: ArrayLike, cache: KVCache, batch: Batch, *, layer: ArrayLike | None = None, **given: Any
) -> Problem:
    """`given` are options. Index values are not checked."""
    checks.instance("cache", cache, KVCache, see="mla_attention" if isinstance(cache, LatentCache) else "KVCache.wrap")
    pages = cache._layer(layer)
    return _problem_on_pages(_parse_queries(q, pages.pool), pages, batch, cache.num_kv_heads, given)


def latent_problem(
    q_latent: ArrayLike,
    q_rope: ArrayLike,
    cache: LatentCache,
    batch: Batch,
    *,
    layer: ArrayLike | None = None,
    **given: Any,
) -> Problem:
    checks.instance("cache", cache, LatentCache, see="LatentCache.wrap")
    rules.check_has_latent_scale(given.get("scale"))
    q = checks.tensor("q_latent", q_latent, "T, Hq, latent_dim", QUERY_DTYPES)
    rope = checks.tensor("q_rope", q_rope, "T, Hq, rope_dim", [q.dtype])
    rules.check_latent_query_shapes(q.shape, rope.shape, cache.latent_dim, cache.rope_dim)
    _check_rows("q_latent", q)
    return dataclasses.replace(_problem_on_pages(q, cache._layer(layer), batch, 1, given), q_rope=rope)


def check_indices(problem: Problem, cache: PooledCache, batch: Batch) -> None:
    """As far as `JAXATTN_CHECK` asks for it, or it is free."""
    if checks.checking():
        batch._check(cache, problem.lengths.num_tokens, problem.mask.left, problem.mask.ranges)
    if checks.checking() or not checks.is_traced(batch):
        batch._check_shards(cache, problem.lengths.num_tokens)


def varlen_problem(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    query_start_loc: Indices,
    key_start_loc: Indices,
    *,
    k_scale: Floats,
    v_scale: Floats,
    **given: Any,
) -> Problem:
    k = checks.tensor("k", k, "total_keys, Hkv, D", CACHE_DTYPES)
    v = checks.tensor("v", v, "total_keys, Hkv, Dv", CACHE_DTYPES)
    if (k.shape[:2], k.dtype) != (v.shape[:2], v.dtype):
        found = f"{k.dtype}{k.shape} and {v.dtype}{v.shape}"
        raise ValueError(f"k and v must have one shape and dtype, but for their last axis; got {found}")
    starts = checks.indices("query_start_loc", query_start_loc, 1)
    key_starts = checks.indices("key_start_loc", key_start_loc, 1)
    if starts.shape != key_starts.shape or not starts.size:
        raise ValueError(
            f"query_start_loc and key_start_loc must both have shape [B + 1], got {starts.shape} and {key_starts.shape}"
        )
    # Unpaged keys are a pool of one-token pages.
    data = [(x.view(np.uint8) if x.itemsize == 1 else x)[:, None] for x in placement.replicated((k, v))]
    pages = KVCache.wrap(data, dtype=k.dtype, k_scale=k_scale, v_scale=v_scale)._layer(None)
    q = _parse_queries(q, pages.pool)
    checked = _parse_options(given, VARLEN_OPTIONS, q, len(starts) - 1, pages.pool.num_kv_heads)
    if checks.checking():
        checks.on_host(functools.partial(check_offsets, "query_start_loc", limit=len(q)), starts)
        checks.on_host(functools.partial(check_offsets, "key_start_loc", limit=len(k)), key_starts)
    lengths = Lengths(starts, None, key_starts, num_tokens=len(q), max_keys=len(k))
    return _problem(q, pages, None, lengths, checked)


def _problem_on_pages(q: jax.Array, pages: Pages, batch: Batch, kv_heads: int, given: Given) -> Problem:
    checks.instance("batch", batch, Batch)
    lengths = batch._lengths(q.shape[0], batch.max_pages * pages.pool.page_size)
    checked = _parse_options(given, OPTIONS, q, batch.num_requests, kv_heads)
    return _problem(q, pages, batch.block_table, lengths, checked)


def _problem(q: jax.Array, pages: Pages, table: jax.Array | None, lengths: Lengths, checked: Given) -> Problem:
    mask = Mask(*options.window_of(checked))
    if checked["tree_mask"] is not None:
        mask = with_tree(mask, lengths, checked["tree_mask"], checked["tree_positions"])
    elif checked["key_ranges"] is not None:
        mask = mask_of_ranges(lengths, checked["key_ranges"])
    elif checked["mask"] is not None:
        mask = mask_of_bits(lengths, checked["mask"])
    return Problem(q, pages, table, lengths, mask, Options.of(checked))


def _parse_queries(given: ArrayLike, pool: Pool) -> jax.Array:
    q = checks.tensor("q", given, "T, Hq, D", QUERY_DTYPES)
    rules.check_query_shape(q.shape, pool.num_kv_heads, pool.head_dim)
    _check_rows("q", q)
    return q


def _check_rows(name: str, q: jax.Array) -> None:
    if q.shape[0] * q.shape[1] >= 2**30:
        raise ValueError(f"{name} must have fewer than 2**30 tokens times heads, got shape {q.shape}; split the batch")


def _parse_options(given: Given, table: Collection[Option], q: jax.Array, num_requests: int, kv_heads: int) -> Given:
    static = {option.name: given.get(option.name) for option in table if not option.is_array}
    if checks.is_traced(static):
        name = next(name for name, value in static.items() if checks.is_traced(value))
        raise TypeError(f"{name} is traced, but must be a Python value: mark it static in jax.jit")
    tokens, heads, head_dim = q.shape
    convert = functools.partial(_convert, {"T": tokens, "B": num_requests, "Hq": heads, "Hkv": kv_heads})
    given = options.with_scale(given, head_dim)
    return options.read(given, convert, q_dtype=q.dtype, q_is_fp8=q.dtype.itemsize == 1, table=table)


def _convert(sizes: dict[str, int], option: Option, value: Any) -> Any:
    if option.kind == "dtype":
        return checks.dtype_among(option.name, value, FLOAT_DTYPES)
    if option.kind == "booleans":
        return checks.booleans(option.name, value, ", ".join(option.shapes[0]))
    if option.kind == "bits":
        array = np.asarray(value) if isinstance(value, list | tuple) else value
        return checks.tensor(option.name, array, ", ".join(option.shapes[0]), [np.dtype(bool), np.dtype(np.uint8)])
    if option.kind == "indices":
        return checks.indices(option.name, value, len(option.shapes[0]))
    shapes = option.allowed_shapes(sizes)
    return checks.floats(option.name, value, shapes, positive=option.positive, logits=option.logits)
