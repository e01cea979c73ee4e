"""The calls that vLLM's and SGLang's FlashAttention backends make, with all their keywords, against float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxattn.compat import flash_attn, sgl_kernel
from tests import reference
from tests.cases import BF16, E4M3, F32, Case, assert_close

SIZES = {"heads": 4, "dim": 16, "page": 4, "kv_axis": None}
MIXED, LENGTHS = [(3, 9), (1, 6), (0, 0)], np.array([9, 6, 0])
SINKS = np.arange(4, dtype=F32)


def per_head(value):
    return np.full((3, 2), value, F32)


def end_to_end(case, rows=slice(None)):
    return [np.concatenate([request[i][rows] for request in case.requests]) for i in (1, 2)]


def vllm_call(case, **changes):
    """What a decoder layer passes, apart from its tensors."""
    return {
        "out": case.q.astype(BF16),
        "cu_seqlens_q": case.starts,
        "max_seqlen_q": 3,
        "seqused_k": LENGTHS,
        "max_seqlen_k": 9,
        "softmax_scale": 0.3,
        "causal": True,
        "alibi_slopes": None,
        "window_size": [-1, -1],
        "block_table": case.table,
        "softcap": 0,
        "scheduler_metadata": None,
        "fa_version": 4,
        "q_descale": None,
        "k_descale": per_head(1),
        "v_descale": per_head(1),
        "dynamic_causal": None,
        "num_splits": 32,
        "s_aux": None,
        "mask_mod": None,
        "aux_tensors": None,
        "output_scale": None,
    } | changes


def vllm_attend(case, **changes):
    options = vllm_call(case, **changes)
    return jax.jit(lambda q, k, v: flash_attn.flash_attn_varlen_func(q=q, k=k, v=v, **options))(case.q, *case.pool[0])


@pytest.mark.parametrize("dtype", [BF16, pytest.param(E4M3, marks=pytest.mark.long)])
def test_vllm_decoder(dtype):
    case = Case(MIXED, dtype=dtype, **SIZES)
    metadata = flash_attn.get_scheduler_metadata(
        batch_size=3,
        max_seqlen_q=3,
        max_seqlen_k=9,
        num_heads_q=4,
        num_heads_kv=2,
        headdim=16,
        cache_seqlens=LENGTHS,
        qkv_dtype=dtype,
        cu_seqlens_q=case.starts,
        page_size=4,
        causal=True,
        window_size=(4, 0),
        num_splits=32,
    )
    descales = {"q_descale": per_head(0.5), "k_descale": per_head(3), "v_descale": per_head(2)}
    out = vllm_attend(case, scheduler_metadata=metadata, window_size=[4, 0], softcap=5.0, s_aux=SINKS, **descales)
    q_scale, v_scale = (1.5, 2) if dtype == E4M3 else (1, 1)
    want, _ = case.expected(q_scale=q_scale, scale=0.3, sliding_window=5, soft_cap=5.0, sinks=SINKS)
    assert out.dtype == BF16
    assert_close(out, want * v_scale, 1e-2)


@pytest.mark.long
def test_vllm_causal_for_some_requests_with_an_fp8_output():
    case = Case([(3, 9), (4, 6), (0, 0)], dtype=F32, **SIZES)
    mask = {"dynamic_causal": np.array([True, False, True]), "causal": False, "window_size": [2, 2]}
    out = vllm_attend(case, out=case.q.astype(E4M3), output_scale=np.array([0.004], F32), **mask)
    causal, other = (case.expected(scale=0.3, causal=flag, window=(2, 2))[0] for flag in (True, False))
    np.testing.assert_array_equal(out, reference.quantise(np.concatenate([causal[:3], other[3:]]), 0.004, E4M3))


@pytest.mark.long
@pytest.mark.parametrize("version", [2, 3])
def test_vllm_attends_to_the_context_and_the_new_tokens_apart(version):
    """As with context parallelism. The second request has no context."""
    case = Case([(3, 9), (3, 3), (0, 0)], **SIZES)
    shared = {"return_softmax_lse": True, "fa_version": version}
    context = vllm_call(case, seqused_k=np.array([6, 0, 0]), causal=False, **shared)
    new = vllm_call(case, seqused_k=None, block_table=None, cu_seqlens_k=case.starts, window_size=None, **shared)

    @jax.jit
    def run(q, k_cache, v_cache, k, v):
        first = flash_attn.flash_attn_varlen_func(q=q, k=k_cache, v=v_cache, **context)
        return flash_attn.merge_attn_states(q, *first, *flash_attn.flash_attn_varlen_func(q=q, k=k, v=v, **new))

    assert_close(run(case.q, *case.pool[0], *end_to_end(case, slice(-3, None))), case.expected(scale=0.3)[0], 1e-2)


@pytest.mark.long
def test_vllm_values_with_a_smaller_head():
    case = Case(MIXED, **SIZES | {"dim": 24})
    options = vllm_call(case, out=case.q[..., :16], fa_version=3)
    run = jax.jit(lambda q, k, v: flash_attn.flash_attn_varlen_func(q=q, k=k, v=v[..., :16], **options))
    assert_close(run(case.q, *case.pool[0]), case.expected(scale=0.3)[0][..., :16], 1e-2)


@pytest.mark.long
def test_vllm_vision_encoder():
    case = Case([(5, 5), (2, 2)], **SIZES)

    @jax.jit
    def run(q, k, v, starts, longest):
        lengths = {"cu_seqlens_q": starts, "cu_seqlens_k": starts, "max_seqlen_q": longest, "max_seqlen_k": longest}
        return flash_attn.flash_attn_varlen_func(q, k, v, **lengths, dropout_p=0.0, causal=False, softmax_scale=None)

    assert_close(run(case.q, *end_to_end(case), case.starts, 5), case.expected(causal=False)[0], 1e-2)


def sglang_call(case, **changes):
    """What an extend passes, apart from its tensors."""
    return {
        "page_table": case.table,
        "cache_seqlens": LENGTHS,
        "cu_seqlens_q": case.starts,
        "cu_seqlens_k_new": np.cumsum([0, *LENGTHS]),
        "max_seqlen_q": 3,
        "softmax_scale": 0.3,
        "causal": True,
        "window_size": (-1, -1),
        "softcap": 0.0,
        "return_softmax_lse": False,
        "num_splits": 0,
        "out": None,
        "ver": 3,
    } | changes


@pytest.mark.parametrize(
    ("module", "dtype", "page"), [(sgl_kernel, BF16, 1), pytest.param(flash_attn, E4M3, 4, marks=pytest.mark.long)]
)
def test_sglang_extend_and_decode(module, dtype, page):
    case = Case(MIXED, dtype=dtype, **SIZES | {"page": page})
    metadata = module.get_scheduler_metadata(
        batch_size=3,
        max_seqlen_q=1,
        max_seqlen_k=9,
        num_heads=4,
        num_heads_k=2,
        headdim=16,
        cache_seqlens=LENGTHS,
        qkv_dtype=dtype,
        cu_seqlens_q=case.starts,
        page_size=page,
        causal=True,
        has_softcap=True,
        num_splits=0,
    )
    options = sglang_call(case, window_size=(4, 0), softcap=5.0, sinks=SINKS, pack_gqa=True, max_seqlen_k=9)
    options |= {"scheduler_metadata": metadata} | ({"k_descale": per_head(2), "v_descale": per_head(2)})
    run = jax.jit(lambda q, k, v: module.flash_attn_with_kvcache(q=q, k_cache=k, v_cache=v, **options))
    factor = 2 if dtype == E4M3 else 1
    want, _ = case.expected(q_scale=factor, scale=0.3, sliding_window=5, soft_cap=5.0, sinks=SINKS)
    assert_close(run(case.q, *case.pool[0]), want * factor, 1e-2)


@pytest.mark.long
def test_sglang_verifies_drafts_in_two_calls():
    """Each request's drafts see its prefix, and then each draft, as a request of its own, sees its ancestors."""
    case, ancestors = Case([(3, 9)], dtype=F32, **SIZES | {"page": 1}), [[6], [6, 7], [6, 8]]
    shared = {"causal": False, "return_softmax_lse": True, "ver": 4}
    prefix = sglang_call(case, cache_seqlens=np.array([6]), cu_seqlens_k_new=np.array([0, 6]), **shared)
    drafts = sglang_call(case, page_table=case.table[0, [[6, 0], [6, 7], [6, 8]]], cu_seqlens_q=np.arange(4), **shared)
    drafts |= {"cache_seqlens": np.array([1, 2, 2]), "cu_seqlens_k_new": np.array([0, 1, 3, 5]), "max_seqlen_q": 1}

    @jax.jit
    def run(q, k, v):
        out, lse, *_ = sgl_kernel.flash_attn_with_kvcache(q=q, k_cache=k, v_cache=v, **prefix)
        more_out, more_lse, *_ = sgl_kernel.flash_attn_with_kvcache(q=q, k_cache=k, v_cache=v, **drafts)
        return sgl_kernel.merge_state_v2(out, lse.T, more_out, more_lse.T)

    q, k, v = case.requests[0]
    seen = [[*range(6), *own] for own in ancestors]
    want = [reference.attention(q[[row]], k[keys], v[keys], scale=0.3) for row, keys in enumerate(seen)]
    case.compare(run(case.q, *case.pool[0]), [np.concatenate(part) for part in zip(*want, strict=True)])


