import collections
import types

import jax
import numpy as np
import pytest
import torch

import jaxattn as ja
from jaxattn import bridge

pytestmark = pytest.mark.floor
SHAPE = (2, 2, 4, 1, 16)


class Outputs(collections.OrderedDict):
    """A subclass is no pytree."""


MAPPINGS = [dict, collections.OrderedDict, collections.UserDict, types.MappingProxyType, Outputs]


def test_a_state_dict_goes_to_jax_and_back():
    def new_model():
        return torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.BatchNorm1d(3))

    model, other = new_model(), new_model()
    model(torch.randn(5, 4))
    state = model.state_dict(keep_vars=True)
    arrays = bridge.to_jax(state)
    assert list(arrays) == list(state) and arrays["1.num_batches_tracked"] == 1
    assert arrays["0.weight"].unsafe_buffer_pointer() == model[0].weight.data_ptr()
    other.load_state_dict(bridge.to_torch(arrays))
    torch.testing.assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("mapping", MAPPINGS)
def test_any_mapping_is_taken_at_any_depth(mapping):
    kv = torch.randn(SHAPE)
    nest = mapping({"layers": [mapping({"kv": kv})], "absent": None})
    arrays = bridge.to_jax(nest)
    assert [leaf.unsafe_buffer_pointer() for leaf in jax.tree.leaves(arrays)] == [kv.data_ptr()]
    assert bridge.to_torch(mapping(arrays))["layers"][0]["kv"].data_ptr() == kv.data_ptr()
    assert bridge.view_cache(nest)["layers"][0]["kv"].data.unsafe_buffer_pointer() == kv.data_ptr()
    del arrays
    with bridge.SharedKVCache.adopt(nest).torch() as lent:
        assert lent["layers"][0]["kv"].data_ptr() == kv.data_ptr()
    with bridge.SharedKVCache(mapping({"kv": ja.KVCache.zeros(2, 4, 1, 16)})).torch() as lent:
        assert lent["kv"].shape == SHAPE


@pytest.mark.parametrize(
    "tensor",
    [torch.arange(24.0)[8:], torch.arange(24.0)[::2], torch.arange(3), torch.arange(6).view(2, 3).T],
    ids=["misaligned, as in a mapped checkpoint", "gaps", "int64", "transposed int64"],
)
def test_only_a_nest_is_copied_unasked(tensor):
    np.testing.assert_array_equal(bridge.to_jax({"w": tensor})["w"], tensor)
    copy = bridge.to_jax(tensor, may_copy=True)
    np.testing.assert_array_equal(copy, tensor)
    # Only memory of JAX's own is donated in place. On a GPU, Torch could reuse its own while JAX still reads it.
    copy = bridge.to_jax(tensor, may_copy=True)
    address = copy.unsafe_buffer_pointer()
    assert jax.jit(lambda x: x + 1, donate_argnums=0)(copy).unsafe_buffer_pointer() == address
    with pytest.raises((TypeError, ValueError), match=r"tensor\['w'\]\[0\]"):
        bridge.to_jax({"w": [tensor]}, may_copy=False)


@pytest.mark.parametrize(
    ("leaf", "error"),
    [(torch.tensor([2**40]), ValueError), (torch.zeros(2, dtype=torch.float64), TypeError), ("text", TypeError)],
)
def test_a_leaf_that_would_change_is_refused_by_name(leaf, error):
    with pytest.raises(error, match=r"tensor\['w'\]"):
        bridge.to_jax({"w": leaf})


def test_two_tensors_are_a_pair_to_view_cache_and_three_are_layers():
    k, v = torch.zeros(SHAPE).unbind(1)
    assert bridge.view_cache([k, v]).num_pages == 2
    assert [cache.num_pages for cache in bridge.view_cache([torch.zeros(SHAPE)] * 3)] == [2] * 3
    assert [cache.num_pages for cache in bridge.view_cache([(k, v), (k, v)])] == [2] * 2
