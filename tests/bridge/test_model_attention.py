"""Masks, narrower values, large heads and latent attention on Torch tensors, against float64 and SDPA."""

import types

import jax
import numpy as np
import pytest
import torch

from jaxattn import bridge, torch_backend
from tests import peers
from tests.backends.test_masks import random_mask, random_ranges
from tests.bridge.test_operators import Recorder
from tests.cases import BF16, E4M3, E5M2, F16, F32, TOLERANCE, Case, LatentCase, assert_close
from tests.torch_cases import (
    DEVICES,
    array,
    attend,
    batch_of,
    emptied,
    kv_of,
    stored_bits,
    tensor,
    tokens_of,
    verify,
    write,
)

LENGTHS = [(3, 21), (1, 9), (0, 4), (4, 4)]
NARROW = Case(LENGTHS, heads=4, dim=24, v_dim=16, kv_axis=-1, dtype=F32, tokens=10)
LATENT = LatentCase(LENGTHS, heads=4, dim=32, rope_dim=8, dtype=F32, tokens=10)
RANGES, MASK = random_ranges(NARROW), random_mask(NARROW, 24)
KEY_STARTS = [0, 21, 30, 34, 38]
PER_HEAD = [0.1, 0.2, 0.3, 0.4]
FP8_LAYERS = {"k_scale": 0.5, "num_layers": 2, "layer": 1}
ROWS = {
    "narrow-ranges": (NARROW, {"key_ranges": RANGES}),
    "latent": (LATENT, {}),
    "192-pair-mask": (Case(LENGTHS, heads=4, dim=192, v_dim=128, kv_axis=None, tokens=10), {"mask": MASK}),
    "192-fp8": (Case(LENGTHS, dim=192, v_dim=128, kv_axis=-1, layout="HND", kv_dtype=E4M3, **FP8_LAYERS), {}),
    "512": (Case(LENGTHS, heads=2, kv_heads=1, dim=512, dtype=F16), {"sliding_window": 5}),
    "deepseek": (LatentCase(LENGTHS, tokens=10), {"key_ranges": RANGES}),
    "deepseek-fp8-pair": (LatentCase(LENGTHS, kv_axis=None, kv_dtype=E4M3, **FP8_LAYERS), {"causal": False}),
    "deepseek-e5m2": (LatentCase(LENGTHS, dtype=E4M3, kv_dtype=E5M2, **FP8_LAYERS), {"q_scale": 0.5}),
    "latent-mask": (LATENT, {"mask": MASK, "sinks": PER_HEAD, "alibi_slopes": PER_HEAD}),
}
QUICK = ("narrow-ranges", "latent")


def check(case, result, **options):
    verify(case, result, **options)
    assert_close(array(result[0]), peers.sdpa(case, **options), TOLERANCE[BF16 if case.dtype == E4M3 else case.dtype])


def varlen(case, device="cpu", call=bridge.varlen_attention, **options):
    k, v = (tensor(x.astype(case.dtype), device) for x in tokens_of(case)[:2])
    return call(tensor(case.q, device), k, v, batch_of(case, device)[0], KEY_STARTS, return_lse=True, **options)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.floor if name in QUICK else pytest.mark.long) for name in ROWS]
)
def test_the_operators(name, device):
    case, options = ROWS[name]
    kv = write(bridge, case, kv_of(emptied(case), device), device)
    assert stored_bits(kv) == stored_bits(kv_of(case))
    check(case, attend(bridge, case, kv, device, **options), **options)


@pytest.mark.parametrize("name", ROWS)
def test_the_reference(name):
    case, options = ROWS[name]
    kv = write(torch_backend, case, kv_of(emptied(case)))
    assert stored_bits(kv) == stored_bits(kv_of(case))
    check(case, attend(torch_backend, case, kv, **options), **options)


@pytest.mark.long
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["narrow-ranges", "192-pair-mask", "512"])
def test_varlen(name, device):
    case, options = ROWS[name]
    check(case, varlen(case, device, **options), **options)


