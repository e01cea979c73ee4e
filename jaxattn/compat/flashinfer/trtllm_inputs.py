"""The arguments that the TRT-LLM calls share: their caches, block tables, query offsets and masks."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.cache.batch import Batch
from jaxattn.cache.kv_cache import KVCache
from jaxattn.compat.common import check_among, wrap
from jaxattn.compat.flashinfer import nvfp4
from jaxattn.core import checks, fp8
from jaxattn.core.rules import INT32_MAX, MAX_TREE_TOKENS, Window


def check_backend(backend: str, names: Collection[str]) -> None:
    """It chooses among FlashInfer's kernels, so only its spelling matters."""
    check_among("backend", backend, names)


def check_dense(uses_spcompress: bool | None) -> None:
    if uses_spcompress:
        raise NotImplementedError("jaxattn does not implement uses_spcompress, which drops keys; leave it at None")


def check_batch_size(batch_size: Any, num_requests: int) -> None:
    if not checks.is_traced(batch_size) and batch_size != num_requests:
        raise ValueError(f"batch_size is {batch_size}, but seq_lens has {num_requests} entries")


def paged_inputs(
    kv_cache: Any, layout: str, bmm2_scale: Any, block_tables: Any, *, shared_pages: bool
) -> tuple[KVCache, jax.Array]:
    """The cache and one block table. Without `shared_pages`, the keys and the values come with a table each."""
    cache = wrap(kv_cache, layout, v_scale=bmm2_scale)
    if shared_pages:
        return cache, checks.indices("block_tables", block_tables, 2)
    tables = table_pair(block_tables)
    if not isinstance(cache.data, tuple):
        raise NotImplementedError("jaxattn implements uses_shared_paged_kv_idx=False only for a (k, v) pair of caches")
    data, table = _copy_listed(cache.data, tables)
    return dataclasses.replace(cache, data=data), table


def nvfp4_inputs(
    halves: Sequence[nvfp4.Packed], dtype: np.dtype, bmm2_scale: Any, block_tables: Any, *, shared_pages: bool
) -> tuple[KVCache, jax.Array]:
    """`paged_inputs` for an NVFP4 cache. It decodes the listed pages, or the whole cache if that is smaller."""
    if shared_pages:
        table = checks.indices("block_tables", block_tables, 2)
        if table.size < len(halves[0][0]):
            halves, table = _copy_listed(halves, jnp.stack([table, table], axis=1))
    else:
        halves, table = _copy_listed(halves, table_pair(block_tables))
    k, v = (nvfp4.decode(half, dtype) for half in halves)
    return wrap((k, v), "NHD", v_scale=bmm2_scale), table


def _copy_listed(halves: Sequence[Any], tables: jax.Array) -> tuple[tuple[Any, Any], jax.Array]:
    """The kernels follow one table, so the listed pages are copied to where their keys and values have one index."""

    def take(half: Any, pages: jax.Array) -> Any:
        return jax.tree.map(lambda array: array.at[pages.ravel()].get(mode="clip"), half)

    num_pages = len(jax.tree.leaves(halves)[0])
    exists = ((tables >= 0) & (tables < num_pages)).all(axis=1)
    table = jnp.where(exists, jnp.arange(exists.size, dtype=jnp.int32).reshape(exists.shape), -1)
    return (take(halves[0], tables[:, 0]), take(halves[1], tables[:, 1])), table


def interleaves_scales(backend: str, query_dtype: np.dtype) -> bool:
    """Whether the kernel that FlashInfer would run reads NVFP4 values' scales interleaved. XQA takes no fp8 queries."""
    if backend == "auto" and query_dtype not in fp8.FORMATS:
        raise ValueError(
            "with an NVFP4 cache, name the backend that it was written for: 'trtllm-gen' has the values' scales "
            "interleaved, and 'xqa' has them in order. FlashInfer's 'auto' decides by the GPU."
        )
    return backend != "xqa"


