"""Decide which tokens go into each step, and which pages hold them. Plain Python, apart from any tensor."""

import collections
import dataclasses
from collections.abc import Collection, Sequence


@dataclasses.dataclass(eq=False)
class Request:
    prompt: Sequence[int]
    max_new_tokens: int
    generated: list[int] = dataclasses.field(default_factory=list)
    pages: list[int] = dataclasses.field(default_factory=list)
    num_cached: int = 0
    finished: bool = False

    @property
    def pending(self) -> list[int]:
        """Tokens that the model has yet to take in."""
        return [*self.prompt[self.num_cached :], *self.generated[max(self.num_cached - len(self.prompt), 0) :]]

    def pages_needed(self, page_size: int) -> int:
        return -(-(len(self.prompt) + self.max_new_tokens - 1) // page_size)  # the last token is never taken in


class Scheduler:
    """Continuous batching with chunked prefill. A request starts once all the pages that it could need are free."""

    def __init__(self, num_pages: int, page_size: int, max_requests: int, max_tokens: int) -> None:
        self._page_size, self._max_requests, self._max_tokens = page_size, max_requests, max_tokens
        self._num_pages, self._free = num_pages, list(range(num_pages))
        self._waiting: collections.deque[Request] = collections.deque()
        self._running: list[Request] = []

    def add(self, request: Request) -> None:
        if (needed := request.pages_needed(self._page_size)) > self._num_pages:
            raise ValueError(f"a request needs {needed} pages, but the cache has {self._num_pages}")
        self._waiting.append(request)

    def next_step(self) -> list[tuple[Request, list[int]]]:
        """Requests and their tokens, oldest first, so that decoding never waits for a prompt. Empty at the end."""
        while self._waiting and len(self._running) < self._max_requests:
            needed = self._waiting[0].pages_needed(self._page_size)
            if needed > len(self._free):
                break
            self._running.append(self._waiting.popleft())
            self._running[-1].pages = [self._free.pop() for _ in range(needed)]
        step, budget = [], self._max_tokens
        for request in self._running:
            if chunk := request.pending[:budget]:
                step.append((request, chunk))
                budget -= len(chunk)
        return step

    def advance(self, request: Request, num_tokens: int, next_token: int, stop_tokens: Collection[int]) -> None:
        """Record that the model took in `num_tokens` of the request, and then predicted `next_token`."""
        request.num_cached += num_tokens
        if request.num_cached < len(request.prompt):
            return
        request.generated.append(next_token)
        if next_token in stop_tokens or len(request.generated) == request.max_new_tokens:
            request.finished = True
            self._running.remove(request)
            self._free += request.pages