@pytest.mark.parametrize("module", [bridge, torch_backend])
def test_the_forms_of_a_packed_latent_cache(module):
    packed = kv_of(LATENT)
    for cache in packed[:, None], packed.split([32, 8], dim=-1), packed[:, None].split([32, 8], dim=-1):
        verify(LATENT, attend(module, LATENT, cache))


@pytest.mark.long
@pytest.mark.parametrize("module", [bridge, torch_backend])
def test_absorbed_attention_is_the_unabsorbed_one(module):
    generator = torch.Generator().manual_seed(0)
    shapes = (7, 512), (7, 64), (7, 2, 128), (7, 2, 64), (2, 128, 512), (2, 128, 512)
    latent, rope, q_nope, q_rope, w_k, w_v = (torch.randn(shape, generator=generator) for shape in shapes)
    w_k, w_v = w_k / 512**0.5, w_v / 512**0.5
    cache = module.write_latent(torch.full((3, 4, 576), torch.nan), latent, rope, [8, 9, 10, 11, 0, 1, 2])
    q_latent = torch.einsum("thd,hdc->thc", q_nope, w_k)
    out = module.mla_attention(q_latent, q_rope, cache, [0, 7], [7], [[2, 0]], scale=192**-0.5)
    k_nope, v = (torch.einsum("tc,hdc->htd", latent, w) for w in (w_k, w_v))
    q, k = torch.cat([q_nope, q_rope], -1).transpose(0, 1), torch.cat([k_nope, rope.expand(2, -1, -1)], -1)
    wanted = torch.nn.functional.scaled_dot_product_attention(q.double(), k.double(), v.double(), is_causal=True)
    assert_close(torch.einsum("thc,hdc->thd", out, w_v), wanted.transpose(0, 1).numpy(), TOLERANCE[F32])


@pytest.mark.long
def test_opcheck():
    with Recorder() as recorder:
        for name in "narrow-ranges", "latent", "192-pair-mask":
            case, options = ROWS[name]
            kv = jax.tree.map(torch.nan_to_num, kv_of(case))
            attend(bridge, case, write(bridge, case, kv), **options)
        varlen(NARROW, mask=np.packbits(MASK, axis=1, bitorder="little"))
    assert len(recorder.calls) == 7
    for operator, args in recorder.calls:
        fresh = [torch.randn_like(x) if x.is_floating_point() else x for x in args[:2]]  # so that a write changes bits
        assert set(torch.library.opcheck(operator, (*fresh, *args[2:])).values()) == {"SUCCESS"}


@pytest.mark.long
def test_under_torch_compile():
    """The second call of each function has other sizes, which Torch then makes symbolic."""
    torch.compiler.reset()
    names = "paged_attention", "varlen_attention", "mla_attention", "write_kv", "write_latent"
    settings = {"fullgraph": True, "backend": "aot_eager"}
    compiled = types.SimpleNamespace(**{name: torch.compile(getattr(bridge, name), **settings) for name in names})
    for name in "narrow-ranges", "latent", "192-pair-mask", "deepseek-fp8-pair":
        case, options = ROWS[name]
        given = {key: tensor(x) if isinstance(x, np.ndarray) else x for key, x in options.items()}
        kv = write(compiled, case, kv_of(emptied(case)))
        verify(case, attend(compiled, case, kv, **given), **options)
    verify(NARROW, varlen(NARROW, call=compiled.varlen_attention, key_ranges=tensor(RANGES)), key_ranges=RANGES)


def test_latent_attention_has_no_gradient():
    q_latent, q_rope = tensor(LATENT.q).split([32, 8], dim=-1)
    keywords = {"latent_dim": 32, "scale": 1.0, "return_lse": True}
    out, _ = bridge.mla_attention(q_latent, q_rope.requires_grad_(), kv_of(LATENT), *batch_of(LATENT), **keywords)
    with pytest.raises(NotImplementedError, match="forward only"):
        out.sum().backward()