@pytest.mark.long
def test_sglang_vision_encoder_with_padded_images():
    case, used = Case([(5, 5), (5, 5)], dtype=F32, **SIZES), np.array([2, 4])
    (k, v), options = end_to_end(case), {"softmax_scale": 0.3, "window_size": (1, 1), "sinks": SINKS}
    k[2:5] = v[2:5] = np.nan

    @jax.jit
    def run(q, k, v):
        padding = {"seqused_q": used, "seqused_k": used, "out": jnp.zeros_like(q)}
        return sgl_kernel.flash_attn_varlen_func(q, k, v, case.starts, case.starts, 5, 5, **padding, **options)

    want = np.zeros(case.q.shape)
    for rows in slice(0, 2), slice(5, 9):
        mask = {"causal": False, "window": (1, 1)}
        want[rows], _ = reference.attention(case.q[rows], k[rows], v[rows], scale=0.3, sinks=SINKS, **mask)
    assert_close(run(case.q, k, v), want, 1e-5)


@pytest.mark.long
def test_sglang_positional_order():
    """`qv` comes before the rotary tables, and `page_table` after the left padding."""
    case = Case([(1, 9), (1, 6)], dtype=F32, **SIZES)
    positional = *[None] * 5, LENGTHS[:2], None, np.array([2, 0]), case.table, None, None, 1, *[None] * 4, 0.3, True
    run = jax.jit(lambda *x: sgl_kernel.flash_attn_with_kvcache(*x, *positional, return_softmax_lse=True))
    out, lse = run(case.q[:, None], *case.pool[0])
    q, k, v = case.requests[0]
    case.requests[0] = q, k[2:], v[2:]
    case.verify((out[:, 0], lse[..., 0]), scale=0.3)
