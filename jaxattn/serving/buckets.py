"""A few padded shapes, so that a server compiles a few programs and then no more."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from jaxattn.core import checks


class Bucket(NamedTuple):
    """The sizes that a step's arrays are padded to. The encoder's are 0 for a model without one."""

    tokens: int
    requests: int
    pages: int
    encoder_tokens: int = 0
    encoder_pages: int = 0


@dataclasses.dataclass(frozen=True, init=False)
class Buckets:
    """A bucket for each of `tokens`, and for each of `encoder_tokens`. None holds more requests than tokens."""

    shapes: tuple[Bucket, ...]

    def __init__(
        self,
        tokens: Sequence[int],
        *,
        max_requests: int,
        max_pages: int,
        encoder_tokens: Sequence[int] = (0,),
        max_encoder_pages: int = 0,
    ) -> None:
        sizes = sorted({checks.static_int("tokens", size, minimum=1) for size in tokens})
        encoder_sizes = sorted({checks.static_int("encoder_tokens", size, minimum=0) for size in encoder_tokens})
        if not sizes or not encoder_sizes:
            raise ValueError(f"tokens and encoder_tokens must each list a size, got {tokens} and {encoder_tokens}")
        requests = checks.static_int("max_requests", max_requests, minimum=1)
        pages = checks.static_int("max_pages", max_pages, minimum=0)
        encoder_pages = checks.static_int("max_encoder_pages", max_encoder_pages, minimum=0)
        shapes = (Bucket(n, min(n, requests), pages, e, encoder_pages) for n in sizes for e in encoder_sizes)
        object.__setattr__(self, "shapes", tuple(shapes))

    def __iter__(self) -> Iterator[Bucket]:
        return iter(self.shapes)

    def fit(self, needed: Bucket) -> Bucket:
        """The smallest bucket that holds a step of these sizes."""
        for bucket in self:
            if all(size >= need for size, need in zip(bucket, needed, strict=True)):
                return bucket
        raise ValueError(f"the step needs {needed}, but the largest is {self.shapes[-1]}")

    def warm_up[S](self, run: Callable[[S, Bucket], S], state: S) -> S:
        """Call `state = run(state, bucket)` for each, the largest first, so that running out of memory comes early."""
        for bucket in reversed(self.shapes):
            state = run(state, bucket)
        return state
