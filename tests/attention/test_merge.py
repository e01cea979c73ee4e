import numpy as np
import pytest

import jaxattn as ja
from tests import reference
from tests.cases import F32, Case, assert_close


def state(out, lse):
    return np.full((1, 1, 16), out, F32), np.full((1, 1), lse, F32)


def test_worked_example():
    out, lse = ja.merge_states(*state(1, 0), *state(2.7311, 2.3133))
    np.testing.assert_allclose([out[0, 0, 0], lse[0, 0]], [2.5752, 2.4076], atol=1e-4)


def test_halves_merge_into_the_whole_with_the_sink_counted_once():
    q, k, v = Case([(5, 40)], dtype=F32).requests[0]
    sinks = np.arange(8.0)
    a = reference.attention(q, k[:11], v[:11], causal=False, sinks=sinks)
    b = reference.attention(q, k[11:], v[11:])
    out, lse = ja.merge_states(*(x.astype(F32) for x in (*a, *b)))
    want_out, want_lse = reference.attention(q, k, v, sinks=sinks)
    assert_close(out, want_out, 1e-5)
    np.testing.assert_allclose(lse, want_lse, rtol=1e-6)


@pytest.mark.parametrize("empty", [np.inf, -np.inf])
def test_an_empty_state_is_ignored_even_if_its_output_is_nan(empty):
    out, lse = ja.merge_states(*state(np.nan, empty), *state(3, -200))
    assert (out[0, 0, 0], lse[0, 0]) == (3, -200)
    out, lse = ja.merge_states(*state(np.nan, empty), *state(np.nan, empty))
    assert (out[0, 0, 0], lse[0, 0]) == (0, -np.inf)


def test_shapes_must_agree():
    with pytest.raises(ValueError, match=r"lse_b must have shape \[T, Hq\] = \(1, 1\), got \(2, 1\)"):
        ja.merge_states(*state(1, 0), state(1, 0)[0], np.zeros((2, 1), F32))
