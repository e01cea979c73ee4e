"""JAX and Torch on one shared cache, which each has written half of.

The peers are Torch's SDPA and FlashInfer's Torch references, and with a GPU also FlashInfer's kernels.
"""

import dataclasses
import functools
import importlib.util

import jax
import numpy as np
import pytest

import jaxattn as ja
from jaxattn import bridge, torch_backend
from jaxattn.torch_backend import translate
from jaxattn.torch_backend.problem import TorchProblem
from jaxattn.torch_common import arguments
from tests import peers
from tests.cases import BF16, E4M3, E5M2, F16, F32, TOLERANCE, Case, assert_close, bits
from tests.torch_cases import DEVICES, array, batch_of, keywords_of, kv_of, parts, tensor, tokens_of, verify

MIXED, DECODE = [(5, 21), (1, 40), (2, 0), (4, 3), (17, 17)], [(1, 33), (1, 16), (1, 0), (1, 7)]
SINKS, SLOPES = [-1.0, 0.5, 2.0, 4.0], [2.0**-2, 2.0**-4, 2.0**-6, 2.0**-8]
SCALES = {"k_scale": 0.25, "v_scale": 0.5}


@dataclasses.dataclass
class Row:
    lengths: list
    shape: dict
    options: dict
    references: bool = True  # whether one of FlashInfer's covers the options
    refused: str | None = None  # by FlashInfer
    operator: bool = True  # whether the Torch operator, which is one more compilation, runs on a CPU too

    def case(self):
        # FlashInfer's kernels do not promise that NaN in a page's tail is harmless.
        tokens = sum(queries for queries, _ in self.lengths) + 2
        return Case(self.lengths, **{"heads": 4, "dim": 64, "fill": 100.0, "tokens": tokens} | self.shape)


ROWS = {
    "mixed": Row(MIXED, {}, {}, operator=False),
    "decode-HND-window": Row(DECODE, {"layout": "HND", "dtype": F16}, {"sliding_window": 9}),
    "e4m3-sinks": Row(
        MIXED, {"kv_axis": 0, "kv_dtype": E4M3, **SCALES}, {"sinks": SINKS, "scale": 0.1}, operator=False
    ),
    "e5m2-pair-decode": Row(DECODE, {"layout": "HND", "kv_axis": None, "kv_dtype": E5M2, "page": 1, **SCALES}, {}),
    "both-ways-one-head": Row(MIXED, {"kv_axis": None, "kv_heads": 1, "page": 8}, {"causal": False}, operator=False),
    "alibi-layers": Row(
        MIXED, {"layout": "HND", "kv_axis": 0, "num_layers": 2, "layer": 1}, {"alibi_slopes": SLOPES}, references=False
    ),
    "cap-window": Row(DECODE, {}, {"soft_cap": 1.5, "sliding_window": 9}, references=False),
    "fp8-queries": Row(DECODE, {"dtype": E4M3, **SCALES}, {"q_scale": 0.5}),
    "left-window-both-ways": Row(
        MIXED, {}, {"causal": False, "window": (3, None)}, operator=False, refused="not causal"
    ),
    "float32-band": Row(MIXED, {"dtype": F32, "dim": 24}, {"causal": False, "window": (3, 2)}, refused="float32"),
}


def fill_and_attend(case, options, cache, k, v, slots, q, batch):
    cache = cache.write(k, v, slots, layer=case.layer)
    return cache, ja.paged_attention(q, cache, batch, layer=case.layer, return_lse=True, **options)


@pytest.mark.long
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ROWS)
def test_jax_and_torch_agree(name, device):
    row = ROWS[name]
    case, options = row.case(), row.options
    keywords, new = keywords_of(case), tokens_of(case)
    theirs = "flashinfer" if device == "cuda" and not row.refused else "reference"
    empty = row.case()
    empty.pool[:] = empty.pool[0, 0, 0, 0, 0, 0]
    with jax.default_device(jax.devices(device)[0]):
        shared, batch = bridge.SharedKVCache(empty.cache()), case.batch()

    with shared.torch() as kv:
        torch_backend.write_kv(kv, *(tensor(x[::2], device) for x in new), **keywords, backend=theirs)
    step = functools.partial(fill_and_attend, case, options)
    from_jax = shared.step(step, *(x[1::2] for x in new), case.q, batch)
    with shared.torch() as kv:
        assert bits(tuple(map(array, parts(kv)))) == bits(tuple(map(array, parts(kv_of(case)))))
        given = tensor(case.q, device), kv, *batch_of(case, device)
        if row.operator or device == "cuda":
            verify(case, bridge.paged_attention(*given, **keywords, **options, return_lse=True), **options)
        from_torch = torch_backend.paged_attention(*given, **keywords, **options, return_lse=True, backend=theirs)
        without_lse = torch_backend.paged_attention(*given, **keywords, **options, backend=theirs)

    case.verify(from_jax, **options)
    want, want_lse = case.expected(**options)
    tolerance = TOLERANCE[from_jax[0].dtype]
    for out in from_torch[0], without_lse:
        assert_close(array(out), want, tolerance)
    # FlashInfer's kernels sum rounded weights, with an approximate exp2 and tanh.
    np.testing.assert_allclose(array(from_torch[1]), want_lse, rtol=1e-5, atol=1e-2 if theirs == "flashinfer" else 1e-5)
    if "soft_cap" not in options:  # which SDPA lacks; Gemma 2's eager attention is the peer for that
        for out in from_jax[0], array(from_torch[0]):
            assert_close(out, peers.sdpa(case, **options), tolerance)


@pytest.mark.floor
@pytest.mark.parametrize("trtllm", [False, True], ids=["wrappers", "trtllm"])
@pytest.mark.parametrize("name", ROWS)
def test_the_translation_on_flashinfers_references(name, trtllm, monkeypatch):
    assert importlib.util.find_spec("flashinfer"), "`make test` installs FlashInfer"
    monkeypatch.setattr(torch_backend.probes, "supports_trtllm_attention", lambda: trtllm)
    row = ROWS[name]
    case, options = row.case(), row.options
    storage = arguments.storage(kv_of(case), dtype=None, **keywords_of(case))
    (want, want_lse), compared = case.expected(**options), False
    for return_lse in False, True:
        problem = TorchProblem.parse(tensor(case.q), storage, batch_of(case), **options, return_lse=return_lse)
        if row.refused:
            with pytest.raises(NotImplementedError, match=row.refused):
                translate.FlashInferAttention(problem)
            return
        attention = translate.FlashInferAttention(problem)
        peers.check_signatures(attention.call)
        if (raw := peers.flashinfer_reference(attention.call)) is not None:
            result, compared = parts(attention.finish(raw)), True
            assert_close(array(result[0]), want, TOLERANCE[F16 if case.dtype == F16 else BF16])
            if return_lse:
                np.testing.assert_allclose(array(result[1]), want_lse, rtol=1e-5, atol=1e-5)
    assert compared == row.references
