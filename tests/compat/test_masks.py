"""FlashInfer's custom masks and bidirectional ranges, against float64."""

import jax
import numpy as np
import pytest

from jaxattn.compat import flashinfer
from tests.cases import F16, F32, bits
from tests.compat.flashinfer_cases import (
    DIM,
    HEADS,
    KV_HEADS,
    MIXED,
    SIZES,
    make_case,
    natural,
    page_lists,
    pool,
    ragged,
    run,
)
from tests.compat.test_flashinfer_options import SLOPES, rotated

# Rows that begin inside a byte and cross a word, a request without keys, and one without queries.
UNEVEN = [(5, 37), (2, 0), (0, 6), (1, 14), (3, 3)]


def random_masks(case):
    """Each request's `[Lq, Lk]`. The first row sees nothing."""
    masks = [np.random.default_rng(i).random(shape) < 0.6 for i, shape in enumerate(case.lengths)]
    masks[0][0] = False
    return masks


def flat(masks):
    return np.concatenate([mask.ravel() for mask in masks])


def packed(masks):
    return np.concatenate([np.packbits(mask.ravel(), bitorder="little") for mask in masks])


def by_row(masks, left=None):
    width = max(mask.shape[1] for mask in masks)
    if left is not None:
        masks = [np.triu(mask, mask.shape[1] - mask.shape[0] - left) for mask in masks]
    return np.concatenate([np.pad(mask, [(0, 0), (0, width - mask.shape[1])]) for mask in masks])


def paged(case, wrapper=None, **options):
    wrapper = wrapper or flashinfer.BatchPrefillWithPagedKVCacheWrapper(None)
    return wrapper.plan(case.starts, *page_lists(case), *SIZES, **options)


def test_the_worked_examples_bytes():
    """With zero scores and one-hot values, a row's output shows the keys that it sees."""
    q, k, v = np.zeros((3, 1, 16), F32), np.zeros((7, 1, 16), F32), np.eye(16, dtype=F32)[[0, 1, 2, 0, 1, 2, 3], None]
    wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(None)
    mask = np.frombuffer(bytes.fromhex("3B 0D"), np.uint8)
    wrapper.plan([0, 2, 3], [0, 3, 7], 1, 1, 16, packed_custom_mask=mask, q_data_type=F32)
    out, _ = run(wrapper, q, k, v)
    assert (out[:, 0, :4] > 0).astype(int).tolist() == [[1, 1, 0, 0], [1, 1, 1, 0], [1, 0, 1, 1]]


@pytest.mark.parametrize("left", [4, pytest.param(None, marks=pytest.mark.long)])
def test_a_mask_replaces_the_causal_rule_but_not_the_window(left):
    case = make_case(UNEVEN, tokens=13)
    masks, options = random_masks(case), {"causal": True, "window_left": -1 if left is None else left}
    result = run(paged(case, custom_mask=flat(masks), **options), case.q, pool(case))
    case.verify(natural(result), mask=by_row(masks, left))
    both = {"packed_custom_mask": packed(masks), "custom_mask": ~flat(masks)}
    assert bits(run(paged(case, **both, **options), case.q, pool(case))) == bits(result)


@pytest.mark.long
@pytest.mark.parametrize("name", ["custom_mask", "packed_custom_mask"])
def test_plans_under_jit(name):
    case = make_case(UNEVEN)
    masks, (k, v, key_starts) = random_masks(case), ragged(case)
    mask = flat(masks) if name == "custom_mask" else packed(masks)

    @jax.jit
    def attend(mask, starts, lists, key_starts):
        first = flashinfer.BatchPrefillWithPagedKVCacheWrapper(None).plan(starts, *lists, *SIZES, **{name: mask})
        second = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(None).plan(
            starts, key_starts, *SIZES[:3], **{name: mask}
        )
        return first.run_return_lse(case.q, pool(case)), second.run_return_lse(case.q, k, v)

    for result in attend(mask, case.starts, page_lists(case), key_starts):
        case.verify(natural(result), mask=by_row(masks))


@pytest.mark.long
def test_a_graph_wrapper_takes_a_whole_buffer_and_a_later_plan_drops_the_mask():
    case = make_case(MIXED)
    masks, buffers = random_masks(case), {"custom_mask_buf": np.zeros(64, np.uint8), "mask_indptr_buf": np.zeros(4)}
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(None, use_cuda_graph=True, **buffers)
    paged(case, wrapper, custom_mask=np.pad(flat(masks), (0, 99), constant_values=True))
    case.verify(natural(wrapper.forward_return_lse(case.q, pool(case), causal=True)), mask=by_row(masks))
    stored = jax.export.export(run)(wrapper, case.q, pool(case)).serialize()
    case.verify(natural(jax.export.deserialize(stored).call(wrapper, case.q, pool(case))), mask=by_row(masks))
    case.verify(natural(run(paged(case, wrapper, causal=True), case.q, pool(case))))


