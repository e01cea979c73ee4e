"""The strided layers that vLLM cuts from one allocation, read and written where they lie."""

import itertools

import jax
import numpy as np
import pytest
import torch

import jaxattn as ja
from jaxattn import bridge, torch_backend
from jaxattn.core.rules import VLLM_LAYOUTS
from tests.cases import E4M3, F16, F32, Case, LatentCase
from tests.torch_cases import DEVICES, attend, emptied, kv_of, stored_bits, tokens_of, verify, write

AS_A_LAYER = {"layout": "HND", "kv_axis": -1}


def layers_in(order, *, layers=2, pages=3, heads=2, page=4, columns=32, before=0, after=0):
    """An allocation whose numbers all differ, and its layers as `[N, Hkv, P, 2D]`. Its storage may be larger."""
    sizes = {"L": layers, "B": pages, "H": heads, "N": page, "C": columns}
    count = layers * pages * heads * page * columns
    whole = torch.arange(before + count + after, dtype=torch.float32)[before : before + count]
    whole = whole.view([sizes[axis] for axis in order])
    return whole, whole.permute([order.index(axis) for axis in "LBHNC"])


def allocation_of(case, order, device="cpu"):
    """A case's layers in `order`, and its own as vLLM would hand it out."""
    pool = kv_of(case, device)
    pool = pool[..., None, :] if isinstance(case, LatentCase) else pool
    whole = pool.permute(["LBNHC".index(axis) for axis in order]).contiguous()
    return whole, whole.permute([order.index(axis) for axis in "LBHNC"])[case.layer]


def stacked(kind=Case, **shape):
    sizes = {"dim": 32, "rope_dim": 16} if kind is LatentCase else {"dim": 16}
    common = {"heads": 4, "dtype": F32, "kv_axis": -1, "num_layers": 3, "layer": 1, "page": 8, "tokens": 5}
    return kind([(3, 21), (1, 9)], **common | sizes | shape)