def table_pair(block_tables: Any) -> jax.Array:
    tables = checks.indices("block_tables", block_tables, 3)
    if tables.shape[1] != 2:
        raise ValueError(f"block_tables must have shape [B, 2, max_pages], for keys and values; got {tables.shape}")
    return tables


def decode_batch(num_tokens: int, q_len_per_req: Any, starts: Any, seq_lens: Any, table: jax.Array) -> Batch:
    """Without `starts`, the number of requests follows from the queries, and later entries are padding."""
    if starts is not None:
        return Batch(starts, seq_lens, table)
    each = checks.static_int("q_len_per_req", q_len_per_req, minimum=1)
    seq_lens = checks.indices("seq_lens", seq_lens, 1)
    requests, spare = divmod(num_tokens, each)
    if spare or requests > len(seq_lens):
        raise ValueError(f"query must have B * q_len_per_req = {len(seq_lens) * each} rows, got {num_tokens}")
    return Batch(np.arange(requests + 1) * each, seq_lens[:requests], table[:requests])


def parse_drafts(mask: Any, width: Any, batch: Batch, num_tokens: int, *, ragged: bool) -> jax.Array | None:
    """XQA's packed `mask` among up to `width` new tokens, as bool `[T, width]`."""
    if mask is None or checks.static_int("q_len_per_req or max_q_len", width, minimum=1) == 1:
        return None
    words = checks.tensor("mask", mask, "T, words" if ragged else "B, q_len_per_req, words", [np.dtype(np.uint16)])
    size = -(-width // 32) * 2
    wanted = (len(words), size) if ragged else (batch.num_requests, width, size)
    if words.shape != wanted or (ragged and not checks.is_traced(batch) and len(words) < batch.query_start_loc.max()):
        raise ValueError(f"mask must have a row of {size} words for each new token, got shape {words.shape}")
    words = words.reshape(-1, size)[:num_tokens].astype(jnp.int32)
    words = jnp.pad(words, ((0, num_tokens - len(words)), (0, 0)))  # for the rows of padding
    word, bit = np.divmod(np.arange(width), 16)
    return ((words[:, word] >> bit[None].astype(np.int32)) & 1).astype(bool)


@checks.numpy_rules
def draft_options(drafts: jax.Array | None, left: int | None, batch: Batch, page_size: int) -> dict[str, Any]:
    """What `parse_drafts` gave, and the window, as options of `paged_attention`."""
    if drafts is None or not batch.num_requests:
        return {"window": (left, None)}
    # XQA's window counts from a token's place among the new ones, and not from its depth in a tree.
    num_tokens, width = drafts.shape
    lengths = batch._lengths(num_tokens)
    (request, _), positions = lengths.positions()
    if width <= MAX_TREE_TOKENS:
        return {"window": (left, None), "tree_mask": drafts, "tree_positions": positions}
    keys = jnp.arange(batch.max_pages * page_size, dtype=jnp.int32)
    draft = keys - lengths.contexts()[request][:, None]
    in_window = True if left is None else positions[:, None] - keys <= left
    is_set = jnp.take_along_axis(drafts, draft, axis=1, mode="fill", fill_value=False)
    return {"mask": in_window & ((draft < 0) | is_set)}


def variable_windows(starts: Any, ends: Any, window: Window, num_tokens: int) -> dict[str, Any]:
    """Each token's first and last key, or else the fixed `window`, as options of `paged_attention`."""
    if starts is None and ends is None:
        return {"window": window}
    names = "variable_window_token_starts", "variable_window_token_ends"
    if starts is None or ends is None or window != (None, None):
        raise ValueError(f"{names[0]} and {names[1]} come together, and without window_left or window_right")
    first, last = checks.indices(names[0], starts, 1), checks.indices(names[1], ends, 1)
    if not len(first) == len(last) == num_tokens:
        raise ValueError(f"{names[0]} and {names[1]} must have {num_tokens} entries, got {len(first)} and {len(last)}")
    return {"key_ranges": jnp.column_stack([first, jnp.minimum(last, INT32_MAX - 1) + 1])}
