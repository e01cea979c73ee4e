"""Masks, narrower values, large heads and latent attention in FlashInfer's terms, and with a GPU on its kernels."""

import numpy as np
import pytest
import torch

from jaxattn import torch_backend
from jaxattn.torch_backend import launch, translate, translate_latent
from jaxattn.torch_backend.problem import TorchProblem
from jaxattn.torch_common import arguments
from jaxattn.torch_common.pages import TorchPages
from tests import peers
from tests.backends.test_masks import random_mask, random_ranges
from tests.cases import BF16, E4M3, E5M2, F16, F32, TOLERANCE, Case, LatentCase, assert_close
from tests.torch_cases import (
    array,
    attend,
    batch_of,
    emptied,
    keywords_of,
    kv_of,
    parts,
    stored_bits,
    tensor,
    tokens_of,
    write,
)

pytestmark = pytest.mark.floor
MIXED, DECODE = [(5, 21), (1, 40), (2, 0), (4, 3)], [(1, 33), (1, 0), (1, 7)]
SINKS = [-1.0, 0.5, 2.0, 4.0]


def keys(lengths=MIXED, **shape):
    # FlashInfer's kernels do not promise that NaN in a page's tail is harmless.
    return Case(lengths, **{"heads": 4, "dim": 64, "fill": 100.0, "tokens": 14} | shape)


def latents(lengths=MIXED, **shape):
    return LatentCase(lengths, **{"heads": 4, "fill": 100.0, "tokens": 14} | shape)


RANGES, MASK = random_ranges(keys()), random_mask(keys(), 40)
ROWS = {
    "ranges": (keys(), {"key_ranges": RANGES, "sinks": SINKS}),
    "mask": (keys(kv_dtype=E4M3, k_scale=0.25, v_scale=0.5), {"mask": MASK}),
    "packed-decode": (keys(DECODE), {"mask": np.full((14, 5), 0b01101001, np.uint8)}),
    "side-by-side": (keys(kv_axis=-1, layout="BHLNC", num_layers=2, layer=1), {}),
    "192-pair": (keys(dim=192, v_dim=128, kv_axis=None), {"sliding_window": 9}),
    "192-decode": (keys(DECODE, dim=192, v_dim=128, kv_axis=-1, layout="HND"), {}),
    "512": (keys(DECODE, dim=512), {}),
    "latent": (latents(), {"sinks": SINKS}),
    "latent-decode-pair": (latents(DECODE, heads=3, kv_axis=None, k_scale=0.5), {"q_scale": 2.0}),
    "latent-fp8-layers": (latents(kv_dtype=E4M3, k_scale=0.25, num_layers=2, layer=1), {"causal": False}),
}


def storage_of(case, kv):
    describe = arguments.latent_storage if isinstance(case, LatentCase) else arguments.storage
    return describe(kv, dtype=None, **keywords_of(case))


def translated(case, **options):
    storage, batch = storage_of(case, kv_of(case)), batch_of(case)
    if not isinstance(case, LatentCase):
        return translate.FlashInferAttention(TorchProblem.parse(tensor(case.q), storage, batch, **options))
    problem = TorchProblem.parse_latent(*map(tensor, case.queries()), storage, batch, scale=case.scale, **options)
    return translate_latent.FlashInferLatentAttention(problem)


@pytest.mark.parametrize("return_lse", [False, True])
@pytest.mark.parametrize("name", ROWS)
def test_the_translation(name, return_lse):
    case, options = ROWS[name]
    attention, (want, want_lse) = translated(case, **options, return_lse=return_lse), case.expected(**options)
    peers.check_signatures(attention.call)
    result = parts(attention.finish(peers.flashinfer_reference(attention.call)))
    assert len(result) == 1 + return_lse
    assert_close(array(result[0]), want, TOLERANCE[BF16])
    if return_lse:
        np.testing.assert_allclose(array(result[1]), want_lse, rtol=1e-5, atol=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ROWS)
