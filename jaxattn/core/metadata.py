"""Check the values of a batch's offsets, lengths and page tables, on the host. Both frameworks use these rules."""

import numpy as np


def first_true(flags: np.ndarray) -> int | None:
    """The index of the first true entry of a vector."""
    return int(flags.argmax()) if flags.any() else None


def check_offsets(name: str, starts: np.ndarray, limit: int | None) -> None:
    """Offsets must not be negative, decrease or pass `limit`."""
    if starts[0] < 0:
        raise ValueError(f"request 0: {name} starts at {starts[0]}, but must not be negative")
    if (request := first_true(starts[1:] < starts[:-1])) is not None:
        raise ValueError(f"request {request}: {name} goes down from {starts[request]} to {starts[request + 1]}")
    if limit is not None and (request := first_true(starts[1:] > limit)) is not None:
        raise ValueError(f"request {request}: {name} reaches {starts[request + 1]}, but there are {limit} rows")


def check_batch(
    starts: np.ndarray,
    seq_lens: np.ndarray,
    table: np.ndarray,
    *,
    num_pages: int,
    page_size: int,
    num_tokens: int | None,
    left: int | None,
    key_ranges: np.ndarray | None = None,
) -> None:
    """Each request's rows and pages must exist. Those behind a window that reaches `left`, or its ranges, may be -1."""
    check_offsets("query_start_loc", starts, num_tokens)
    seq_lens, columns = seq_lens.astype(np.int64), np.arange(table.shape[1])
    capacity = len(columns) * page_size
    if (request := first_true((seq_lens < 0) | (seq_lens > capacity))) is not None:
        raise ValueError(
            f"request {request}: seq_lens is {seq_lens[request]}, but must be from 0 to {capacity} "
            f"(block_table has {len(columns)} columns, and pages hold {page_size} tokens)"
        )
    used = columns * page_size < seq_lens[:, None]
    first_seen = np.zeros_like(seq_lens) if left is None else seq_lens - np.diff(starts) - left
    if key_ranges is not None:
        for request, length in enumerate(seq_lens):
            begins, ends = key_ranges[starts[request] : starts[request + 1]].T
            first_seen[request] = begins[begins < ends].min(initial=length)
    used &= (table != -1) | (columns >= first_seen[:, None] // page_size)
    outside = used & ((table < 0) | (table >= num_pages))
    if outside.any():
        request, column = np.argwhere(outside)[0]
        page = table[request, column]
        problem = f"the cache has pages 0 to {num_pages - 1}"
        if page == -1:
            problem = f"its {seq_lens[request]} keys need a page there, at {page_size} to a page"
        raise ValueError(f"request {request}: block_table[{request}, {column}] is {page}, but {problem}")


def check_in_cache(name: str, values: np.ndarray, *, size: int, padded: bool = False) -> None:
    """Slots, pages or layers must be below `size`. If they are `padded`, they may be negative."""
    outside = values >= size if padded else (values >= size) | (values < 0)
    if outside.any():
        place = np.argwhere(outside)[0]
        label = f"{name}{place.tolist()}" if values.ndim else name
        raise ValueError(f"{label} is {values[tuple(place)]}, but the cache has 0 to {size - 1}")


def check_page_pairs(pairs: np.ndarray, *, src_pages: int, dst_pages: int, same_cache: bool) -> None:
    """Rows of (source, destination), whose result must not depend on their order."""
    check_in_cache("src_to_dst[:, 0]", pairs[:, 0], size=src_pages, padded=True)
    check_in_cache("src_to_dst[:, 1]", pairs[:, 1], size=dst_pages, padded=True)
    sources, targets = pairs[(pairs >= 0).all(axis=1)].T
    pages, counts = np.unique(targets, return_counts=True)
    if (repeated := pages[counts > 1]).size:
        raise ValueError(f"src_to_dst has page {repeated[0]} as a destination more than once")
    if same_cache and (both := np.intersect1d(sources, targets)).size:
        raise ValueError(f"src_to_dst has page {both[0]} as both a source and a destination")


def check_tree_positions(
    positions: np.ndarray, starts: np.ndarray, query_lens: np.ndarray, key_lens: np.ndarray, *, width: int
) -> None:
    """A tree's tokens come after their request's earlier ones. A request longer than `width` is not a tree."""
    for request, (start, count, length) in enumerate(zip(starts, query_lens, key_lens, strict=True)):
        own, context = positions[start : start + count], length - count
        if length and count <= width and ((own < context) | (own >= context + width)).any():
            wanted = f"from {context}, its number of earlier tokens, to {context + width - 1}"
            raise ValueError(f"request {request}: tree_positions are {own.tolist()}, but must be {wanted}")


def check_key_ranges(ranges: np.ndarray, starts: np.ndarray, query_lens: np.ndarray, key_lens: np.ndarray) -> None:
    """Each row's range must lie within its request's keys."""
    for request, (start, count, length) in enumerate(zip(starts, query_lens, key_lens, strict=True)):
        begins, ends = ranges[start : start + count].T
        if (row := first_true((begins < 0) | (ends < begins) | (ends > length))) is not None:
            raise ValueError(
                f"request {request}: key_ranges[{start + row}] is {ranges[start + row].tolist()}, "
                f"but must have 0 <= begin <= end <= {length}"
            )


def check_mask_covers(query_lens: np.ndarray, key_lens: np.ndarray, *, width: int) -> None:
    if (request := first_true((query_lens > 0) & (key_lens > width))) is not None:
        raise ValueError(f"request {request} has {key_lens[request]} keys, but mask covers only {width}")


def check_spans(spans: np.ndarray, query_lens: np.ndarray, key_lens: np.ndarray) -> None:
    """`[B, n, 2]`. A span's tokens see its last key, so a step must not end inside it."""
    for request, (own, count, length) in enumerate(zip(spans, query_lens, key_lens, strict=True)):
        begins, ends = own.T
        if (span := first_true(ends < begins)) is not None:
            raise ValueError(f"request {request}: spans has {own[span].tolist()}, which ends before it begins")
        if count and length and (span := first_true((begins < length) & (ends > length))) is not None:
            raise ValueError(
                f"request {request}: the step ends at {length} keys, inside {own[span].tolist()} of spans; "
                "put a span's last token in the same step as its first"
            )
