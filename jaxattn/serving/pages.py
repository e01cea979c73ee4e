"""Who holds which page. Plain Python, apart from any tensor: `move_pages` carries out what it decides."""

import collections
import dataclasses
import hashlib
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from jaxattn.core import checks


class Move(NamedTuple):
    """Pages to copy, as `(source, destination)`: within the device, "out" to the host, or back "in"."""

    kind: Literal["copy", "out", "in"]
    pairs: list[tuple[int, int]]


@dataclasses.dataclass(eq=False)
class Lease:
    """One sequence's hold on a pool. Only the pool changes it.

    Attributes:
        pages: Its row of the block table. A page that was released behind a window is -1.
        length: How many tokens' keys and values are in them.
        where: "device", "host" while it is swapped out, or "closed".
    """

    pages: list[int]
    length: int
    where: Literal["device", "host", "closed"] = "device"
    _digests: list[bytes] = dataclasses.field(default_factory=list, repr=False)  # the salt's, then each full page's


class PagePool:
    """Reference counts for `num_pages` pages, with a prefix cache, and `num_host_pages` more to swap into.

    A full page that nobody holds stays in the prefix cache until it is needed, the least recently used first.
    """

    def __init__(self, num_pages: int, page_size: int, *, prefix_caching: bool = True, num_host_pages: int = 0) -> None:
        self.num_pages = checks.static_int("num_pages", num_pages, minimum=0)
        self.page_size = checks.static_int("page_size", page_size, minimum=1)
        self._caching = checks.flag("prefix_caching", prefix_caching)
        self._host_free = list(range(checks.static_int("num_host_pages", num_host_pages, minimum=0)))
        self._holders = [0] * self.num_pages
        self._free = collections.OrderedDict.fromkeys(range(self.num_pages))  # the next to go is first
        self._page_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}
        self._moves: list[Move] = []

    @property
    def num_free(self) -> int:
        """Pages that nobody holds, those in the prefix cache included."""
        return len(self._free)

    @property
    def num_host_free(self) -> int:
        return len(self._host_free)

    def open(self, tokens: Sequence[int], *, salt: bytes = b"") -> Lease:
        """Start a sequence on as much of `tokens` as is cached. The last is always left, since its logits are needed.

        Sequences share pages only if they have the same `salt`. Put in it whatever else changes keys and values, such
        as an adapter or an image, or whoever must not learn from timing what others have sent.
        """
        lease = Lease([], 0, _digests=[hashlib.sha256(salt).digest()])
        while lease.length + self.page_size < len(tokens):
            digest = self._next_digest(lease, tokens)
            if digest not in self._page_of:
                break
            lease.pages.append(self._hold(self._page_of[digest]))
            lease._digests.append(digest)
            lease.length += self.page_size
        return lease

    def fork(self, lease: Lease) -> Lease:
        """Another sequence with the same tokens. They share every page until one of them writes to it."""
        used = self._on("device", lease).pages[: self._pages_for(lease.length)]
        pages = [page if page < 0 else self._hold(page) for page in used]
        return Lease(pages, lease.length, _digests=list(lease._digests))

    def room(self, lease: Lease) -> int:
        """How many more tokens `reserve` would find pages for."""
        spare = self.num_free - self._must_copy(self._on("device", lease))
        return 0 if spare < 0 else (len(lease.pages) + spare) * self.page_size - lease.length

    def reserve(self, lease: Lease, num_tokens: int) -> bool:
        """Give the sequence pages of its own for `num_tokens` more. If there are too few, nothing changes."""
        if checks.static_int("num_tokens", num_tokens, minimum=1) > self.room(lease):
            return False
        if self._must_copy(lease):
            shared = lease.pages[column := lease.length // self.page_size]
            lease.pages[column] = self._take()
            self._move("copy", [(shared, lease.pages[column])])
            self._drop(shared)
        lease.pages += [self._take() for _ in range(len(lease.pages), self._pages_for(lease.length + num_tokens))]
        return True

    def commit(self, lease: Lease, tokens: Sequence[int], length: int) -> None:
        """Record that the pages now hold the first `length` of `tokens`. Rejected drafts are simply not counted."""
        most = min(len(self._on("device", lease).pages) * self.page_size, len(tokens))
        if self._must_copy(lease):
            most = lease.length
        if not lease.length <= length <= most:
            raise ValueError(f"length must be from {lease.length} to the {most} tokens that are reserved, got {length}")
        lease.length = length
        while self._caching and len(lease._digests) * self.page_size <= length:
            page, digest = lease.pages[len(lease._digests) - 1], self._next_digest(lease, tokens)
            lease._digests.append(digest)
            if self._page_of.setdefault(digest, page) == page:
                self._digest_of[page] = digest

    def trim(self, lease: Lease, sliding_window: int) -> None:
        """Release the pages that no later token can see."""
        window = checks.static_int("sliding_window", sliding_window, minimum=1)
        for column in reversed(range((self._on("device", lease).length - window + 1) // self.page_size)):
            if lease.pages[column] < 0:
                break
            self._drop(lease.pages[column])
            lease.pages[column] = -1

    def swap_out(self, lease: Lease) -> bool:
        """Move the sequence to the host, if there is room there."""
        used = self._on("device", lease).pages[: self._pages_for(lease.length)]
        if sum(page >= 0 for page in used) > self.num_host_free:
            return False
        homes = [page if page < 0 else self._host_free.pop() for page in used]
        self._move("out", [pair for pair in zip(used, homes, strict=True) if pair[0] >= 0])
        self.close(lease)
        lease.pages, lease.where = homes, "host"
        return True

    def swap_in(self, lease: Lease) -> bool:
        """Bring it back, if there is room on the device."""
        homes = self._on("host", lease).pages
        if sum(page >= 0 for page in homes) > self.num_free:
            return False
        pages = [home if home < 0 else self._take() for home in homes]
        self._move("in", [pair for pair in zip(homes, pages, strict=True) if pair[0] >= 0])
        self.close(lease)
        lease.pages, lease.where = pages, "device"
        return True

    def close(self, lease: Lease) -> None:
        """End the sequence. Its last pages will leave the prefix cache first, being of no use without the rest."""
        release = self._host_free.append if lease.where == "host" else self._drop
        for page in reversed((lease if lease.where == "host" else self._on("device", lease)).pages):
            if page >= 0:
                release(page)
        lease.pages, lease.where = [], "closed"

    def take_moves(self) -> list[Move]:
        """The copies decided since the last call. Carry them out in order, before the next step."""
        moves, self._moves = self._moves, []
        return moves

    def _move(self, kind: Literal["copy", "out", "in"], pairs: list[tuple[int, int]]) -> None:
        self._moves += [Move(kind, pairs)] * bool(pairs)

    def _on(self, where: str, lease: Lease) -> Lease:
        if lease.where != where:
            raise ValueError(f"the lease must be on the {where}, but its state is {lease.where!r}")
        return lease

    def _pages_for(self, length: int) -> int:
        return -(-length // self.page_size)

    def _must_copy(self, lease: Lease) -> bool:
        """Whether the next token goes to a page that another sequence holds too."""
        return lease.length % self.page_size > 0 and self._holders[lease.pages[lease.length // self.page_size]] > 1

    def _next_digest(self, lease: Lease, tokens: Sequence[int]) -> bytes:
        start = (len(lease._digests) - 1) * self.page_size
        page = np.asarray(tokens[start : start + self.page_size], np.int64)
        return hashlib.sha256(lease._digests[-1] + page.tobytes()).digest()

    def _hold(self, page: int) -> int:
        self._free.pop(page, None)
        self._holders[page] += 1
        return page

    def _take(self) -> int:
        page = next(iter(self._free))
        if page in self._digest_of:
            del self._page_of[self._digest_of.pop(page)]
        return self._hold(page)

    def _drop(self, page: int) -> None:
        self._holders[page] -= 1
        if not self._holders[page]:
            self._free[page] = None
            self._free.move_to_end(page, last=page in self._digest_of)
