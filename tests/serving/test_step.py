import jax
import numpy as np
import pytest

from jaxattn.serving import Bucket, Buckets, Step, sglang

REQ_TO_TOKEN = np.array([[*range(12, 16), *range(4, 8), *range(20, 24)], [*range(8, 12), *range(16, 20), 0, 0, 0, 0]])
SGLANG = REQ_TO_TOKEN, [0, 1], [6, 3], 4
TABLE = [[3, 1], [2, 4]]


def fields(batch):
    return batch.seq_lens.tolist(), batch.query_start_loc.tolist(), batch.block_table.tolist()


def test_a_mixed_step_and_its_parts():
    step = Step.from_lengths([4, 2, 1, 1], [4, 6, 3, 9], [[1], [7, 2], [5], [3, 4, 6]], 4)
    assert step.batch.query_start_loc.tolist() == [0, 4, 6, 7, 8] and step.seq_start_loc.tolist() == [0, 4, 10, 13, 22]
    assert step.slots.tolist() == [4, 5, 6, 7, 8, 9, 22, 24] and step.positions.tolist() == [0, 1, 2, 3, 4, 5, 2, 8]
    for parts in step.parts(2), jax.jit(lambda step: step.parts(2, 6))(step):
        assert [part.batch.query_start_loc.tolist() for part in parts] == [[0, 4, 6], [0, 1, 2]]
        assert parts.decode.slots.tolist() == [22, 24] and parts.decode.batch.seq_lens.tolist() == [3, 9]
        assert (parts.max_prefill_seq_len, parts.max_decode_seq_len, step.max_query_len) == (6, 9, 4)
    only_prefill, only_decode = step.parts(4), step.parts(0)
    assert (only_prefill.decode, only_prefill.max_decode_seq_len, only_prefill.max_decode_query_len) == (None, 0, 1)
    assert (only_decode.prefill, only_decode.max_prefill_seq_len) == (None, 0)


def test_placeholders_follow_a_chunk_and_ride_with_the_prefills():
    items = {"image": [[(1, 3), (5, 2)], [(0, 2)], []]}
    step = Step.from_lengths([4, 2, 1], [6, 2, 9], None, 4, placeholders=items, buckets=Bucket(8, 3, 0))
    assert step.placeholders["image"].tolist() == [1, 2, -1, 3, 5, 6, -1, -1]
    merged = step.embed(np.zeros((8, 1), np.float32), image=np.arange(10, 17)[:, None])
    assert merged[:, 0].tolist() == [11, 12, 0, 13, 15, 16, 0, 0]
    assert [list(part.placeholders) for part in step.parts(2)] == [["image"], []]
    with pytest.raises(ValueError, match="stands for row 6"):
        step.embed(np.zeros((8, 1)), image=np.zeros((6, 1)))


