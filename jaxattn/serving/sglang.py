"""Steps from SGLang's tables. Everything here can run inside `jax.jit`."""

from collections.abc import Sequence
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.cache.batch import Batch
from jaxattn.core import checks, rules
from jaxattn.core.checks import Indices
from jaxattn.core.metadata import first_true
from jaxattn.core.ragged import offsets
from jaxattn.serving.step import Step

__all__ = ["Mode", "layers_mapping", "make_draft_steps", "make_step"]

Mode = Literal["decode", "idle", "draft_decode", "target_verify", "extend", "draft_extend"]

# The argument that only this mode takes, and whether it must be given.
_OWN_ARGUMENT = {
    "draft_decode": ("draft_step", True),
    "target_verify": ("num_draft_tokens", True),
    "extend": ("extend_seq_lens", False),
    "draft_extend": ("extend_seq_lens", True),
}


def make_step(
    mode: Mode,
    req_to_token: Indices,
    req_pool_indices: Indices,
    seq_lens: Indices,
    page_size: int,
    *,
    extend_seq_lens: Indices | None = None,
    num_draft_tokens: int | None = None,
    draft_step: Indices | None = None,
    out_cache_loc: Indices | None = None,
    full_to_swa: Indices | None = None,
    num_tokens: int | None = None,
    max_pages: int | None = None,
) -> Step:
    """The step for one forward batch.

    Args:
        mode: With `"decode"` or `"idle"`, each request has one new token. `"draft_decode"` is the same,
            `draft_step + 1` tokens further on. With `"target_verify"`, each has `num_draft_tokens` more. With
            `"extend"` and `"draft_extend"`, its last `extend_seq_lens` tokens are new.
        req_to_token: The slot of each position of each row, `[max_reqs, max_context_len]`.
        req_pool_indices: Each request's row, `[B]`. -1 is padding, whose tokens see no key and have slot -1.
        seq_lens: The lengths, `[B]`, as SGLang gives them for the mode.
        page_size: The number of tokens in a page of the cache.
        extend_seq_lens: Each request's number of new tokens, `[B]`, in the extend modes only. For `"extend"` it
            defaults to all of them.
        num_draft_tokens: The static number of tokens to verify for each request, in `"target_verify"` only.
        draft_step: Which draft this is, as a scalar from 0, in `"draft_decode"` only.
        out_cache_loc: Where the new tokens go, `[T]`. By default they are looked up in `req_to_token`, so a batch that
            is padded with a real row, as SGLang's replays are, must give it.
        full_to_swa: For each slot of the full pool, `[slots]`, the slot in the windowed layers' pool. It makes
            `Step.windowed`.
        num_tokens: `T`, which the extend modes need under `jax.jit` unless `out_cache_loc` shows it.
        max_pages: The table's width. It defaults to the longest request's, or under `jax.jit` to the most possible.

    Examples:
        >>> from jaxattn.serving import sglang
        >>> step = sglang.make_step("decode", [[4, 5, 2, 3]], req_pool_indices=[0], seq_lens=[3], page_size=2)
        >>> step.batch.block_table.tolist(), step.slots.tolist()
        ([[2, 1]], [2])
    """
    given = {"extend_seq_lens": extend_seq_lens, "num_draft_tokens": num_draft_tokens, "draft_step": draft_step}
    _check_mode(mode, given)
    slots_of = checks.indices("req_to_token", req_to_token, 2)
    rows, lengths = checks.indices("req_pool_indices", req_pool_indices, 1), checks.indices("seq_lens", seq_lens, 1)
    page_size = checks.static_int("page_size", page_size, minimum=1)

    each = 1 if num_draft_tokens is None else checks.static_int("num_draft_tokens", num_draft_tokens, minimum=1)
    queries, needed = jnp.full_like(lengths, each), len(lengths) * each
    if mode == "target_verify":
        lengths += each
    elif draft_step is not None:
        lengths += checks.indices("draft_step", draft_step, 0) + 1
    elif mode.endswith("extend"):
        queries = lengths if extend_seq_lens is None else checks.indices("extend_seq_lens", extend_seq_lens, 1)
        needed = 0 if checks.is_traced(queries) else int(np.sum(np.asarray(queries)))
    if not rows.shape == lengths.shape == queries.shape:
        raise ValueError(f"each array of requests must have shape [B], got {rows.shape, lengths.shape, queries.shape}")
    if extend_seq_lens is not None and not checks.is_traced(queries, lengths):
        new, total = np.asarray(queries), np.asarray(lengths)
        wrong = (new < 0) | (new > total)
        if (b := first_true(wrong)) is not None:
            raise ValueError(f"request {b}: extend_seq_lens is {new[b]}, but must be from 0 to seq_lens, {total[b]}")

    slots = None if out_cache_loc is None else checks.indices("out_cache_loc", out_cache_loc, 1)
    if num_tokens is None and slots is None and mode.endswith("extend") and checks.is_traced(queries):
        raise TypeError(f"under jax.jit, mode {mode!r} needs num_tokens or out_cache_loc")
    if num_tokens is None:
        num_tokens = needed if slots is None else len(slots)
    size = checks.static_int("num_tokens, or the length of out_cache_loc,", num_tokens, minimum=needed)
    if slots is not None and len(slots) != size:
        raise ValueError(f"out_cache_loc must have num_tokens = {size} entries, got {len(slots)}")

    width = _table_width(slots_of.shape, rows, lengths, page_size, max_pages)
    first_slots = slots_of.at[rows[:, None], jnp.arange(width)[None] * page_size].get(mode="fill", fill_value=-1)
    lengths = jnp.where((rows >= 0) & (rows < len(slots_of)), lengths, 0)
    batch = Batch(offsets(queries), lengths, first_slots // page_size)
    slots = batch.slots(size, page_size) if slots is None else slots
    positions, windowed = batch.positions(size), None
    if full_to_swa is not None:
        mapping = checks.indices("full_to_swa", full_to_swa, 1)
        table = _translate(mapping, first_slots) // page_size
        second_batch = Batch(batch.query_start_loc, lengths, table)
        windowed = Step(second_batch, _translate(mapping, slots), positions, page_size=page_size)
    return Step(batch, slots, positions, windowed, page_size=page_size)


def make_draft_steps(num_steps: int, *batch: Any, out_cache_loc: Indices | None = None, **options: Any) -> list[Step]:
    """The `num_steps - 1` steps of a chain of drafts, in mode `"draft_decode"`.

    Args:
        num_steps: The length of the chain.
        *batch: The arguments of `make_step` from `req_to_token` to `page_size`.
        out_cache_loc: Each request's slots, one for each step, as `[B * num_steps]`, as in SGLang.
        **options: Further keywords of `make_step`.
    """
    count = checks.static_int("num_steps", num_steps, minimum=1)
    slots = None if out_cache_loc is None else checks.indices("out_cache_loc", out_cache_loc, 1)
    if slots is not None and len(slots) % count:
        raise ValueError(f"out_cache_loc must have num_steps = {count} entries for each request, got {len(slots)}")
    steps = []
    for i in range(count - 1):
        own = None if slots is None else slots[i::count]
        steps.append(make_step("draft_decode", *batch, draft_step=i, out_cache_loc=own, **options))
    return steps


def layers_mapping(windowed: Sequence[bool]) -> list[tuple[int, bool]]:
    """For each layer of a hybrid model: its index within its own pool, and whether that is the windowed one.

    Args:
        windowed: Whether each layer has a sliding window.

    Examples:
        >>> from jaxattn.serving import sglang
        >>> sglang.layers_mapping([True, False, True])
        [(0, True), (0, False), (1, True)]
    """
    kinds = [rules.flag("windowed", kind) for kind in windowed]
    return [(kinds[:layer].count(kind), kind) for layer, kind in enumerate(kinds)]


def _check_mode(mode: str, given: dict[str, Any]) -> None:
    if mode not in get_args(Mode):
        raise ValueError(f"mode must be one of {', '.join(get_args(Mode))}; got {mode!r}")
    own, required = _OWN_ARGUMENT.get(mode, (None, False))
    for name, value in given.items():
        if name != own and value is not None:
            raise ValueError(f"mode {mode!r} takes no {name}")
        if name == own and value is None and required:
            raise ValueError(f"mode {mode!r} needs {name}")


def _table_width(
    shape: tuple[int, ...], rows: jax.Array, lengths: jax.Array, page_size: int, max_pages: int | None
) -> int:
    if checks.is_traced(rows, lengths):
        least, default = 0, -(-shape[1] // page_size)
    else:
        rows_, lengths_ = np.asarray(rows), np.asarray(lengths)
        outside = (rows_ < -1) | (rows_ >= shape[0]) | (lengths_ < 0) | (lengths_ > shape[1])
        if (b := first_true(outside)) is not None:
            raise ValueError(f"request {b}: row {rows_[b]}, of length {lengths_[b]}, is outside req_to_token {shape}")
        least = default = -(-int(lengths_.max(initial=0)) // page_size)
    return default if max_pages is None else checks.static_int("max_pages", max_pages, minimum=least)


def _translate(mapping: jax.Array, slots: jax.Array) -> jax.Array:
    return jnp.where(slots < 0, -1, mapping.at[slots].get(mode="fill", fill_value=-1))