@pytest.mark.long
@pytest.mark.parametrize("encoding", ["NONE", "ALIBI", "ROPE_LLAMA"])
def test_the_single_call_and_the_wrapper_with_each_encoding(encoding):
    case = make_case([(5, 11)], dtype=F32)
    (q, k, v), (mask,) = case.requests[0], random_masks(case)
    mask[0, 3] = True
    single = flashinfer.single_prefill_with_kv_cache_return_lse(q, k, v, custom_mask=mask, pos_encoding_mode=encoding)
    wrapper = paged(case, packed_custom_mask=packed([mask]), pos_encoding_mode=encoding, q_data_type=F32)
    if encoding == "ROPE_LLAMA":
        q, k = rotated(q, 6, 1e4, 1.0), rotated(k, 0, 1e4, 1.0)
    k, v = (np.repeat(x.astype(np.float64), HEADS // KV_HEADS, axis=1) for x in (k, v))
    scores = np.einsum("qhd,khd->hqk", q, k) * DIM**-0.5
    if encoding == "ALIBI":
        scores += SLOPES[:, None, None] * (np.arange(11) - np.arange(5)[:, None])
    scores[:, ~mask] = -np.inf
    lse = np.logaddexp.reduce(scores, axis=2)
    want = np.einsum("hqk,khd->qhd", np.exp(scores - lse[..., None]), v), lse.T
    for result in single, run(wrapper, case.q, pool(case)):
        case.compare(natural(result), want)


@pytest.mark.long
@pytest.mark.parametrize("lengths", [[(0, 0)], [(2, 0)]])
def test_an_empty_mask(lengths):
    case = make_case(lengths, tokens=2)
    out, lse = run(paged(case, custom_mask=np.zeros(0, bool)), case.q, pool(case))
    assert not out.any() and (lse == -np.inf).all()


def test_a_mask_of_the_wrong_size_or_dtype_is_named():
    case = make_case(MIXED)
    masks, (q, k, v) = random_masks(case), case.requests[0]
    for error, message, options in [
        (ValueError, "^custom_mask .* which is 68 entries", {"custom_mask": flat(masks)[1:]}),
        (ValueError, "^custom_mask .* which is 68 entries", {"custom_mask": by_row(masks)}),
        (ValueError, "packed_custom_mask .* 10 bytes", {"packed_custom_mask": np.packbits(flat(masks))}),
        (TypeError, "^custom_mask.dtype", {"custom_mask": flat(masks).astype(F32)}),
        (TypeError, "packed_custom_mask.dtype", {"packed_custom_mask": flat(masks)}),
    ]:
        with pytest.raises(error, match=message):
            paged(case, **options)
    with pytest.raises(ValueError, match=r"custom_mask must have shape \[T, L\] = \(5, 9\)"):
        flashinfer.single_prefill_with_kv_cache(q, k, v, custom_mask=masks[0].T)


def ranges_wrapper(case, **options):
    fixed = {"q_data_type": F16, "kv_data_type": F16, "head_dim_qk": DIM, "head_dim_vo": DIM}
    return paged(case, flashinfer.BatchPrefillWithCausalBidirectionalRangesWrapper(None, **fixed), **options)


@pytest.mark.parametrize(
    ("causal_left", "range_left"),
    [(1, 4), *(pytest.param(*windows, marks=pytest.mark.long) for windows in [(-1, -1), (0, 0), (2**31 - 1, 1)])],
)
def test_bidirectional_ranges(causal_left, range_left):
    """The spans hold their token, lie beside its window, lie apart from it on either side, or are empty."""
    case = make_case([(6, 12), (1, 14), (3, 3)], tokens=11)
    spans = np.array(
        [[-1, -1], [3, 9], [9, 10], [11, 11], [0, 7], [5, 2], [2, 4], [0, 2**31 - 1], [0, 2], [-1, -1], [0, 5]]
    )

    @jax.jit
    def attend(wrapper, q, kv, spans):
        return wrapper.run_return_lse(q, kv, spans, causal_left, range_left)

    keys = np.arange(14)
    distance = np.r_[6:12, 13, 0:3, 0][:, None] - keys
    causal = (distance >= 0) & ((causal_left < 0) | (distance <= causal_left))
    in_span = (spans[:, :1] <= keys) & (keys <= spans[:, 1:]) & ((range_left <= 0) | (distance < range_left))
    result = attend(ranges_wrapper(case, sm_scale=0.3), case.q, pool(case), spans)
    case.verify(natural(result), scale=0.3, mask=causal | in_span)


def test_the_ranges_wrapper_refuses():
    case = make_case(MIXED)
    for error, message, call in [
        (NotImplementedError, "causal", lambda: ranges_wrapper(case, causal=True)),
        (ValueError, "q_data_type is bfloat16, but .* float16", lambda: ranges_wrapper(case, q_data_type="bfloat16")),
        (ValueError, "bidirectional_ranges must have", lambda: ranges_wrapper(case).run(case.q, pool(case), [[0, 1]])),
    ]:
        with pytest.raises(error, match=message):
            call()
