import jax.numpy as jnp
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxattn.core.masks import Mask

DISTANCES = st.none() | st.integers(0, 30) | st.just(2**31 - 2)
KEYS = np.arange(40)


@settings(max_examples=100)
@given(DISTANCES, DISTANCES, st.integers(-5, 39), st.integers(0, 10), st.integers(0, 40))
def test_the_ranges_are_the_union_and_the_intersection_of_the_rows(left, right, first, more, key_len):
    last = min(first + more, key_len - 1)  # as with more new tokens than keys, a place may be negative
    first = min(first, last)
    distance = KEYS - np.arange(first, last + 1)[:, None]
    in_window = (distance >= -(np.inf if left is None else left)) & (distance <= (np.inf if right is None else right))
    seen, mask = in_window & (key_len > KEYS), Mask(left, right)
    tile = [jnp.int32(x) for x in (first, last, first, key_len)]
    assert list(range(*mask.keys_in_reach(*tile))) == KEYS[seen.any(axis=0)].tolist()
    assert list(range(*mask.keys_seen_by_all(*tile))) == KEYS[seen.all(axis=0)].tolist()
    np.testing.assert_array_equal(mask.sees(KEYS, distance, None), in_window)
