"""What the parity suite leaves: the choice of call, refusals, and append and merge on FlashInfer's references."""

import importlib.metadata
import math

import numpy as np
import pytest
import torch

import jaxattn as ja
from jaxattn import torch_backend
from jaxattn.torch_backend import launch, translate
from jaxattn.torch_backend.problem import TorchProblem
from jaxattn.torch_common import arguments
from jaxattn.torch_common.pages import TorchPages
from tests import peers
from tests.cases import BF16, E4M3, F16, F32, LAYOUTS, Case, assert_close, bits
from tests.torch_cases import DEVICES, array, batch_of, keywords_of, kv_of, parts, tensor, verify

pytestmark = pytest.mark.floor
PREFILL, DECODE = [(3, 20), (1, 5)], [(1, 20), (1, 5)]


def small(lengths=PREFILL, **shape):
    return Case(lengths, **{"heads": 4, "dim": 64} | shape)


def storage_of(case):
    return arguments.storage(kv_of(case), dtype=None, **keywords_of(case))


def translated(case, **options):
    return translate.FlashInferAttention(
        TorchProblem.parse(tensor(case.q), storage_of(case), batch_of(case), **options)
    )


def attend(case, device="cpu", **options):
    given = tensor(case.q, device), kv_of(case, device), *batch_of(case, device)
    return torch_backend.paged_attention(*given, **keywords_of(case), **options)


@pytest.mark.parametrize(
    ("case", "options", "on_blackwell", "elsewhere"),
    [
        (small(), {}, translate.TRTLLM_CONTEXT, translate.PREFILL),
        (small(DECODE, kv_heads=1), {}, translate.TRTLLM_DECODE, translate.DECODE),
        (small(DECODE, kv_dtype=E4M3), {"sinks": [0.0] * 4}, translate.TRTLLM_DECODE, translate.DECODE),
        (small(DECODE, kv_dtype=E4M3), {}, translate.DECODE, translate.DECODE),
        (small(DECODE, page=8), {}, translate.DECODE, translate.DECODE),
        (small(DECODE), {"soft_cap": 30.0}, translate.DECODE, translate.DECODE),
        (small(DECODE), {"batch_invariant": True}, translate.PREFILL, translate.PREFILL),
    ],
)
def test_the_choice_of_call(case, options, on_blackwell, elsewhere, monkeypatch):
    for supported, function in (True, on_blackwell), (False, elsewhere):
        monkeypatch.setattr(torch_backend.probes, "supports_trtllm_attention", lambda supported=supported: supported)
        call = translated(case, **options).call
        assert call.function is function
        if options.get("batch_invariant") and importlib.metadata.version("flashinfer-python").startswith("0.7.0"):
            with pytest.raises(NotImplementedError, match="no batch-invariant mode"):
                launch.resolve(call)
        else:
            peers.check_signatures(call)
        given = call.arguments | (call.plan or {})
        assert given.get("logits_soft_cap") == options.get("soft_cap")
        assert given.get("batch_invariant") == options.get("batch_invariant")
        assert (given.get("sinks") is not None) == ("sinks" in options and supported)


def test_the_signature_check_notices_a_wrong_keyword():
    call = translated(small(DECODE)).call
    call.plan["window"] = 3
    with pytest.raises(AssertionError):
        peers.check_signatures(call)


@pytest.mark.parametrize(
    ("case", "options", "reason"),
    [
        (small(dtype=F32), {}, "no float32 cache"),
        (small(dtype=F16, kv_dtype=BF16), {}, "all in bfloat16 or float16"),
        (small(), {"out_dtype": torch.float32}, "all in bfloat16 or float16"),
        (small(dim=96), {}, "head sizes"),
        (small(), {"causal": False, "window": (4, 2)}, "no right bound"),
        (small(), {"alibi_slopes": [0.1] * 4}, "derives alibi_slopes"),
        (small(), {"alibi_slopes": translate.standard_slopes(4), "soft_cap": 5.0}, "without a soft_cap"),
        (small(), {"q_scale": torch.ones(2, 2)}, "one q_scale"),
        (small(), {"scale": -1.0}, "must be positive"),
        (small(), {"tree_mask": torch.ones(4, 3, dtype=torch.bool)}, "not given tree_mask"),
        (small(), {}, "needs an NVIDIA GPU"),
    ],
)
def test_refusals(case, options, reason):
    with pytest.raises(NotImplementedError, match=f'{reason}.*use backend="reference"'):
        attend(case, **options, backend="flashinfer")


def test_alibi_in_flashinfers_convention():
    """Its kernels add `slope * (j - i)`, where `i` counts from the start of the chunk. With q = 0 that is the score."""
    from flashinfer.utils import get_alibi_slopes

    for heads in 6, 12, 32, 71:
        torch.testing.assert_close(translate.standard_slopes(heads), get_alibi_slopes(heads), rtol=1e-6, atol=0)
    case, slopes = small([(3, 20)]), get_alibi_slopes(4)
    case.q[:] = case.requests[0][0][:] = 0
    i, j = torch.arange(3)[:, None, None], torch.arange(20)
    lse = (slopes[:, None] * (j - i)).masked_fill(j > i + 17, -torch.inf).logsumexp(-1) / math.log(2)
    _, got = translated(case, alibi_slopes=slopes, return_lse=True).finish((tensor(case.q), lse))
    np.testing.assert_allclose(got, case.expected(alibi_slopes=slopes.numpy())[1], atol=1e-5)


