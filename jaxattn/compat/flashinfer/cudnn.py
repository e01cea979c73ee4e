"""FlashInfer's cuDNN decode call, which takes a block table and needs no plan."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxattn.cache.batch import Batch
from jaxattn.compat.common import distance, only_defaults, output_dtype, query_scale, wrap
from jaxattn.compat.flashinfer.plans import check_restates
from jaxattn.compat.flashinfer.results import attend, check_lse, in_base_2
from jaxattn.core import checks


@only_defaults("batch_offsets_k batch_offsets_v")
def cudnn_batch_decode_with_kv_cache(
    q: Any,
    k_cache: Any,
    v_cache: Any,
    scale: Any,
    workspace_buffer: Any,
    *,
    max_sequence_kv: int,
    actual_seq_lens_kv: Any = None,
    block_tables: Any = None,
    is_cuda_graph_compatible: bool = False,
    batch_offsets_q: Any = None,
    batch_offsets_o: Any = None,
    batch_offsets_k: Any = None,
    batch_offsets_v: Any = None,
    out: Any = None,
    return_lse: bool = False,
    lse: Any = None,
    q_len_per_req: int = 1,
    window_left: int = -1,
    sinks: Any = None,
) -> Any:
    """Causal attention for the last few tokens of each request. What is not listed here is as in the decode wrapper.

    `workspace_buffer`, `max_sequence_kv` and `is_cuda_graph_compatible` are accepted and not needed. `batch_offsets_k`
    and `batch_offsets_v` are refused.

    Args:
        q: The queries, `[B * q_len_per_req, Hq, D]`.
        k_cache: The keys, `[pages, Hkv, P, D]`.
        v_cache: The values, shaped like the keys.
        scale: The scalar that multiplies the scores.
        actual_seq_lens_kv: Each request's number of keys, `[B]` or `[B, 1, 1, 1]`. It is required.
        block_tables: Each request's pages, `[B, max_pages]`. It is required.
        batch_offsets_q: If it is given, it must be where each request starts in `q`, counted in elements.
        batch_offsets_o: The same.

    Returns:
        The output, shaped like the queries, or `(out, lse)` with a base-2 LSE of shape `[T, Hq]`.
    """
    if actual_seq_lens_kv is None or block_tables is None:
        raise NotImplementedError("actual_seq_lens_kv and block_tables are both required, but one is None")
    lengths = jnp.asarray(actual_seq_lens_kv).ravel()
    starts = np.arange(len(lengths) + 1) * checks.static_int("q_len_per_req", q_len_per_req, minimum=1)
    if len(q) != starts[-1]:
        raise ValueError(f"q must have B * q_len_per_req = {starts[-1]} rows, got {len(q)}")
    for name, given in ("batch_offsets_q", batch_offsets_q), ("batch_offsets_o", batch_offsets_o):
        if given is not None:  # the last offset may be left out
            dense = starts[: max(len(given), len(lengths))] * np.prod(q.shape[1:])
            check_restates(name, given, "the shape of q", jnp.asarray(dense))
    check_lse(lse, return_lse)
    cache = wrap((k_cache, v_cache), "HND")
    result = attend(
        q,
        cache,
        Batch(starts, lengths, block_tables),
        scale=scale,
        window=(distance("window_left", window_left), None),
        sinks=sinks,
        q_scale=query_scale(q),
        out_dtype=output_dtype(q, cache.v_head_dim, out),
        return_lse=return_lse,
    )
    return in_base_2(result)