def test_after_warm_up_no_step_compiles(compilations):
    buckets = Buckets([2, 8], max_requests=3, max_pages=2)
    run = jax.jit(lambda step: step.slots.max())
    buckets.warm_up(lambda _, bucket: run(Step.from_lengths([], [], [], 4, buckets=bucket)), None)
    compilations.clear()
    steps = [Step.from_lengths(n, n, [[5, 1]] * len(n), 4, buckets=buckets) for n in ([1], [1, 1], [1, 1, 1], [6])]
    assert [(step.num_tokens, int(run(step))) for step in steps] == [(2, 20), (2, 20), (8, 20), (8, 23)]
    assert not compilations


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (([3], [2], [[0]]), {}, "more than seq_lens"),
        (([1], [5], [[0]]), {}, "request 0: pages lists 1 pages of 4, for 5 tokens"),
        (([9], [9], None), {"buckets": Buckets([8], max_requests=1, max_pages=0)}, "the largest is"),
        (([1], [1], None), {"encoder_pages": [[0]]}, "need encoder_lens"),
        (([4], [4], None), {"placeholders": {"audio": [[(0, 3), (2, 1)]]}}, "not overlap"),
    ],
)
def test_bad_steps(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        Step.from_lengths(*arguments, 4, **options)


@pytest.mark.parametrize(
    ("mode", "options", "want", "slots"),
    [
        ("decode", {}, ([6, 3], [0, 1, 2], TABLE), [5, 10]),
        ("draft_decode", {"draft_step": 1}, ([8, 5], [0, 1, 2], TABLE), [7, 16]),
        ("target_verify", {"num_draft_tokens": 3}, ([9, 6], [0, 3, 6], [[3, 1, 5], [2, 4, 0]]), [6, 7, 20, 11, 16, 17]),
        ("extend", {"extend_seq_lens": [2, 3]}, ([6, 3], [0, 2, 5], TABLE), [4, 5, 8, 9, 10]),
        ("extend", {}, ([6, 3], [0, 6, 9], TABLE), [12, 13, 14, 15, 4, 5, 8, 9, 10]),
        ("draft_extend", {"extend_seq_lens": [2, 1]}, ([6, 3], [0, 2, 3], TABLE), [4, 5, 10]),
    ],
)
def test_sglang_modes(mode, options, want, slots):
    step = sglang.make_step(mode, *SGLANG, **options)
    assert (fields(step.batch), step.slots.tolist(), step.windowed) == (want, slots, None)
    traced = jax.jit(lambda *x: sglang.make_step(mode, *x, 4, num_tokens=10, **options))(*map(np.array, SGLANG[:3]))
    assert traced.slots.tolist() == slots + [-1] * (10 - len(slots)) and traced.batch.max_pages == 3


def test_sglang_multi_step_drafting():
    assert [step.batch.seq_lens.tolist() for step in sglang.make_draft_steps(3, *SGLANG)] == [[7, 4], [8, 5]]


def test_sglang_padding_touches_no_real_page():
    replay = REQ_TO_TOKEN, [0, 1, 0], [6, 3, 1], 4  # SGLang pads with row 0, length 1 and slot 0
    steps = sglang.make_draft_steps(3, *replay, out_cache_loc=[6, 7, 20, 11, 16, 17, 0, 0, 0])
    assert [step.slots.tolist() for step in steps] == [[6, 11, 0], [7, 16, 0]]

    def verify(rows):
        return sglang.make_step("target_verify", REQ_TO_TOKEN, rows, [6, 1], 4, num_draft_tokens=2)

    for step in verify([0, -1]), jax.jit(verify)(np.array([0, -1])), jax.jit(verify)(np.array([0, 2])):
        assert (step.slots.tolist(), step.batch.seq_lens.tolist()) == ([6, 7, -1, -1], [8, 0])


def test_a_jitted_function_may_close_over_known_values():
    new, step = jax.numpy.array([2, 3]), Step.from_lengths([2], [2], None, 4, placeholders={"image": [[(1, 1)]]})
    assert jax.jit(lambda: sglang.make_step("extend", *SGLANG, extend_seq_lens=new))().slots.tolist() == [
        4,
        5,
        8,
        9,
        10,
    ]
    assert jax.jit(lambda x: step.embed(x, image=np.ones((1, 1))))(np.zeros((2, 1))).tolist() == [[0], [1]]


def test_sglang_windowed_pool():
    full_to_swa = np.zeros((6, 4), int)
    full_to_swa[[1, 2, 4]] = np.arange(24).reshape(6, 4)[[2, 1, 4]]
    step = sglang.make_step("decode", *SGLANG, out_cache_loc=[5, 10, -1], full_to_swa=full_to_swa.ravel())
    assert fields(step.windowed.batch) == ([6, 3], [0, 1, 2], [[0, 2], [1, 4]])
    assert step.windowed.slots.tolist() == [9, 6, -1]
    assert sglang.layers_mapping([True, False, True]) == [(0, True), (0, False), (1, True)]


@pytest.mark.parametrize(
    ("mode", "options", "message"),
    [
        ("prefill", {}, "mode must be one of"),
        ("decode", {"draft_step": 0}, "takes no draft_step"),
        ("target_verify", {}, "needs num_draft_tokens"),
        ("target_verify", {"num_draft_tokens": 7}, "request 0: row 0, of length 13"),
        ("decode", {"out_cache_loc": [5]}, "at least 2"),
        ("extend", {"extend_seq_lens": [2, 4]}, "request 1: extend_seq_lens is 4"),
    ],
)
def test_sglang_refusals(mode, options, message):
    with pytest.raises(ValueError, match=message):
        sglang.make_step(mode, *SGLANG, **options)
