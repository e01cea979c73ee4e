"""Round an engine's sizes up to standard ones, so that its compiled programs serve other prompts too."""

import argparse
import dataclasses

from jaxattn.engine.engine import Settings

# Every job within these sizes has the same shapes. A larger size is rounded up to a power of two.
_LENGTH = 4096
_PAGES = 512
_REQUESTS = 256
_CHUNK = 2048

_SHORTEST_CHUNK = 128


def standard(exact: Settings, args: argparse.Namespace, context: int) -> Settings:
    """Settings that hold all that `exact` does, with every size of step that these flags can lead to."""
    chunk = min(args.chunk_size, _rounded(max(exact.token_buckets), _CHUNK))
    requests = min(args.max_requests, _rounded(exact.max_requests, _REQUESTS), chunk)
    # A CPU pays for each row of padding in each step, so the sizes for decoding lie close together.
    batches = [1, *_series(4, requests, factor=2)]
    decoding = [min(batch * (exact.speculate + 1), chunk) for batch in batches]
    return dataclasses.replace(
        exact,
        num_pages=args.num_pages or _rounded(exact.num_pages, _PAGES),
        max_length=min(_rounded(exact.max_length, _LENGTH), context),
        max_requests=requests,
        token_buckets=tuple(sorted({*decoding, *_series(_SHORTEST_CHUNK, chunk, factor=4)})),
    )


def for_job(standard: Settings, exact: Settings) -> Settings:
    """`standard` with only the sizes of step that stand in for those of `exact`, since each takes time to load."""
    sizes = [min(size for size in standard.token_buckets if size >= needed) for needed in exact.token_buckets]
    return dataclasses.replace(standard, token_buckets=tuple(sizes))


def _rounded(size: int, least: int) -> int:
    return max(least, 1 << (size - 1).bit_length())


def _series(first: int, last: int, *, factor: int) -> list[int]:
    """A geometric series that is cut off at `last`, with which it ends."""
    sizes = []
    while first < last:
        sizes.append(first)
        first *= factor
    return [*sizes, last]