def assert_reads(view, cache):
    """By the strides that the kernels are given, and without compiling anything."""
    pages = cache._layer(None)
    memory, layer = np.asarray(pages.data).reshape(-1), 0 if pages.layer is None else int(pages.layer)
    page, head, token, column = np.indices((*view.shape[:3], view.shape[3] // 2))
    for half, wanted in zip(pages.pool.halves, view.chunk(2, dim=-1), strict=True):
        row = layer * half.layer_stride + page * half.page_stride + head * half.head_stride + token * half.token_stride
        np.testing.assert_array_equal(memory[half.offset + row + column], wanted)
    start = cache.data.unsafe_buffer_pointer() - view.untyped_storage().data_ptr()
    assert 0 <= start <= view.untyped_storage().nbytes() - cache.data.nbytes


@pytest.mark.parametrize(
    ("order", "strides"), [("LBNHC", (128, 16, 32, 1)), ("LBHNC", (128, 64, 16, 1)), ("BLHNC", (256, 64, 16, 1))]
)
def test_the_strides_that_vllm_gives(order, strides):
    """Those are for a head size of 8. Ours begin at 16, which doubles all but the last."""
    assert layers_in(order, columns=16)[1][1].stride() == strides
    view = layers_in(order)[1][1]
    assert view.stride() == (*(2 * stride for stride in strides[:3]), 1)
    cache = bridge.view_cache(view, **AS_A_LAYER)
    assert (cache.num_layers, cache.num_pages, cache.num_kv_heads, cache.page_size) == (None, 3, 2, 4)
    for got, wanted in zip(cache.read(np.arange(12)), view.transpose(1, 2).flatten(0, 1).chunk(2, -1), strict=True):
        np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize("order", VLLM_LAYOUTS)
def test_every_layer_is_found_whatever_the_sizes_and_the_storage(order):
    for layers, pages, heads, page in itertools.product((1, 3), (1, 3), (1, 2), (1, 4)):
        for before, after in (0, 0), (48, 0), (1024, 4096):
            sizes = {"layers": layers, "pages": pages, "heads": heads, "page": page, "before": before, "after": after}
            for view in layers_in(order, **sizes)[1]:
                assert_reads(view, bridge.view_cache(view, **AS_A_LAYER))


@pytest.mark.parametrize("order", VLLM_LAYOUTS)
def test_halves_and_transposes_of_a_layer_and_all_layers_at_once(order):
    whole, layers = layers_in(order)
    assert_reads(layers[1], bridge.view_cache(layers[1].chunk(2, dim=-1), layout="HND"))
    assert_reads(layers[1], bridge.view_cache(layers[1].transpose(1, 2), kv_axis=-1))
    for view, cache in zip(layers, bridge.view_cache(list(layers), **AS_A_LAYER), strict=True):
        assert_reads(view, cache)
    for cache in bridge.view_cache(layers, **AS_A_LAYER), bridge.view_cache(whole, layout=order, kv_axis=-1):
        assert (cache.num_layers, cache.data.shape) == (2, whole.shape)
        assert cache.data.unsafe_buffer_pointer() == whole.data_ptr()


@pytest.mark.parametrize("module", [bridge, torch_backend])
@pytest.mark.parametrize("order", VLLM_LAYOUTS)
@pytest.mark.parametrize(
    "case",
    [stacked(), stacked(dim=24, v_dim=16, kv_dtype=E4M3, k_scale=0.5, v_scale=2.0), stacked(LatentCase)],
    ids=["plain", "narrow fp8", "latent"],
)
def test_a_write_changes_only_its_own_slots(case, order, module):
    whole, view = allocation_of(emptied(case), order)
    keywords = {} if isinstance(case, LatentCase) else AS_A_LAYER
    assert write(module, case, view, **keywords, layer=None) is view
    assert stored_bits(whole) == stored_bits(allocation_of(case, order)[0])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "order", [order if order == "BHLNC" else pytest.param(order, marks=pytest.mark.long) for order in VLLM_LAYOUTS]
)
def test_one_compilation_attends_to_every_layer(order, device, compilations):
    for layer in range(3):
        case = stacked(layer=layer)  # the other layers hold NaN
        _, view = allocation_of(case, order, device)
        verify(case, attend(bridge, case, view, device, **AS_A_LAYER, layer=None))
        verify(case, attend(torch_backend, case, view, device, **AS_A_LAYER, layer=None, backend="reference"))
        assert not layer or not compilations
        compilations.clear()


@pytest.mark.long
@pytest.mark.parametrize(
    "name", ["cpu", "xla", "triton-interpret", pytest.param("mosaic-interpret", marks=pytest.mark.mosaic)]
)
@pytest.mark.parametrize("kind", [Case, LatentCase])
def test_layers_inside_the_pages_on_each_backend(kind, name):
    sizes = {"dim": 24, "v_dim": 16} if kind is Case else {}
    if name == "mosaic-interpret":
        sizes = {"dim": 192, "v_dim": 128, "dtype": F16} if kind is Case else {"dim": 512, "rope_dim": 64, "dtype": F16}
    case = stacked(kind, kv_dtype=E4M3, k_scale=0.5, **sizes)
    view = allocation_of(case, "BLHNC")[1].view(torch.uint8)
    keywords = {} if kind is LatentCase else AS_A_LAYER
    verify(case, attend(bridge, case, view, **keywords, layer=None, dtype="fp8", backend=name))


@pytest.mark.long
def test_jax_reads_one_layer_under_jit():
    case, latent = stacked(), stacked(LatentCase)
    cache = bridge.view_cache(allocation_of(case, "BLNHC")[1], **AS_A_LAYER)
    case.verify(jax.jit(lambda cache: ja.paged_attention(case.q, cache, case.batch(), return_lse=True))(cache))
    cache = bridge.view_latent_cache(allocation_of(latent, "BLNHC")[1], latent_dim=32)
    options = {"scale": latent.scale, "return_lse": True}
    latent.verify(jax.jit(lambda cache: ja.mla_attention(*latent.queries(), cache, latent.batch(), **options))(cache))
    *wanted, slots = tokens_of(latent)
    for got, half in zip(cache.read(slots), wanted, strict=True):
        np.testing.assert_array_equal(got, half)


@pytest.mark.long
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("order", ["LBNHC", "BLHNC"])
def test_inductor_writes_and_reads_a_layer_in_place(order, device):
    def step(q, kv, new, slots, *batch):
        bridge.write_kv(kv, new, new, slots, **AS_A_LAYER)
        return bridge.paged_attention(q, kv, *batch, **AS_A_LAYER)

    torch.compiler.reset()
    compiled, whole = (
        torch.compile(step, fullgraph=True),
        torch.zeros_like(layers_in(order, layers=3)[0], device=device),
    )
    layers = whole.permute([order.index(axis) for axis in "LBHNC"])
    indices = [torch.tensor(x, dtype=torch.int32, device=device) for x in ([5], [0, 1], [2], [[1]])]
    wanted = torch.zeros_like(layers)
    for layer in 1, 0, 2:
        new = torch.full((1, 2, 16), layer + 1.0, device=device)
        assert (compiled(torch.zeros_like(new), layers[layer], new, *indices) == new / 2).all()
        wanted[layer, 1, :, 1] = layer + 1
        assert torch.equal(layers, wanted)


@pytest.mark.parametrize(
    "view",
    [
        torch.zeros(3, 300)[:, :256].view(3, 2, 4, 32),
        torch.zeros(3, 2, 4, 48)[..., :32],
        torch.empty_strided((3, 2, 4, 32), (512, 128, 32, 1)),
        torch.zeros(1, 2, 4, 32).expand(3, -1, -1, -1),
    ],
    ids=["padded pages", "padded rows", "storage that ends early", "expanded"],
)
def test_other_strides_are_refused_and_not_copied(view):
    with pytest.raises(ValueError, match="never copied"):
        bridge.paged_attention(torch.zeros(1, 2, 16), view, [0, 1], [1], [[0]], **AS_A_LAYER)


def test_what_a_view_of_one_layer_refuses():
    cache, new = bridge.view_cache(layers_in("BLHNC")[1][1], **AS_A_LAYER), np.ones((1, 2, 16), np.float32)
    with pytest.raises(ValueError, match="would not see this write"):
        cache.write(new, new, [0])
    with pytest.raises(ValueError, match="no layer axis"):
        cache.read([0], layer=0)
    with pytest.raises(NotImplementedError, match="view the whole allocation"):
        ja.swap_pages(cache, ja.KVCache.zeros(1, 4, 2, 16, dtype=F32), [[0, 0]])
    with pytest.raises(ValueError, match=r"use SharedKVCache\.adopt"):
        bridge.SharedKVCache(cache)
