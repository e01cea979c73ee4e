"""A backend declines the calls that the manual says it does, and no others. Nothing here computes attention."""

import itertools

import jax
import numpy as np
import pytest

import jaxattn as ja
from tests.cases import BF16, E4M3, E5M2, F16, F32, Case, LatentCase, is_mosaic, within_limits

# Each limit is crossed by itself, with every supported value of a dtype or a head size.
SHAPES = {
    "dtypes": [
        {"dtype": dtype, "kv_dtype": kv_dtype}
        for dtype, kv_dtype in itertools.product((F32, BF16, F16, E4M3), (F32, BF16, F16, E4M3, E5M2))
    ],
    "head sizes": [{"dim": dim} for dim in range(16, 513, 8)],
    "values": [{"dim": k, "v_dim": v} for k, v in itertools.permutations((64, 128, 192, 256, 512), 2)],
    "page sizes": [{"page": page} for page in (*range(1, 34), 40, 48, 100, 131, 136, 200, 512)],
}
REASONS = {
    "dtypes": "need float32",
    "head sizes": "its head sizes are",
    "values": "its head sizes are",
    "page sizes": "its page sizes are",
}


def takes(backend, q, cache, batch, **options):
    """What `explain` says. It is only traced, so the cache may be a shape."""
    said = []
    jax.eval_shape(lambda *call: said.append(ja.explain(*call, backend=backend, **options)), q, cache, batch)
    return said[0].startswith(f"backend: {backend} ")


@pytest.mark.parametrize("limit", SHAPES)
def test_a_backend_declines_exactly_what_is_beyond_its_documented_limits(backend, limit):
    for shape in SHAPES[limit]:
        case = Case([(1, 9)], kv_axis=None, **shape)
        options = {"q_scale": 1.0} if case.dtype == E4M3 else {}
        expected = within_limits(backend, **shape)
        assert takes(backend, case.q, case.cache(), case.batch(), **options) == expected, shape
        if expected:
            continue
        calls = [case.paged] if limit == "page sizes" else [case.paged, case.varlen]
        for call in calls:
            with pytest.raises(NotImplementedError, match=f'{REASONS[limit]}.*; use "triton'):
                call(backend, **options)


def test_only_mosaic_declines_other_latent_sizes(backend):
    for dim, rope_dim in (512, 64), (512, 32), (256, 64), (128, 128), (192, 128):
        case, expected = (
            LatentCase([(1, 9)], dim=dim, rope_dim=rope_dim),
            within_limits(backend, dim=dim, rope_dim=rope_dim),
        )
        assert takes(backend, case.queries(), case.cache(), case.batch(), scale=1.0) == expected
        if not expected:
            with pytest.raises(NotImplementedError, match=rf"latent keys are 512\+64, and these are {dim}\+{rope_dim}"):
                case.paged(backend)


def test_only_mosaic_declines_a_general_mask(backend):
    case, mask = Case([(1, 9)]), np.ones((1, 32), bool)
    assert takes(backend, case.q, case.cache(), case.batch(), key_ranges=[[0, 9]])
    assert takes(backend, case.q, case.cache(), case.batch(), mask=mask) != is_mosaic(backend)


@pytest.mark.parametrize("kv_axis", [0, 1, -1, None])
def test_only_mosaic_declines_a_cache_of_2_to_the_30_keys_and_values(backend, kv_axis):
    q, batch = np.zeros((1, 8, 64), BF16), ja.Batch([0, 1], [1], [[0]])

    def cache(num_pages):
        """A page has 2**10 keys and values, over its heads and layers."""
        return jax.eval_shape(lambda: ja.KVCache.zeros(num_pages, 16, 8, 64, num_layers=4, kv_axis=kv_axis))

    assert takes(backend, q, cache(2**20 - 1), batch, layer=0)
    assert takes(backend, q, cache(2**20), batch, layer=0) != is_mosaic(backend)
