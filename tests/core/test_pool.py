import numpy as np
import pytest

from jaxattn.core.pool import Pool
from tests.cases import F32, LAYOUTS, SIDE_BY_SIDE, arrange


@pytest.mark.parametrize(
    ("layout", "kv_axis", "num_layers"),
    [(*kind, None) for kind in LAYOUTS + SIDE_BY_SIDE[:2]] + [(*kind, 3) for kind in LAYOUTS + SIDE_BY_SIDE],
)
def test_each_half_says_where_its_values_are(layout, kv_axis, num_layers):
    whole = np.random.default_rng(0).standard_normal((num_layers or 1, 2, 5, 4, 3, 16), np.float32)
    data = arrange(whole if num_layers else whole[0], layout, kv_axis)
    pool = Pool(5, 4, 3, (16, 16), F32, layout, kv_axis, num_layers)
    for half, want in (pool.k, whole[:, 0]), (pool.v, whole[:, 1]):
        layer, page, token, head, dim = np.indices((*want.shape[:-1], half.width))
        place = half.offset + layer * half.layer_stride + page * half.page_stride
        place += token * half.token_stride + head * half.head_stride + dim
        np.testing.assert_array_equal(half.array_in(data).ravel()[place], want)