def test_on_flashinfers_kernels(name):
    case, options = ROWS[name]
    kv = kv_of(case, "cuda")
    if name == "latent-fp8-layers" and torch.cuda.get_device_capability()[0] != 9:
        with pytest.raises(NotImplementedError, match="compute capability 9"):
            attend(torch_backend, case, kv, "cuda", **options)
        return
    (out, lse), (want, want_lse) = attend(torch_backend, case, kv, "cuda", **options), case.expected(**options)
    assert_close(array(out), want, TOLERANCE[BF16])
    np.testing.assert_allclose(array(lse), want_lse, rtol=1e-5, atol=1e-2)  # they sum rounded weights


@pytest.mark.parametrize("name", ["ranges", "packed-decode", "192-decode", "512"])
def test_only_the_prefill_wrapper_takes_masks_and_the_other_sizes(name, monkeypatch):
    monkeypatch.setattr(torch_backend.probes, "supports_trtllm_attention", lambda: True)
    case, options = ROWS[name]
    call = translated(case, **options).call
    assert call.function is translate.PREFILL
    assert call.arguments.get("backend") == (None if options else "fa2")


def test_pages_before_the_ranges_may_be_released():
    case = keys([(3, 50), (1, 9)], tokens=4)
    ranges = np.array([[32, 48], [35, 49], [40, 50], [0, 9]])
    case.table[0, :2] = -1
    attention = translated(case, key_ranges=ranges)
    assert attention.call.plan["paged_kv_indices"].min() >= 0
    out = attention.finish(peers.flashinfer_reference(attention.call))
    assert_close(array(out), case.expected(key_ranges=ranges)[0], TOLERANCE[BF16])


@pytest.mark.parametrize("name", ["latent", "latent-decode-pair", "latent-fp8-layers", "side-by-side"])
def test_append_on_flashinfers_references(name):
    from flashinfer.trace.templates import page

    case, is_latent = ROWS[name][0], name.startswith("latent")
    kv, append = kv_of(emptied(case)), translate_latent.append if is_latent else translate.append
    call = append(TorchPages.of(storage_of(case, kv)), *map(tensor, tokens_of(case)))
    peers.check_signatures(call)
    (page.append_paged_mla_kv_cache_trace if is_latent else page.append_paged_kv_cache_trace).reference(
        **call.arguments
    )
    wanted = write(torch_backend, case, kv_of(emptied(case)), backend="reference")
    assert stored_bits(kv) == stored_bits(wanted) != stored_bits(kv_of(emptied(case)))


@pytest.mark.parametrize(
    ("case", "options", "reason"),
    [
        (keys(dim=128, v_dim=64, kv_axis=None), {}, "or 192 with values of 128"),
        (keys(), {"mask": MASK, "alibi_slopes": translate.standard_slopes(4)}, "only for causal attention"),
        (latents(dim=256), {}, r"latent_dim and rope_dim are \(512, 64\)"),
        (latents(dtype=F32), {}, "no float32 cache"),
        (latents(kv_dtype=E5M2), {}, "only fp8 latents are e4m3"),
        (latents(dtype=F16, kv_dtype=E4M3), {}, "output in bfloat16"),
        (latents(heads=20), {}, "unless the heads divide 128"),
        (latents(), {"key_ranges": RANGES}, "not given key_ranges"),
        (latents(), {"mask": MASK}, "not given mask"),
        (latents(), {"sliding_window": 3, "soft_cap": 5.0}, "not given sliding_window or soft_cap"),
        (latents(), {"batch_invariant": True}, "not given batch_invariant"),
        (latents(), {}, "needs an NVIDIA GPU"),
    ],
)
def test_refusals(case, options, reason):
    with pytest.raises(NotImplementedError, match=f'{reason}.*use backend="reference"'):
        attend(torch_backend, case, kv_of(case), **options, backend="flashinfer")


def test_narrower_values_cannot_be_appended():
    case, _ = ROWS["192-pair"]
    with pytest.raises(NotImplementedError, match="keys and values of one size"):
        write(torch_backend, case, kv_of(case), backend="flashinfer")


def test_fp8_latents_need_hopper():
    launch.check_gpu(translated(latents()).call, 8)
    call = translated(latents(kv_dtype=E4M3)).call
    launch.check_gpu(call, 9)
    with pytest.raises(NotImplementedError, match="compute capability 9, and this GPU has 8"):
        launch.check_gpu(call, 8)
