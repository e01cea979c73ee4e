"""The host's work in a step does not grow with a request's length. It is counted, and no model runs."""

import collections
import hashlib
import sys
import types

import numpy as np
import pytest

from jaxattn.engine import runner
from jaxattn.engine.engine import Engine, Settings
from jaxattn.engine.lookup import LookupIndex
from jaxattn.engine.page_table import PageTable
from jaxattn.engine.scheduler import Request, Scheduler
from jaxattn.serving import PagePool, lookup_drafts, pages

PAGE = 4


@pytest.fixture
def hashed(monkeypatch):
    """How often each page has been hashed."""
    counts = collections.Counter()

    def sha256(data):
        if data:  # not the salt
            counts[data] += 1
        return hashlib.sha256(data)

    monkeypatch.setattr(pages, "hashlib", types.SimpleNamespace(sha256=sha256))
    return counts


def add(scheduler, prompt, count):
    scheduler.add(request := Request(list(prompt), len(prompt), count, seed=0))
    return request


def step(scheduler, check=lambda work: None):
    """The model's next token is its position."""
    work = scheduler.next_step(lambda request, most: [])
    scheduler.pool.take_moves()
    for entry in work:
        check(entry)
        request = entry.request
        request.row_len = request.row_len or len(request.tokens)
        caught_up = entry.lease.length + entry.num_tokens == len(request.tokens)
        scheduler.advance(entry, [len(request.tokens)] if caught_up else [], ())
    return work


def lines_run(function):
    count, earlier = 0, sys.gettrace()

    def trace(frame, event, argument):
        nonlocal count
        count += event == "line"
        return trace if "jaxattn" in frame.f_globals.get("__name__", "") else None

    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(earlier)
    return count


class CountingList(list):
    """Counts the items that are read by slicing or iterating, as NumPy's conversion of a subclass does."""

    reads = 0

    def __getitem__(self, index):
        found = super().__getitem__(index)
        self.reads += len(found) if isinstance(index, slice) else 1
        return found

    def __iter__(self):
        self.reads += len(self)
        return super().__iter__()


def test_a_waiting_request_with_a_cached_prefix_is_hashed_once_and_then_costs_nothing(hashed):
    def cost_of_waiting(num_pages):
        scheduler, text = Scheduler(PagePool(num_pages + 10, PAGE), 2, 10_000, None), range(num_pages * PAGE)
        add(scheduler, text, 1)
        step(scheduler)
        hashed.clear()
        add(scheduler, [7], 30)
        waiting = add(scheduler, [*text, *[1] * 10 * PAGE], 1)
        step(scheduler), step(scheduler)
        lines = lines_run(lambda: [step(scheduler) for _ in range(20)])
        assert waiting.lease is None
        while step(scheduler):
            pass
        assert waiting.ended and scheduler.counts["cached tokens"] == len(text)
        assert set(hashed.values()) == {1}
        return lines

    assert cost_of_waiting(10) == cost_of_waiting(500) > 0


def test_a_swapped_request_costs_nothing_while_it_waits():
    def cost_of_waiting(num_pages):
        scheduler = Scheduler(PagePool(num_pages + 1, PAGE, num_host_pages=num_pages), 2, 10_000, None)
        add(scheduler, [7] * PAGE, 30)
        swapped = add(scheduler, range(num_pages * PAGE - 1), 2)
        for _ in range(3):
            step(scheduler)
        lines = lines_run(lambda: [step(scheduler) for _ in range(20)])
        assert swapped.lease.where == "host"
        return lines

    assert cost_of_waiting(10) == cost_of_waiting(500) > 0


def test_a_waiting_request_starts_as_soon_as_it_can_share_a_running_prompt():
    scheduler = Scheduler(PagePool(13, PAGE), 2, 64, None)
    first, second = add(scheduler, range(41), 5), add(scheduler, range(42), 5)
    assert [[entry.request for entry in step(scheduler)] for _ in range(2)] == [[first], [first, second]]


@pytest.mark.parametrize(("window", "host_pages"), [(None, 0), (None, 20), (6, 0), (6, 20)])
def test_under_preemption_and_forks_the_table_follows_the_leases(hashed, window, host_pages):
    scheduler = Scheduler(PagePool(5 if window else 16, PAGE, num_host_pages=host_pages), 4, 5, window)
    table = PageTable(4, 16, PAGE)

    def check(entry):
        row, held = entry.request.row, entry.lease.pages
        if not entry.request.row_len:
            table.clear(row)
        table.update(row, entry.lease)
        assert table.select(np.array([row, -1])).tolist() == [held + [-1] * (16 - len(held)), [-1] * 16]

    for first in range(8):
        add(scheduler, range(100 * first, 100 * first + 5 + 3 * first), 25)
    while step(scheduler, check):
        pass
    assert scheduler.counts["preemptions"] > 2 and set(hashed.values()) == {1}

    parent = add(scheduler, range(6), 20)
    step(scheduler, check)
    scheduler.fork(parent, child := Request(list(parent.tokens), 6, 20, seed=0))
    while step(scheduler, check):
        pass
    assert child.tokens == parent.tokens == list(range(26))


def test_decoding_with_lookup_reads_as_much_of_a_long_request_as_of_a_short_one(monkeypatch):
    config = types.SimpleNamespace(vocab_size=9, max_length=5000, sliding_window=None)
    model = types.SimpleNamespace(config=config, mesh=None, new_cache=lambda *_, host: None, beside=lambda x: x)
    monkeypatch.setattr(runner, "step", lambda _, models, caches, rows, orders: (caches, rows, np.array([[1, 3]])))
    settings = Settings(
        num_pages=1250, max_length=5000, max_requests=1, token_buckets=(5000,), page_size=PAGE, speculate=2
    )

    def cost(length):
        engine = Engine(model, settings)
        request = engine.add([3] * length, 40)
        tokens = request.tokens = CountingList(request.tokens)
        engine.step(), engine.step()
        held = request.lease.pages = CountingList(request.lease.pages)
        tokens.reads = 0
        lines = lines_run(lambda: [engine.step() for _ in range(20)])
        assert engine.counts["drafted"] == 42
        return lines, tokens.reads, held.reads

    assert cost(400) == cost(4000)


@pytest.mark.parametrize("vocabulary", [1, 2, 5, 40])
def test_the_index_gives_the_drafts_of_a_search(vocabulary):
    rng, tokens = np.random.default_rng(vocabulary), []
    index = LookupIndex(tokens)
    for _ in range(150):
        tokens += rng.integers(vocabulary, size=rng.integers(1, 4)).tolist()
        count = int(rng.integers(1, 9))
        assert index.drafts(count) == lookup_drafts(tokens, count)
