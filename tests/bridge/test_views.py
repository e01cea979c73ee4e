import jax
import numpy as np
import pytest
import torch

import jaxattn as ja
from jaxattn import bridge
from tests.cases import BF16, E4M3, E5M2, F16, F32, LAYOUTS, Case, bits
from tests.torch_cases import array, kv_of, parts


@pytest.mark.parametrize("dtype", [F32, BF16, F16, E4M3, E5M2], ids=str)
@pytest.mark.parametrize(("layout", "kv_axis"), LAYOUTS)
def test_every_layout_and_dtype_is_viewed_and_adopted(layout, kv_axis, dtype):
    case = Case([(1, 20)], dim=16, kv_dtype=dtype, layout=layout, kv_axis=kv_axis)
    kv, want = kv_of(case), case.cache()
    cache = bridge.view_cache(kv, layout=layout, kv_axis=kv_axis)
    assert (cache.layout, cache.kv_axis, cache.dtype) == (layout, kv_axis, dtype)
    assert [x.unsafe_buffer_pointer() for x in parts(cache.data)] == [x.data_ptr() for x in parts(kv)]
    assert bits(cache.data) == bits(want.data)
    del cache
    with bridge.SharedKVCache.adopt(kv, layout=layout, kv_axis=kv_axis).torch() as lent:
        assert [x.data_ptr() for x in parts(lent)] == [x.data_ptr() for x in parts(kv)]
        assert bits(tuple(map(array, parts(lent)))) == bits(want.data)


@pytest.mark.parametrize(
    ("cut", "declared"),
    [
        (lambda kv: kv.transpose(2, 3), {"layout": "HND"}),
        (lambda kv: kv.transpose(0, 1), {"kv_axis": 0}),
        (lambda kv: kv.unbind(1), {"kv_axis": None}),
        (lambda kv: kv.transpose(2, 3).unbind(1), {"layout": "HND"}),
    ],
)
def test_a_view_of_another_layout_is_read_as_it_lies(cut, declared):
    kv = torch.randn(3, 2, 4, 5, 16)
    cache = bridge.view_cache(cut(kv), **declared)
    assert (cache.layout, cache.kv_axis, cache.data.unsafe_buffer_pointer()) == ("NHD", 1, kv.data_ptr())
    np.testing.assert_array_equal(cache.data, kv)


def test_the_stride_of_one_kv_head_means_nothing():
    kv = torch.randn(3, 2, 4, 1, 16)
    cache = bridge.view_cache(kv.as_strided(kv.shape, (128, 64, 16, 7, 1)))
    assert cache.data.unsafe_buffer_pointer() == kv.data_ptr()
    assert cache.data.format.layout.major_to_minor == (0, 1, 2, 3, 4)


@pytest.mark.parametrize(
    ("kv", "error", "message"),
    [
        (torch.zeros(6, 2, 4, 2, 16)[::2], ValueError, "never copied"),
        (torch.zeros(3, 2, 4, 4, 16)[:, :, :, :2], ValueError, "never copied"),
        (torch.zeros(3, 2, 4, 2, 16).unbind(1)[::-1], ValueError, "never copied"),
        (torch.zeros(257)[1:].view(1, 2, 4, 2, 16), ValueError, "aligned"),
        (torch.zeros(3, 2, 4, 2, 16, dtype=torch.uint8), ValueError, "dtype must name its format"),
        (torch.zeros(3, 3, 4, 2, 16), ValueError, "must have shape"),
        (torch.zeros(3, 2, 4, 2, 16, dtype=torch.float64), TypeError, "kv.dtype"),
    ],
)
def test_a_cache_is_never_copied(kv, error, message):
    with pytest.raises(error, match=message):
        bridge.view_cache(kv)


def test_jax_may_not_write_to_it():
    cache, new = bridge.view_cache(torch.zeros(3, 2, 4, 2, 16)), np.ones((1, 2, 16), np.float32)
    for write in (
        lambda c: c.write(new, new, [0]),
        jax.jit(lambda c: c.copy_pages([[0, 1]])),
        lambda c: ja.swap_pages(ja.KVCache.zeros(1, 4, 2, 16, dtype="f4"), c, [[0, 1]]),
        lambda c: ja.keep_path(c, ja.Batch([0, 2], [2], [[0]]), [[1]]),
    ):
        with pytest.raises(ValueError, match="would not see this write"):
            write(cache)