@pytest.mark.parametrize("module", [bridge, torch_backend])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q_latent": torch.zeros(1, 4, 16)}, ValueError, r"q_latent must have shape \[T, Hq, 32\]"),
        ({"q_latent": torch.zeros(4, 32)}, ValueError, "q_latent must have shape"),
        ({"q_rope": torch.zeros(1, 2, 8)}, ValueError, "q_rope must have shape"),
        ({"q_rope": torch.zeros(1, 4, 8).half()}, TypeError, "q_rope.dtype"),
        ({"scale": None}, TypeError, "scale is required"),
        ({"latent_dim": 512}, ValueError, "cache's last axis must hold latent_dim=512"),
        ({"latent_dim": 20}, ValueError, "latent_dim must be a multiple of 8"),
        ({"cache": torch.zeros(4, 40)}, ValueError, "cache must have shape"),
        ({"cache": torch.zeros(3, 4, 40).double()}, TypeError, "cache.dtype"),
        ({"cache": torch.zeros(3, 4, 40).byte()}, ValueError, "cache is uint8, so dtype"),
        ({"cache": (torch.zeros(3, 4, 32), torch.zeros(3, 2, 8))}, ValueError, "latent and rope must be alike"),
        ({"cache": (torch.zeros(3, 4, 48), torch.zeros(3, 4, 8))}, ValueError, "latent_dim is 32"),
        ({"cache": torch.zeros(2, 3, 4, 40)}, ValueError, "layer is required"),
        ({"cache": torch.zeros(3, 1, 4, 40), "layer": 0}, ValueError, "layer must be None"),
        ({"cache_scale": [1.0, 2.0]}, ValueError, "cache_scale must have shape"),
        ({"key_ranges": [[0, 1, 2]]}, ValueError, "key_ranges must have shape"),
        ({"k_scale": 1.0}, TypeError, "k_scale"),
    ],
)
def test_bad_latent_arguments(module, change, error, message):
    given = {"q_latent": torch.zeros(1, 4, 32), "q_rope": torch.zeros(1, 4, 8), "cache": torch.zeros(3, 4, 40)}
    given |= {"query_start_loc": [0, 1], "seq_lens": [1], "block_table": [[0]], "scale": 1.0, "latent_dim": 32}
    with pytest.raises(error, match=message):
        module.mla_attention(**given | change)


@pytest.mark.parametrize("module", [bridge, torch_backend])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"latent": torch.ones(1, 24)}, ValueError, r"latent must have shape .* \(1, 32\)"),
        ({"rope": torch.ones(1, 1, 8)}, ValueError, "rope must have shape"),
        ({"rope": torch.ones(1, 8).int()}, TypeError, "rope.dtype"),
        ({"cache": torch.zeros(1, 4, 40).expand(3, -1, -1)}, ValueError, "cache is an expanded tensor"),
    ],
)
def test_bad_latent_writes(module, change, error, message):
    given = {"cache": torch.zeros(3, 4, 40), "latent": torch.ones(1, 32), "rope": torch.ones(1, 8), "slots": [0]}
    with pytest.raises(error, match=message):
        module.write_latent(**given | change, latent_dim=32)


@pytest.mark.parametrize("module", [bridge, torch_backend])
@pytest.mark.parametrize(
    ("kv", "change", "message"),
    [
        (torch.zeros(6, 16, 2, 40), {"v_head_dim": None}, "must have the keys' head_dim of 20.*v_head_dim"),
        (torch.zeros(6, 16, 2, 40), {"v_head_dim": 40}, "v_head_dim is 40"),
        (torch.zeros(6, 2, 16, 2, 24), {"kv_axis": 1}, "v_head_dim is 16, but kv's values have 24"),
        (torch.zeros(6, 16, 2, 40), {"layout": "BLHNC"}, r"kv must have shape \[page, layer, head, token, dim\]"),
        (torch.zeros(6, 16, 2, 544), {"v_head_dim": 520}, "v_head_dim must be a multiple of 8 from 16 to 512"),
    ],
)
def test_bad_widths(module, kv, change, message):
    for call in attend, write:
        with pytest.raises(ValueError, match=message):
            call(module, NARROW, kv, **change)


def test_a_mask_must_cover_varlens_keys():
    with pytest.raises(ValueError, match="request 0 has 21 keys, but mask covers only 16"):
        varlen(NARROW, mask=MASK[:, :16])
