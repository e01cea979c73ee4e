"""A few padded shapes, so that a server compiles a few programs and then no more."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from jaxattn.core import checks


class Bucket(NamedTuple):
    """The sizes that a step's arrays are padded to.

    Attributes:
        tokens: The number of new tokens, `T`.
        requests: The number of requests, `B`.
        pages: The width of the block table.
        encoder_tokens: The number of new encoder tokens, or 0 for a model without an encoder.
        encoder_pages: The width of the cross-attention cache's table, or 0 likewise.
    """

    tokens: int
    requests: int
    pages: int
    encoder_tokens: int = 0
    encoder_pages: int = 0


@dataclasses.dataclass(frozen=True, init=False)
class Buckets:
    """A bucket for each of `tokens` with each of `encoder_tokens`. Iterating gives them from the smallest.

    Args:
        tokens: The numbers of tokens to pad to.
        max_requests: The number of requests to pad to. No bucket holds more requests than tokens.
        max_pages: The width of the block table.
        encoder_tokens: The numbers of encoder tokens to pad to.
        max_encoder_pages: The width of the cross-attention cache's table.

    Attributes:
        shapes: The buckets, from the smallest.

    Examples:
        >>> from jaxattn.serving import Bucket, Buckets
        >>> Buckets([4, 64], max_requests=8, max_pages=16).fit(Bucket(tokens=20, requests=3, pages=5))
        Bucket(tokens=64, requests=8, pages=16, encoder_tokens=0, encoder_pages=0)
    """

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
        """The smallest bucket that holds a step.

        Args:
            needed: The step's own sizes.

        Raises:
            ValueError: No bucket is large enough.
        """
        for bucket in self:
            if all(size >= need for size, need in zip(bucket, needed, strict=True)):
                return bucket
        raise ValueError(f"the step needs {needed}, but the largest is {self.shapes[-1]}")

    def warm_up[S](self, run: Callable[[S, Bucket], S], state: S) -> S:
        """Run each bucket once, the largest first, so that running out of memory comes early.

        Args:
            run: It is called as `state = run(state, bucket)`.
            state: What the first call is given, such as the cache.

        Returns:
            What the last call returned.
        """
        for bucket in reversed(self.shapes):
            state = run(state, bucket)
        return state
