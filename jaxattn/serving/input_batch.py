"""Prepare a step's inputs on the device, from request state that stays there.

Request state lives in persistent rows, and batch entry `b` uses row `idx_mapping[b]`. An entry whose row is -1 is
padding, and must have no tokens and no logits. Each function is jitted, donates the arrays that it updates, and
returns their new values. Inside another `jax.jit` it is part of that program. Positions and indices are int32.

In the shapes, `B` is the number of entries, `R` of rows and `T` of tokens, padding included. Arrays of offsets and
`seq_lens` may be longer than the batch needs, as the buffers are.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxattn.core import checks
from jaxattn.core.lengths import ordered, row_owners
from jaxattn.serving.input_buffers import InputBatch, InputBuffers

__all__ = [
    "InputBatch",
    "InputBuffers",
    "combine_sampled_and_draft_tokens",
    "expand_idx_mapping",
    "get_num_sampled_and_rejected",
    "post_update",
    "prepare_pos_seq_lens",
    "prepare_prefill_inputs",
]

Array = jax.Array


def _takes_lists[F: Callable[..., Any]](fn: F) -> F:
    def convert(value: Any) -> Any:
        return jnp.asarray(value) if isinstance(value, list | tuple) else value

    @functools.wraps(fn)
    def on_arrays(*args: Any, **kwargs: Any) -> Any:
        return fn(*map(convert, args), **{name: convert(value) for name, value in kwargs.items()})

    return on_arrays  # type: ignore[return-value]


@jax.jit(donate_argnames=("input_ids", "next_prefill_tokens"))
@_takes_lists
def prepare_prefill_inputs(
    input_ids: Array,
    next_prefill_tokens: Array,
    idx_mapping: Array,
    query_start_loc: Array,
    prefill_token_ids: Array,
    prefill_len: Array,
    num_computed_tokens: Array,
) -> tuple[Array, Array]:
    """Copy each unfinished prompt's next chunk, and note the token after it.

    Args:
        input_ids: The step's tokens, `[T]`, which receive the chunks. It is donated.
        next_prefill_tokens: For each row, `[R]`, it receives the token after the chunk, if there is one. It is donated.
        idx_mapping: Each entry's row, `[B]`.
        query_start_loc: The offsets of the entries' tokens, `[B + 1]`.
        prefill_token_ids: Each row's prompt, `[R, max_length]`.
        prefill_len: The length of each row's prompt, `[R]`.
        num_computed_tokens: How many tokens each row had in the cache before this step, `[R]`.

    Returns:
        The new `(input_ids, next_prefill_tokens)`.
    """
    starts = _offsets("query_start_loc", query_start_loc, idx_mapping)
    computed, length = num_computed_tokens[idx_mapping], prefill_len[idx_mapping]
    entry, index, real = _spread(starts, len(input_ids))
    chunk = prefill_token_ids.at[idx_mapping[entry], computed[entry] + index].get(mode="clip")
    after = computed + jnp.diff(starts)
    following = prefill_token_ids.at[idx_mapping, after].get(mode="clip")
    return (
        jnp.where(real & (computed < length)[entry], chunk.astype(input_ids.dtype), input_ids),
        _set(next_prefill_tokens, jnp.where(after < length, idx_mapping, -1), following),
    )


@jax.jit(donate_argnames=("pos", "seq_lens"), keep_unused=True)
@_takes_lists
def prepare_pos_seq_lens(
    idx_mapping: Array, query_start_loc: Array, num_computed_tokens: Array, pos: Array, seq_lens: Array
) -> tuple[Array, Array]:
    """Compute each token's position, and each entry's length with its new tokens.

    Args:
        idx_mapping: Each entry's row, `[B]`.
        query_start_loc: The offsets of the entries' tokens, `[B + 1]`.
        num_computed_tokens: How many tokens each row had in the cache before this step, `[R]`.
        pos: The buffer for the positions, `[T]`, whose padding is left as it is. It is donated.
        seq_lens: The buffer for the lengths, `[B]`, whose spare entries become 0. It is donated.

    Returns:
        The new `(pos, seq_lens)`.

    Examples:
        >>> from jaxattn.serving import InputBuffers, input_batch
        >>> buffers = InputBuffers(2, 4)
        >>> pos, lens = input_batch.prepare_pos_seq_lens([1, 0], [0, 1, 4], [0, 7], buffers.positions, buffers.seq_lens)
        >>> pos.tolist(), lens.tolist()
        ([7, 0, 1, 2], [8, 3])
    """
    starts = _offsets("query_start_loc", query_start_loc, idx_mapping)
    if len(seq_lens) < len(idx_mapping):
        raise ValueError(f"seq_lens has {len(seq_lens)} entries, but the batch has {len(idx_mapping)}")
    computed = jnp.where(idx_mapping < 0, 0, num_computed_tokens[idx_mapping])
    entry, index, real = _spread(starts, len(pos))
    lengths = jnp.pad(computed + jnp.diff(starts), (0, len(seq_lens) - len(idx_mapping)))
    return jnp.where(real, (computed[entry] + index).astype(pos.dtype), pos), lengths.astype(seq_lens.dtype)


@jax.jit(donate_argnames="input_ids", static_argnames="num_logits")
@_takes_lists
def combine_sampled_and_draft_tokens(
    input_ids: Array,
    idx_mapping: Array,
    last_sampled_tokens: Array,
    query_start_loc: Array,
    seq_lens: Array,
    prefill_len: Array,
    draft_tokens: Array,
    cu_num_logits: Array,
    num_logits: int,
) -> tuple[Array, Array]:
    """Give each decoding entry its last token and its drafts, and find the tokens whose logits are wanted.

    Args:
        input_ids: The step's tokens, `[T]`. It is donated.
        idx_mapping: Each entry's row, `[B]`.
        last_sampled_tokens: Each row's latest token, `[R]` or `[R, 1]`.
        query_start_loc: The offsets of the entries' tokens, `[B + 1]`.
        seq_lens: Each entry's length with its new tokens, `[B]`.
        prefill_len: The length of each row's prompt, `[R]`.
        draft_tokens: Each row's drafts, `[R, steps]`.
        cu_num_logits: The offsets of the entries' logits, `[B + 1]`. An entry has one logit more than it has drafts.
        num_logits: The number of logits, which is static and may be padded.

    Returns:
        The new `input_ids`, and `logits_indices` of shape `[num_logits]`, whose spare entries are 0.
    """
    ends = _offsets("query_start_loc", query_start_loc, idx_mapping)[1:]
    logit_starts = _offsets("cu_num_logits", cu_num_logits, idx_mapping)
    if len(seq_lens) < len(idx_mapping):
        raise ValueError(f"seq_lens has {len(seq_lens)} entries, but the batch has {len(idx_mapping)}")
    entry, index, real = _spread(logit_starts, num_logits)
    places, row = (ends - jnp.diff(logit_starts))[entry] + index, idx_mapping[entry]
    tokens = jnp.column_stack([last_sampled_tokens, draft_tokens]).at[row, index].get(mode="clip")
    decoding = real & (seq_lens[entry] > prefill_len[row])
    return _set(input_ids, jnp.where(decoding, places, -1), tokens), jnp.where(real, places, 0)


@jax.jit(static_argnames=("total_num_logits", "max_expand_len"))
@_takes_lists
def expand_idx_mapping(idx_mapping: Array, total_num_logits: int, cu_num_logits: Array, max_expand_len: int) -> Array:
    """Repeat each entry's row once for each of its logits.

    Args:
        idx_mapping: Each entry's row, `[B]`.
        total_num_logits: The number of logits, which is static and may be padded.
        cu_num_logits: The offsets of the entries' logits, `[B + 1]`.
        max_expand_len: The most logits that an entry has. It must be positive, and does not affect the result.

    Returns:
        The rows, `[total_num_logits]`. The spare ones are -1.
    """
    checks.static_int("max_expand_len", max_expand_len, minimum=1)
    logits = _spread(_offsets("cu_num_logits", cu_num_logits, idx_mapping), total_num_logits)
    return jnp.where(logits.real, idx_mapping[logits.entry], -1)


@jax.jit(donate_argnames="num_sampled")
@_takes_lists
def get_num_sampled_and_rejected(
    num_sampled: Array, seq_lens: Array, cu_num_logits: Array, idx_mapping: Array, prefill_len: Array
) -> tuple[Array, Array]:
    """Count the tokens that each entry gained, and the drafts that it lost.

    Args:
        num_sampled: How many tokens the sampler gave each entry, `[B]`. It is donated.
        seq_lens: Each entry's length with its new tokens, `[B]`.
        cu_num_logits: The offsets of the entries' logits, `[B + 1]`.
        idx_mapping: Each entry's row, `[B]`.
        prefill_len: The length of each row's prompt, `[R]`.

    Returns:
        `(num_sampled, num_rejected)`, each `[B]`. Both are 0 for an entry that is not through its prompt.
    """
    num_logits = jnp.diff(_offsets("cu_num_logits", cu_num_logits, idx_mapping))
    samples = (idx_mapping >= 0) & (seq_lens[: len(idx_mapping)] >= prefill_len[idx_mapping])
    return jnp.where(samples, num_sampled, 0), jnp.where(samples, num_logits - num_sampled, 0)


@jax.jit(donate_argnames=("num_computed_tokens", "last_sampled_tokens", "output_bin_counts"))
@_takes_lists
def post_update(
    idx_mapping: Array,
    num_computed_tokens: Array,
    last_sampled_tokens: Array,
    output_bin_counts: Array,
    sampled_tokens: Array,
    num_sampled: Array,
    num_rejected: Array,
    query_start_loc: Array,
) -> tuple[Array, Array, Array]:
    """Record a step's results in the rows.

    Args:
        idx_mapping: Each entry's row, `[B]`.
        num_computed_tokens: How many tokens each row had in the cache before this step, `[R]`. It is donated.
        last_sampled_tokens: Each row's latest token, `[R]` or `[R, 1]`. It is donated.
        output_bin_counts: How often each row has produced each token, `[R, vocab]`, or `[R, 0]` for an engine without
            penalties. It is donated.
        sampled_tokens: The tokens that were sampled, `[B, steps + 1]`.
        num_sampled: How many of those each entry keeps, `[B]`.
        num_rejected: How many of its drafts were rejected, `[B]`.
        query_start_loc: The offsets of the entries' tokens, `[B + 1]`.

    Returns:
        The new `(num_computed_tokens, last_sampled_tokens, output_bin_counts)`.
    """
    taken = jnp.diff(_offsets("query_start_loc", query_start_loc, idx_mapping)) - num_rejected
    last = sampled_tokens.at[jnp.arange(len(idx_mapping)), num_sampled - 1].get(mode="clip")
    if output_bin_counts.size:
        rows = jnp.where(jnp.arange(sampled_tokens.shape[1])[None] < num_sampled[:, None], idx_mapping[:, None], -1)
        output_bin_counts = output_bin_counts.at[rows, sampled_tokens].add(1, mode="drop", wrap_negative_indices=False)
    return (
        _set(num_computed_tokens, idx_mapping, num_computed_tokens[idx_mapping] + taken),
        _set(last_sampled_tokens, jnp.where(num_sampled > 0, idx_mapping, -1), last),
        output_bin_counts,
    )


class _Spread(NamedTuple):
    entry: Array
    index_in_entry: Array
    real: Array


def _spread(starts: Array, size: int) -> _Spread:
    """Whose each of `size` places is."""
    entry, real = row_owners(starts, size)
    return _Spread(entry, jnp.arange(size, dtype=jnp.int32) - starts[entry], real)


def _offsets(name: str, starts: Array, idx_mapping: Array) -> Array:
    """The batch's own offsets, from a buffer that may be longer."""
    count = len(checks.indices("idx_mapping", idx_mapping, 1))
    starts = checks.indices(name, starts, 1)
    if not count or len(starts) <= count:
        raise ValueError(f"idx_mapping must have B > 0 entries and {name} B + 1; got {count} and {len(starts)}")
    return ordered(starts[: count + 1])


def _set(array: Array, index: Array, values: Array) -> Array:
    """A negative index writes nothing. A column of shape `[n, 1]` is accepted too."""
    values = values.astype(array.dtype).reshape(len(index), *array.shape[1:])
    return array.at[index].set(values, mode="drop", wrap_negative_indices=False)
