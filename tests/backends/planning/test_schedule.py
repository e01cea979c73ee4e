"""The schedule at a real GPU's size, where the interpreter would be too slow."""

import collections
import dataclasses

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxattn import offline
from jaxattn.backends.interpret import triton as interpreter
from jaxattn.backends.planning.schedule import Job, Merge, Piece
from jaxattn.backends.target import Gpu, current_target
from jaxattn.backends.triton import scheduling
from jaxattn.backends.triton.backend import TritonBackend
from jaxattn.core.lengths import Lengths
from jaxattn.core.masks import Mask
from jaxattn.offline.replay import worker_loads
from jaxattn.offline.workloads import GPU_WORKLOADS, Workload
from tests.cases import Case

REQUESTS, TOKENS = 24, 3000
NARROW = Job(1, 16, 16, 64, 264, group=3, kv_heads=5, mask=Mask(None, 0), batch_invariant=False)
WIDE = dataclasses.replace(NARROW, min_rows=17, max_rows=2**31 - 1, tile_rows=128, block_keys=128, workers=132)
JOBS = {
    "narrow": NARROW,
    "wide": WIDE,
    "window": dataclasses.replace(WIDE, mask=Mask(900, 70)),
    "invariant": dataclasses.replace(NARROW, mask=Mask(20000, 0), batch_invariant=True),
}


def lengths_of(pairs, max_keys, requests=REQUESTS, tokens=TOKENS):
    query_lens, key_lens = np.array(pairs + [(0, 0)] * (requests - len(pairs)), np.int32).T
    return Lengths(np.cumsum([0, *query_lens], dtype=np.int32), key_lens, None, tokens, max_keys)


def plan_of(jobs, lengths, ranges=None, least_block=32):
    """Under `make test-gpu` it is the compiled kernel's."""
    if gpu := current_target().gpu:
        return jax.device_get(TritonBackend(gpu).schedule(jobs, lengths, ranges))
    launch = scheduling.schedule_launch(Gpu(90, 132), jobs, lengths, ranges, least_block=least_block)
    return scheduling.read_plan(interpreter.run_on_host(launch))


def read_by_xla(lengths):
    """Each request's first row, rows, keys and context. On the host, since an emulated GPU is slow at it."""
    with jax.default_device(jax.devices("cpu")[0]):
        return [np.asarray(x, np.int64) for x in (*lengths.spans(), lengths.contexts())]


def reach_of_ranges(ranges, key_len):
    seen = [(begin, end) for begin, end in np.clip(ranges, 0, key_len).tolist() if begin < end]
    return (min(begin for begin, _ in seen), max(end for _, end in seen)) if seen else (0, 0)


