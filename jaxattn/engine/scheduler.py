"""Decide which tokens go into each step. Plain Python, apart from any tensor."""

import collections
import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from jaxattn.engine.lookup import LookupIndex
from jaxattn.serving.pages import Lease, PagePool


@dataclasses.dataclass(eq=False)
class Request:
    tokens: list[int]  # the prompt, and then what is generated
    prompt_len: int
    max_new_tokens: int
    seed: int
    ended: str | None = None  # "stop", "length", "cancelled", or "not finite" if the model's logits were not
    lease: Lease | None = None
    row: int | None = None  # of the state on the device, while it runs
    row_len: int = 0  # how many of its tokens were put in that row
    digests: list[bytes] = dataclasses.field(default_factory=list)  # of its pages, which the pool hashes only once
    lookup: LookupIndex | None = None  # for drafts, while it runs

    @property
    def generated(self) -> list[int]:
        return self.tokens[self.prompt_len :]

    @property
    def remaining(self) -> int:
        return self.prompt_len + self.max_new_tokens - len(self.tokens)


class Work(NamedTuple):
    request: Request
    lease: Lease
    num_tokens: int  # drafts included
    drafts: list[int]


class Scheduler:
    """Continuous batching with chunked prefill, oldest first. When pages run out, the youngest request gives way.

    It is swapped to the host if there is room, and otherwise computed again later, from whatever is still cached.
    A request that waits holds no page on the device, so the oldest can always finish.
    """

    def __init__(self, pool: PagePool, max_requests: int, max_tokens: int, sliding_window: int | None) -> None:
        self.pool, self._max_tokens, self._window = pool, max_tokens, sliding_window
        self._free_rows = list(reversed(range(max_requests)))
        self._waiting: collections.deque[Request] = collections.deque()
        self._running: list[Request] = []
        self._refused: tuple[Request, int] | None = None  # the last that did not fit, and how many pages were free
        self.counts: collections.Counter[str] = collections.Counter()

    def add(self, request: Request) -> None:
        length = request.prompt_len + request.max_new_tokens - 1  # the last token is never taken in
        if (needed := least_pages(length, self.pool.page_size, self._window)) > self.pool.num_pages:
            raise ValueError(f"it needs {needed} pages, but the cache has {self.pool.num_pages}")
        self._waiting.append(request)

    def fork(self, parent: Request, child: Request) -> None:
        """If the child can run at once, it shares its parent's pages."""
        self.add(child)
        child.digests = list(parent.digests)
        if parent.row is not None and parent.lease and self._free_rows:
            child.lease = self.pool.fork(parent.lease)
            self._start(self._waiting.pop())

    def end(self, request: Request, reason: str) -> None:
        if request.row is None:
            self._waiting.remove(request)
        else:
            self._stop(request)
        if request.lease:
            self.pool.close(request.lease)
        request.ended, request.lease, request.digests = reason, None, []

    def next_step(self, propose: Callable[[Request, int], list[int]]) -> list[Work]:
        """`propose(request, most)` gives drafts. The result is empty when no request is left."""
        step: list[Work] = []
        budget = self._max_tokens
        earlier_preemptions = self.counts["preemptions"]
        while budget:
            if len(step) == len(self._running):  # all are served, so admit another, unless pages have just run out
                short_of_pages = self.counts["preemptions"] > earlier_preemptions
                if short_of_pages or not self._admit():
                    break
            request = self._running[len(step)]
            lease = request.lease
            assert lease
            # Every running request keeps a token of the budget, so that drafts and prompts do not hold up decoding.
            allowed = max(budget - (len(self._running) - len(step) - 1), 1)
            pending = len(request.tokens) - lease.length
            decoding = 0 < request.row_len <= lease.length
            drafts = propose(request, min(allowed, request.remaining) - 1) if decoding else []
            wanted = min(pending, allowed)
            while self.pool.room(lease) < wanted and self._running[-1] is not request:
                self._preempt(self._running[-1])
            count = min(wanted + len(drafts), self.pool.room(lease))
            if not count:
                self._preempt(request)
                break
            self.pool.reserve(lease, count)
            step.append(Work(request, lease, count, drafts[: max(count - pending, 0)]))
            budget -= count
        return step

    def advance(self, work: Work, sampled: Sequence[int], stop_tokens: Collection[int]) -> None:
        """Record a step's result: no token in the middle of a prompt, else one more than the accepted drafts."""
        request, lease = work.request, work.lease
        if sampled and lease.length < request.row_len:  # its prompt is in, and a waiting request may share the pages
            self._refused = None
        reason = None
        for token in sampled:
            reason = _take_token(request, token, stop_tokens)
            if reason:
                break
        self.counts.update(drafted=len(work.drafts), accepted=max(len(sampled) - 1, 0))
        if reason != "not finite":
            length = len(request.tokens) - 1 if sampled else lease.length + work.num_tokens
            self.pool.commit(lease, request.tokens, length)
        if reason:
            self.end(request, reason)
        elif self._window:
            self.pool.trim(lease, self._window)

    def _admit(self) -> bool:
        """Start the first waiting request, if the rest of its prompt fits beside those that are running.

        Trying takes time in proportion to its length. So one that did not fit is tried again only when more pages are
        free, or when a running request has stopped or has taken in its prompt.
        """
        if not self._waiting or not self._free_rows:
            return False
        request = self._waiting[0]
        if self._refused and self._refused[0] is request and self.pool.num_free <= self._refused[1]:
            return False
        if not self._find_pages(request):
            self._refused = request, self.pool.num_free
            return False
        self._start(self._waiting.popleft())
        return True

    def _find_pages(self, request: Request) -> bool:
        if request.lease:
            held = sum(page >= 0 for page in request.lease.pages)
            if self._running and self.pool.num_free <= held:
                return False
            return self.pool.swap_in(request.lease)
        lease = self.pool.open(request.tokens, digests=request.digests)
        if self._window:
            self.pool.trim(lease, self._window)
        wanted = min(len(request.tokens) - lease.length, (self._window or len(request.tokens)) + self._max_tokens)
        if self._running and self.pool.room(lease) < wanted:
            self.pool.close(lease)
            return False
        request.lease = lease
        self.counts["cached tokens"] += lease.length
        return True

    def _start(self, request: Request) -> None:
        request.row, request.row_len = self._free_rows.pop(), 0
        self._running.append(request)

    def _stop(self, request: Request) -> None:
        assert request.row is not None
        self._free_rows.append(request.row)
        self._running.remove(request)
        request.row, request.lookup = None, None
        self._refused = None

    def _preempt(self, request: Request) -> None:
        assert request.lease
        self._stop(request)
        swapped = self.pool.num_host_free > 0 and self.pool.swap_out(request.lease)
        if not swapped:
            self.pool.close(request.lease)
            request.lease = None
        self._waiting.appendleft(request)
        self.counts.update(preemptions=1, swaps=int(swapped))


def _take_token(request: Request, token: int, stop_tokens: Collection[int]) -> str | None:
    """Add a sampled token to a request. Returns the reason, if that ends it."""
    if token < 0:  # what sampling gives for logits that are not finite
        return "not finite"
    request.tokens.append(token)
    if token in stop_tokens:
        return "stop"
    return None if request.remaining else "length"


def least_pages(length: int, page_size: int, sliding_window: int | None) -> int:
    """The fewest pages in which a sequence can grow to `length`."""
    whole = -(-length // page_size)
    return whole if sliding_window is None else min(whole, -(-(sliding_window - 1) // page_size) + 1)