@pytest.mark.parametrize("new_tokens", [1, 3])
def test_flashinfer_is_given_no_released_page(new_tokens):
    case = small([(new_tokens, 50), (new_tokens, 9)])
    kept = case.table[0, 2:4].tolist()
    case.table[0, :2] = -1
    plan = translated(case, sliding_window=12).call.plan
    csr = {name.removeprefix("paged_kv_"): x.tolist() for name, x in plan.items() if isinstance(x, torch.Tensor)}
    assert (csr["indptr"], csr["indices"], csr["last_page_len"]) == ([0, 2, 3], [*kept, case.table[1, 0]], [2, 9])
    with pytest.raises(ValueError, match=r"block_table\[0, 1\] is -1"):
        translated(case, sliding_window=20)


def test_a_batch_without_keys_needs_no_call():
    case, options = small([(2, 0)], tokens=3), {"sinks": [1.0, 2.0, 3.0, 4.0]}
    attention = translated(case, **options, return_lse=True)
    assert attention.call is None
    verify(case, attention.finish(None), **options)


@pytest.mark.parametrize(("layout", "kv_axis"), LAYOUTS)
def test_append_on_flashinfers_reference(layout, kv_axis):
    from flashinfer.trace.templates.page import append_paged_kv_cache_trace

    case = small(layout=layout, kv_axis=kv_axis, kv_dtype=E4M3 if kv_axis else BF16, k_scale=0.3)
    ours, theirs, (k, v) = kv_of(case), storage_of(case), 300 * torch.randn(2, 5, 2, 64)
    slots = torch.tensor([17, -1, 0, 10**6, 47])
    call = translate.append(TorchPages.of(theirs), k, v, slots)
    peers.check_signatures(call)
    append_paged_kv_cache_trace.reference(**call.arguments)
    torch_backend.write_kv(ours, k, v, slots, **keywords_of(case))
    got = bits(tuple(array(x) for x in theirs[:2] if x is not None))
    assert got == bits(tuple(map(array, parts(ours)))) != bits(tuple(map(array, parts(kv_of(case)))))


def states():
    out, lse = torch.randn(2, 4, 2, 64).bfloat16(), torch.randn(2, 4, 2)
    return out[0], lse[0], out[1], lse[1]


def test_merge_on_flashinfers_reference():
    from flashinfer.trace.templates.cascade import merge_state_trace

    given = states()
    call = translate.merge(*given)
    peers.check_signatures(call)
    (want, want_lse), (out, lse) = merge_state_trace.reference(**call.arguments), torch_backend.merge_states(*given)
    assert_close(array(out), want.double().numpy(), 1e-2)
    torch.testing.assert_close(lse, want_lse * math.log(2))


@pytest.mark.parametrize("device", DEVICES)
def test_merging_empty_states(device):
    out_a, lse_a, out_b, lse_b = given = states()
    out_a[:2], lse_a[:2], out_b[1:3], lse_b[1:3] = torch.nan, -torch.inf, torch.nan, torch.inf
    out, lse = torch_backend.merge_states(*(x.to(device) for x in given))
    want, want_lse = ja.merge_states(*map(array, given))
    assert_close(array(out), np.asarray(want, np.float64), 1e-2)
    np.testing.assert_allclose(array(lse), want_lse, atol=1e-5)
    with pytest.raises(ValueError, match="lse_b must have shape"):
        torch_backend.merge_states(out_a, lse_a, out_b, lse_b[:1])


def test_the_reference_ignores_memory_that_a_request_does_not_own(monkeypatch):
    monkeypatch.setattr(torch_backend.reference, "_MOST_SCORES", 500)
    case = small([(9, 45), (2, 0), (5, 3)], dtype=F32, tokens=18)
    options = {"sliding_window": 4, "alibi_slopes": np.arange(12).reshape(3, 4) / 9}
    case.pool[0][:, case.table[0, 0]] = np.nan  # behind the window
    verify(case, attend(case, **options, return_lse=True), **options)
    case.table[0, 1] = 99
    with pytest.raises(ValueError, match=r"request 0: block_table\[0, 1\] is 99"):
        attend(case)


def test_a_q_scale_for_each_request_and_group():
    case, q_scale = small(dtype=F32), torch.tensor([[0.5, 2.0], [3.0, 0.25]])
    got = attend(case, q_scale=q_scale)
    case.q *= np.repeat(np.repeat(q_scale.numpy(), [3, 1], axis=0), 2, axis=1)[..., None]
    torch.testing.assert_close(got, attend(case))
