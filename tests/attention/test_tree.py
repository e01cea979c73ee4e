import jax
import numpy as np
import pytest

import jaxattn as ja
from tests.cases import BF16, E4M3, Case, arrange, bits, finest, small
from tests.trees import path_by_path, random_trees


@pytest.mark.parametrize(
    "options",
    [{}, {"sliding_window": 5, "alibi_slopes": 2.0 ** -np.arange(1, 5), "soft_cap": 4.0, "sinks": np.ones(4)}],
    ids=["plain", "every option"],
)
@pytest.mark.long
def test_a_tree_equals_each_path_alone(backend, options):
    # Trees that straddle blocks of keys, one without a context, a plain decode, and a prefill too long for the mask.
    case = Case([(64, 650), (4, 130), (1, 300), (7, 7), (70, 140)], dtype=finest(backend), tokens=150, **small(backend))
    if options:  # what no token sees may be gone
        column, token = np.divmod(np.arange(650 - 64 - 4), 16)
        case.pool[0][:, case.table[0, column], token] = np.nan
    mask, paths = random_trees(case, 64)
    case.compare(case.paged(backend, tree_mask=mask, **options), path_by_path(case, paths, **options))


def test_explicit_positions_and_parents_that_come_later():
    case = Case([(3, 9)], dtype=np.dtype("f4"), dim=16)
    mask, options = np.array([[1, 0, 1], [1, 1, 1], [0, 0, 1]], bool), {"alibi_slopes": np.ones(8), "sliding_window": 3}
    want = path_by_path(case, [[[2, 0], [2, 0, 1], [2]]], **options)
    case.compare(case.paged("xla", tree_mask=mask, tree_positions=[7, 8, 6], **options), want)
    moved = case.paged("xla", tree_mask=mask, tree_positions=[8, 8, 6], **options)[0]
    assert (moved[0] != want[0][0]).any() and np.allclose(moved[2], want[0][2], atol=1e-5)


@pytest.mark.parametrize(("layout", "kv_axis", "kv_dtype"), [("NHD", 1, BF16), ("HND", None, E4M3)], ids=str)
def test_keeping_a_path_moves_its_bytes_in_every_layer_and_nothing_else(layout, kv_axis, kv_dtype):
    case = Case(
        [(6, 9), (3, 4), (2, 2)], dim=16, page=4, layout=layout, kv_axis=kv_axis, kv_dtype=kv_dtype, num_layers=2
    )
    case.pool[1] = case.pool[0][::-1]
    path = np.array([[0, 2, 3, 5], [1, 2, -1, -1], [-1] * 4])
    kept = jax.jit(ja.keep_path, donate_argnums=0)(case.cache(), case.batch(), path)
    slots = np.asarray(case.batch().slots(11, 4))
    flat = case.pool.reshape(2, 2, -1, 2, 16)
    flat[:, :, slots[[1, 2, 3, 6, 7]]] = flat[:, :, slots[[2, 3, 5, 7, 8]]]
    assert bits(kept.data) == bits(arrange(case.pool, layout, kv_axis))


def test_refusals():
    case, mask = Case([(2, 9)], dim=16), np.ones((2, 2), bool)
    for options, message in [
        ({"tree_mask": np.ones((2, 65), bool)}, "n <= 64"),
        ({"tree_mask": mask, "causal": False}, "needs causal=True"),
        ({"tree_positions": [7, 8]}, "needs a tree_mask"),
        ({"tree_mask": mask, "tree_positions": [0, 1]}, "request 0: tree_positions .* from 7"),
    ]:
        with pytest.raises(ValueError, match=message):
            case.paged("xla", **options)
    for path in [[0, 0]], [[2]], [[-1, 1]]:
        with pytest.raises(ValueError, match="request 0: path is"):
            ja.keep_path(case.cache(), case.batch(), path)
