"""The calls that take a `SharedKVCache` in place of a cache."""

import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import jaxattn as ja
from jaxattn import bridge, torch_backend
from jaxattn.serving import Move, move_pages
from tests.bridge.signals import handling, interrupted_everywhere
from tests.torch_cases import DEVICES

PAGES = 12
MOVES = [
    Move("out", [(page, 11 - page) for page in range(10)]),
    Move("copy", [(11, 0), (10, 1)]),
    Move("in", [(2, 5), (11, 6), (0, 7)]),
]


def numbered(first, device="cpu"):
    """Two layers, in which each page holds its own number."""
    pages = np.arange(first, first + PAGES, dtype=np.float32).reshape(-1, 1, 1, 1, 1) * np.ones((2, 1, 1, 16), "f4")
    with jax.default_device(jax.devices(device)[0]):
        return [ja.KVCache.wrap(jnp.array(pages)) for _ in range(2)]


def numbers(caches):
    if isinstance(caches, bridge.SharedKVCache):
        with caches.torch() as kv:
            layers = torch.stack(kv).cpu().numpy()
    else:
        layers = np.stack([cache.data for cache in caches])
    assert (layers == layers[:1, :, :1, :, :, :1]).all()
    return layers[0, :, 0, 0, 0, 0].tolist()


def moved(cache, host):
    cache, host = list(cache), list(host)
    for kind, pairs in MOVES:
        for source, target in pairs:
            (host if kind == "out" else cache)[target] = (host if kind == "in" else cache)[source]
    return cache, host


@pytest.mark.floor
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("share_host", [False, True])
def test_pages_move_in_place(share_host, device):
    shared = bridge.SharedKVCache(numbered(0, device))
    host = bridge.SharedKVCache(numbered(100)) if share_host else numbered(100)
    with shared.torch() as kv:
        addresses = [layer.add_(20).data_ptr() for layer in kv]
    returned, host = move_pages(shared, host, iter(MOVES))
    assert returned is shared
    assert (numbers(shared), numbers(host)) == moved(range(20, 32), range(100, 112))
    with shared.torch() as kv:
        assert [layer.data_ptr() for layer in kv] == addresses


def test_an_adopted_tensor_sees_the_move():
    kv = torch.arange(PAGES * 32.0).view(PAGES, 2, 1, 1, 16).clone()
    want = kv[[3, *range(1, PAGES)]]
    move_pages(bridge.SharedKVCache.adopt(kv), None, [Move("copy", [(3, 0)])])
    assert torch.equal(kv, want)


@pytest.mark.parametrize(
    ("bad", "message", "first"),
    [(Move("copy", [(0, 99)]), "99", 3), (Move("out", [(0, 1)]), "needs a host", 0), (Move("up", []), "'up'", 0)],
)
def test_a_bad_move_does_not_lose_the_cache(bad, message, first):
    shared = bridge.SharedKVCache(numbered(0))
    with pytest.raises(ValueError, match=message):
        move_pages(shared, None, [Move("copy", [(3, 0)]), bad])
    assert numbers(shared) == [first, *range(1, PAGES)]


@pytest.mark.long
def test_an_interrupt_leaves_all_the_moves_or_none():
    def where(filename):
        return filename.endswith(("bridge/shared.py", "serving/moves.py"))

    def renumber():
        for each, first in (shared, 0), (host, 100):
            with each.torch() as kv:
                for layer in kv:
                    layer[:] = torch.arange(first, first + PAGES).view(-1, 1, 1, 1, 1)

    shared, host = bridge.SharedKVCache(numbered(0)), bridge.SharedKVCache(numbered(100))
    move_pages(shared, host, MOVES)
    renumber()
    before, outcomes = (numbers(shared), numbers(host)), set()
    with handling(signal.SIGINT, signal.default_int_handler):
        for _ in interrupted_everywhere(lambda: move_pages(shared, host, MOVES), where=where, kinds=["line"]):
            outcomes.add([before, moved(*before)].index((numbers(shared), numbers(host))))
            renumber()
    assert outcomes == {0, 1}


@pytest.mark.parametrize("calls", [bridge, torch_backend], ids=["bridge", "torch_backend"])
def test_the_torch_calls_use_the_caches_own_layout_and_scales(calls):
    shared = bridge.SharedKVCache(ja.KVCache.zeros(2, 4, 1, 16, dtype="fp8", layout="HND", kv_axis=0, v_scale=0.5))
    q, k, v = torch.zeros(1, 2, 16), torch.ones(2, 1, 16), torch.tensor([2.0, 6.0]).view(2, 1, 1).repeat(1, 1, 16)
    assert calls.write_kv(shared, k, v, [4, 5]) is shared
    with shared.torch() as kv:
        assert kv[1, 1, 0, :, 0].float().tolist() == [4, 12, 0, 0]
    assert (calls.paged_attention(q, shared, [0, 1], [2], [[1]]) == 4).all()
    with pytest.raises(ValueError, match="knows its own k_scale"):
        calls.write_kv(shared, k, v, [4, 5], k_scale=2.0)
    with pytest.raises(TypeError, match="several caches"):
        calls.write_kv(bridge.SharedKVCache(numbered(0)), k, v, [4, 5])
