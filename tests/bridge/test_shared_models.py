"""Sharing and viewing latent caches, narrower values, and keys and values side by side."""

import functools

import numpy as np
import pytest
import torch

import jaxattn as ja
from jaxattn import bridge, torch_backend
from jaxattn.serving import Move, move_pages
from tests.cases import E4M3, F32, Case, LatentCase, bits
from tests.torch_cases import (
    DEVICES,
    attend,
    batch_of,
    emptied,
    kv_of,
    parts,
    stored_bits,
    tensor,
    tokens_of,
    verify,
    write,
)

LENGTHS = [(3, 21), (1, 9)]
FP8_LAYERS = {"kv_dtype": E4M3, "k_scale": 0.5, "num_layers": 2, "layer": 1}
CASES = {
    "latent": LatentCase(LENGTHS, heads=4, dim=32, rope_dim=8, dtype=F32),
    "latent-fp8-pair": LatentCase(LENGTHS, heads=4, dim=32, rope_dim=8, kv_axis=None, **FP8_LAYERS),
    "narrow-pair": Case(LENGTHS, heads=4, dim=24, v_dim=16, kv_axis=None),
    "narrow-fp8-BLHNC": Case(LENGTHS, heads=4, dim=24, v_dim=16, kv_axis=-1, layout="BLHNC", **FP8_LAYERS),
    "side-by-side": Case(LENGTHS, heads=4, dim=16, kv_axis=-1, layout="HND"),
}


def described(case):
    """What `view_cache`, `adopt` and their latent forms are told."""
    if isinstance(case, LatentCase):
        return {"latent_dim": case.dim, "cache_scale": case.k_scale}
    return {"layout": case.layout, "kv_axis": case.kv_axis, "v_head_dim": case.v_dim, "k_scale": case.k_scale}


def write_in_jax(layer, cache, *tokens):
    return cache.write(*tokens, layer=layer), None


@pytest.mark.long
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", CASES)
def test_each_framework_writes_half_of_an_adopted_cache(name, device):
    case = CASES[name]
    kv = kv_of(emptied(case), device)
    adopt = bridge.SharedKVCache.adopt_latent if isinstance(case, LatentCase) else bridge.SharedKVCache.adopt
    shared = adopt(kv, **described(case))
    addresses = [part.data_ptr() for part in parts(kv)]
    write(bridge, case, kv, device, rows=slice(0, None, 2))
    shared.step(functools.partial(write_in_jax, case.layer), *(x[1::2] for x in tokens_of(case)))
    assert stored_bits(kv) == stored_bits(kv_of(case))
    with shared.torch() as lent:
        assert [part.data_ptr() for part in parts(lent)] == addresses
        verify(case, attend(bridge, case, lent, device, **shared.keywords()))


@pytest.mark.parametrize("module", [pytest.param(bridge, marks=pytest.mark.long), torch_backend])
@pytest.mark.parametrize("name", CASES)
def test_the_torch_calls_take_a_shared_cache(name, module):
    case = CASES[name]
    shared, new = bridge.SharedKVCache(emptied(case).cache()), map(tensor, tokens_of(case))
    q, batch, options = tensor(case.q), batch_of(case), {"layer": case.layer, "return_lse": True}
    if isinstance(case, LatentCase):
        assert module.write_latent(shared, *new, layer=case.layer) is shared
        verify(case, module.mla_attention(*q.split([32, 8], dim=-1), shared, *batch, scale=case.scale, **options))
    else:
        assert module.write_kv(shared, *new, layer=case.layer) is shared
        verify(case, module.paged_attention(q, shared, *batch, **options))


@pytest.mark.parametrize("name", CASES)
def test_views(name):
    case = CASES[name]
    kv, view = kv_of(case), bridge.view_latent_cache if isinstance(case, LatentCase) else bridge.view_cache
    cache, wanted = view(kv, **described(case)), case.cache()
    assert isinstance(cache, type(wanted))
    assert (cache._pool, bits(cache.data)) == (wanted._pool, bits(wanted.data))
    assert [x.unsafe_buffer_pointer() for x in parts(cache.data)] == [x.data_ptr() for x in parts(kv)]
    with pytest.raises(ValueError, match="would not see this write"):
        cache.write(*tokens_of(case), layer=case.layer)


@pytest.mark.parametrize("name", ["latent", "side-by-side"])
def test_pages_can_be_swapped_out_of_a_view(name):
    case = CASES[name]
    view = bridge.view_latent_cache if isinstance(case, LatentCase) else bridge.view_cache
    pairs = [[page, page] for page in range(case.num_pages)]
    swapped = ja.swap_pages(view(kv_of(case), **described(case)), emptied(case).cache(), pairs)
    assert bits(swapped.data) == bits(case.data())


def test_latent_layers_of_one_page():
    """Their shape is that of one of vLLM's layers."""
    shared = bridge.SharedKVCache(ja.LatentCache.zeros(1, 4, latent_dim=16, rope_dim=8, num_layers=2))
    bridge.write_latent(shared, torch.ones(1, 16), torch.ones(1, 8), [2], layer=1)
    with shared.torch() as cache:
        assert cache[..., 0].flatten().tolist() == [0, 0, 0, 0, 0, 0, 1, 0]


@pytest.mark.long
def test_vllms_latent_layers_are_adopted_together():
    whole = torch.arange(3 * 2 * 4 * 24.0).view(3, 2, 1, 4, 24)
    wanted, layers = whole.clone(), [whole[:, 0], whole[:, 1]]
    shared = bridge.SharedKVCache.adopt_latent(layers, latent_dim=16)
    move_pages(shared, None, [Move("copy", [(0, 2)])])
    wanted[2] = wanted[0]
    assert torch.equal(torch.stack(layers, dim=1), wanted)


@pytest.mark.parametrize("module", [bridge, torch_backend])
def test_a_shared_cache_of_the_wrong_kind(module):
    latents, keys = (bridge.SharedKVCache(CASES[name].cache()) for name in ("latent", "side-by-side"))
    new = torch.ones(1, 2, 16)
    with pytest.raises(TypeError, match="kv is a SharedKVCache of a LatentCache"):
        module.write_kv(latents, new, new, [0])
    with pytest.raises(TypeError, match="cache is a SharedKVCache of a KVCache"):
        module.write_latent(keys, new[0], new[0], [0])
    with pytest.raises(ValueError, match="knows its own latent_dim"):
        module.write_latent(latents, new[0], new[0], [0], latent_dim=32)
    with pytest.raises(ValueError, match="knows its own v_head_dim"):
        module.write_kv(keys, new, new, [0], v_head_dim=16)


def test_a_step_that_drops_a_latent_write_is_refused():
    def forgetful(cache):
        cache.write(np.ones((1, 32), np.float32), np.ones((1, 8), np.float32), [0])
        return cache, None

    with pytest.raises(ValueError, match="the write would be lost"):
        bridge.SharedKVCache(CASES["latent"].cache()).step(forgetful)
