"""Paged attention as a careful Torch user would write it: gather the pages, then call SDPA or multiply."""

import functools
from collections.abc import Callable

import jax
import numpy as np
import torch
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

import jaxattn as ja
from jaxattn.offline.workloads import LatentWorkload, Workload


def gather_and_sdpa(workload: Workload, q: jax.Array, cache: ja.KVCache, batch: ja.Batch) -> Callable[[], torch.Tensor]:
    """A function that computes the workload on the same memory.

    Nothing is padded, pages behind the window are left alone, and decode passes each group of query heads as the rows
    of one KV head, which is several times faster on a CPU than `enable_gqa`. A GPU takes requests of equal length in
    one call. A CPU takes them one by one, because the gathered copy then stays in its cache.
    """
    queries, pool = torch.from_dlpack(q), torch.from_dlpack(cache.data)
    table = torch.from_dlpack(batch.block_table).long()
    heads, kv_heads, dim, page = workload.num_heads, workload.num_kv_heads, workload.head_dim, workload.page_size

    def attend(q: torch.Tensor, pages: torch.Tensor, key_len: int) -> torch.Tensor:
        count, query_len = q.shape[:2]
        if workload.sliding_window and query_len > 1:
            raise NotImplementedError("the baseline has a window only in decode")
        begin = max(0, key_len - (workload.sliding_window or key_len))
        ids = pages[:, begin // page : -(-key_len // page)].flatten()
        k, v = pool[:, 0].index_select(0, ids), pool[:, 1].index_select(0, ids)
        if workload.fp8:
            k = k.view(torch.float8_e4m3fn).to(q.dtype)
            v = v.view(torch.float8_e4m3fn).to(q.dtype)
        keys = slice(begin % page, begin % page + key_len - begin)
        k = k.view(count, -1, kv_heads, dim)[:, keys].transpose(1, 2)
        v = v.view(count, -1, kv_heads, dim)[:, keys].transpose(1, 2)
        if query_len == 1:
            return scaled_dot_product_attention(q.view(count, kv_heads, -1, dim), k, v).reshape(-1, heads, dim)
        mask = None if query_len == key_len else causal_lower_right(query_len, key_len)
        out = scaled_dot_product_attention(q.transpose(1, 2), k, v, mask, is_causal=mask is None, enable_gqa=True)
        return out.transpose(1, 2).reshape(-1, heads, dim)

    groups = workload.groups
    if not queries.is_cuda:
        groups = tuple((1, query_len, key_len) for count, query_len, key_len in groups for _ in range(count))

    @torch.inference_mode()
    def run() -> torch.Tensor:
        outs, row, request = [], 0, 0
        for count, query_len, key_len in groups:
            rows = queries[row : row + count * query_len].view(count, query_len, heads, dim)
            outs.append(attend(rows, table[request : request + count], key_len))
            row, request = row + count * query_len, request + count
        return torch.cat(outs) if len(outs) > 1 else outs[0]

    return run


def latent_decode(
    workload: LatentWorkload, q: tuple[jax.Array, jax.Array], cache: ja.LatentCache, batch: ja.Batch
) -> dict[str, Callable[[], torch.Tensor]]:
    """Each way that might be the fastest to compute an MLA decode of equal lengths, on the same memory.

    All gather each key once, take the values as a view of the keys, and pass the heads as query rows. The queries are
    joined beforehand.
    """
    ((count, query_len, key_len),) = workload.groups
    if query_len != 1 or workload.fp8 or workload.sliding_window or workload.chunk:
        raise NotImplementedError("the MLA baseline is for plain decode")
    queries = torch.cat([torch.from_dlpack(x) for x in q], dim=-1)
    pool, table = torch.from_dlpack(cache.data), torch.from_dlpack(batch.block_table).long()
    width, scale = workload.value_dim, workload.options["scale"]

    def sdpa(q: torch.Tensor, k: torch.Tensor) -> torch.Tensor:
        """The fused kernel needs values as wide as the keys, so the result is cut instead."""
        return scaled_dot_product_attention(q[:, None], k[:, None], k[:, None], scale=scale)[:, 0, :, :width]

    def bmm(q: torch.Tensor, k: torch.Tensor) -> torch.Tensor:
        scores = torch.baddbmm(q.new_empty(()), q, k.mT, beta=0, alpha=scale)
        return torch.bmm(scores.softmax(-1), k[..., :width])

    def bmm_keys_first(q: torch.Tensor, k: torch.Tensor) -> torch.Tensor:
        """The library then repacks the queries for the first product, and not the keys."""
        scores = torch.baddbmm(q.new_empty(()), k, q.mT, beta=0, alpha=scale)
        return torch.bmm(scores.mT.softmax(-1), k[..., :width])

    def bmm_in_float32(q: torch.Tensor, k: torch.Tensor) -> torch.Tensor:
        return bmm(q.float(), k.float()).to(q.dtype)

    @torch.inference_mode()
    def run(attend: Callable[[torch.Tensor, torch.Tensor], torch.Tensor], together: int) -> torch.Tensor:
        outs = []
        for rows, pages in zip(queries.split(together), table.split(together), strict=True):
            keys = pool.index_select(0, pages.flatten()).view(len(rows), -1, workload.head_dim)
            outs.append(attend(rows, keys[:, :key_len]))
        return torch.cat(outs)

    products = {"SDPA": sdpa, "bmm": bmm, "bmm with the keys first": bmm_keys_first}
    if queries.dtype != torch.float32:
        products["bmm in float32"] = bmm_in_float32
    # A few requests' keys stay in the CPU's cache after they are gathered, but many need fewer calls.
    sizes = sorted({1, min(torch.get_num_threads(), count), count})
    return {
        f"{name}, {together} at a time": functools.partial(run, attend, together)
        for name, attend in products.items()
        for together in sizes
    }


def check_agreement(ours: jax.Array, theirs: torch.Tensor, rival: str = "Torch") -> float:
    """A time means nothing unless both sides computed the same thing. Returns the relative difference."""
    got, want = np.asarray(ours, np.float32), theirs.float().cpu().numpy()
    difference = float(np.linalg.norm(got - want) / np.linalg.norm(want))
    if not difference < (1e-5 if theirs.dtype == torch.float32 else 1e-2):
        raise AssertionError(f"jaxattn and {rival} differ by {difference:.2e}")
    return difference
