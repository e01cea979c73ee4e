"""FlashInfer's XQA call, which is the TRT-LLM decode call with other names and defaults."""

from typing import Any

from jaxattn.compat.flashinfer.trtllm import trtllm_batch_decode_with_kv_cache


def xqa_batch_decode_with_kv_cache(
    query: Any,
    kv_cache: Any,
    workspace_buffer: Any,
    block_tables: Any,
    seq_lens: Any,
    max_seq_len: int,
    bmm1_scale: Any = 1.0,
    bmm2_scale: Any = 1.0,
    window_left: int = -1,
    out: Any = None,
    sinks: Any = None,
    kv_layout: str = "NHD",
    enable_pdl: bool | None = None,
    q_len_per_req: int | None = 1,
    o_scale: float | None = 1.0,
    mask: Any = None,
    kv_cache_sf: Any = None,
    q_cu_seq_lens: Any = None,
) -> Any:
    """`trtllm_batch_decode_with_kv_cache`, whose arguments mean the same here. The default layout is `"NHD"`.

    Args:
        q_cu_seq_lens: The offsets of the requests' queries, `[B + 1]`. `q_len_per_req` is then the most that one has.

    Returns:
        The output, shaped like the queries.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxattn.compat import flashinfer
        >>> q, kv = jnp.zeros((1, 2, 16)), jnp.ones((1, 2, 4, 1, 16))
        >>> flashinfer.xqa_batch_decode_with_kv_cache(q, kv, None, [[0]], [3], 3, bmm1_scale=0.25).shape
        (1, 2, 16)
    """
    given = dict(locals())
    if given.pop("q_cu_seq_lens") is not None:
        given.update(cum_seq_lens_q=q_cu_seq_lens, max_q_len=q_len_per_req, q_len_per_req=None)
    return trtllm_batch_decode_with_kv_cache(**given)