def check_schedule(job, lengths, schedule=None, ranges=None):
    starts, query_lens, key_lens, contexts = read_by_xla(lengths)
    schedule = schedule or plan_of([job], lengths, ranges).schedules[0]
    assert (np.diff(schedule.worker_starts) >= 0).all() and schedule.worker_starts[-1] <= len(schedule.pieces)

    want = {}
    for request, (start, query_len, key_len) in enumerate(zip(starts, query_lens, key_lens, strict=True)):
        rows = query_len * job.group
        for row in range(0, rows * (job.min_rows <= rows <= job.max_rows), job.tile_rows):
            count = min(job.tile_rows, rows - row)
            first, last = (contexts[request] + r // job.group for r in (row, row + count - 1))
            if ranges is None:
                end = np.clip(last + job.mask.right + 1, 0, key_len)
                begin = 0 if job.mask.left is None else np.clip(first - job.mask.left, 0, end)
            else:
                offset = start - contexts[request]
                begin, end = reach_of_ranges(ranges[first + offset : last + offset + 1], key_len)
            for head in range(job.kv_heads):
                want[request, head, start * job.group + row, count, contexts[request] - start] = begin, end

    items = collections.defaultdict(list)
    for piece in schedule.pieces.tolist()[: schedule.worker_starts[-1]]:
        items[tuple(piece[:5])].append(Piece(*piece))
    assert items.keys() == want.keys()
    merges = {Merge(*merge) for merge in schedule.merges.tolist() if any(merge)}
    for key, pieces in items.items():
        edges = [pieces[0].key_begin, *(piece.key_end for piece in pieces)]
        assert (edges[0], edges[-1]) == want[key] and [piece.key_begin for piece in pieces] == edges[:-1]
        if len(pieces) == 1:
            assert pieces[0].partial == -1
            continue
        assert (np.diff(edges) > 0).all() and pieces[-1].partial < job.max_partials(lengths)
        assert [piece.partial - pieces[0].partial for piece in pieces] == list(range(len(pieces)))
        merges.remove((*key[1:4], pieces[0].partial, pieces[-1].partial + 1))
    partials = [piece.partial for pieces in items.values() for piece in pieces if piece.partial >= 0]
    assert not merges and len(set(partials)) == len(partials)
    return worker_loads(schedule, job)


@pytest.mark.long
@pytest.mark.on_gpu
@pytest.mark.parametrize("name", JOBS)
@settings(max_examples=60)
@given(
    pairs=st.lists(
        st.tuples(st.integers(0, 6) | st.integers(0, 125), st.integers(0, 300) | st.integers(0, 60000)),
        max_size=REQUESTS,
    )
)
def test_every_key_of_every_tile_is_covered_once_and_evenly(name, pairs):
    loads = check_schedule(JOBS[name], lengths_of(pairs, 60000))
    if not JOBS[name].batch_invariant:
        assert loads.max() <= max(loads.mean(), 4) * 1.04 + 3


@pytest.mark.on_gpu
@pytest.mark.parametrize("name", JOBS)
def test_costs_do_not_overflow_at_the_longest_contexts(name):
    check_schedule(JOBS[name], lengths_of([(1, 2**31 - 1)] * 20 + [(2900, 2**31 - 1)], 2**31 - 1))


@pytest.mark.on_gpu
@pytest.mark.parametrize("name", ["narrow", "wide", "invariant"])
def test_a_tile_gets_the_keys_that_its_ranges_reach(name):
    rng = np.random.default_rng(0)
    begins = np.arange(TOKENS) * 70 - 300 + rng.integers(0, 2000, TOKENS)
    ranges = np.column_stack([begins, begins + rng.integers(-500, 3000, TOKENS)]).astype(np.int32)
    ranges[[1, 40]] = [-(2**31), 2**31 - 1], [2**31 - 1, -(2**31)]
    lengths = lengths_of([(1, 9000), (1, 700), (5, 60000), (300, 20000), (0, 5), (2, 0), (70, 60000)], 60000)
    check_schedule(dataclasses.replace(JOBS[name], mask=Mask(None, None, ranged=True)), lengths, ranges=ranges)


@pytest.mark.floor
@pytest.mark.on_gpu
@pytest.mark.parametrize("narrow", ["narrow", "invariant"])
@pytest.mark.long
def test_one_launch_schedules_both_tiles_for_8192_requests(narrow):
    rng = np.random.default_rng(0)
    query_lens = np.where(rng.random(8192) < 0.01, rng.integers(0, 300, 8192), 1)
    pairs = list(zip(query_lens, query_lens + rng.integers(0, 1500, 8192), strict=True))
    jobs, lengths = [JOBS[narrow], WIDE], lengths_of(pairs, 2000, 8192, 30_000)
    plan = plan_of(jobs, lengths, least_block=8192)
    assert plan.owned.tolist() == [0, query_lens.sum()]
    for job, schedule in zip(jobs, plan.schedules, strict=True):
        loads = check_schedule(job, lengths, schedule)
        assert loads.max() <= 1.10 * loads.mean()


@pytest.mark.on_gpu
@pytest.mark.parametrize("wild", [-(2**31), -1, 0, 2000, 2**31 - 1])
def test_bad_lengths_are_read_as_the_xla_backend_reads_them(wild):
    """Among more requests than the kernel takes at once."""
    lengths = lengths_of([(2, 70)] * 1100, 1000, 1100)
    lengths.query_start_loc[[0, 511, 700]] = 5, wild, 3
    lengths.seq_lens[[1, 512]] = wild
    plan = plan_of([NARROW, WIDE], lengths)
    starts, query_lens, *_ = read_by_xla(lengths)
    assert plan.owned.tolist() == [5, starts[-1] + query_lens[-1]]
    for job, schedule in zip([NARROW, WIDE], plan.schedules, strict=True):
        check_schedule(job, lengths, schedule)


def test_attention_for_8192_requests(backend, gpu):
    """The interpreters would take many minutes."""
    Case([(1, 3000), (40, 300), *((1, i % 23) for i in range(8190))], heads=2, kv_heads=1, dim=64).check(backend)


WORKLOADS = GPU_WORKLOADS | {
    "8192 decodes": Workload(((8192, 1, 512),)),
    "8192 skewed": Workload(((4000, 1, 17), (1, 1, 32768), (4191, 1, 256))),
    "8192 mixed": Workload(((1, 2048, 2048), (8191, 1, 512))),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in GPU_WORKLOADS else pytest.mark.long) for name in WORKLOADS]
)
@pytest.mark.parametrize("kernels", ["triton", "mosaic"])
def test_no_sm_of_an_h100_has_a_tenth_more_than_the_mean(name, kernels):
    workload = WORKLOADS[name]
    assert 1 <= offline.balance(*workload.shapes(), backend=kernels, **workload.options) <= 1.10


def test_the_replay_sees_an_idle_gpu():
    tiny = dataclasses.replace(GPU_WORKLOADS["decode"], groups=((1, 1, 16),))
    assert offline.balance(*tiny.shapes()) == pytest.approx(264 / 8)
