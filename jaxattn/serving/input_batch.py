"""Prepare a step's inputs on the device, from request state that stays there.

Request state lives in persistent rows, and batch entry `b` uses row `idx_mapping[b]`. An entry whose row is -1 is
padding, and must have no tokens and no logits. Each function is jitted, donates the arrays that it updates, and
returns their new values. Inside another `jax.jit` it is part of that program. Positions and indices are int32.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.core import checks
from jaxattn.core.ragged import owners
from jaxattn.core.serialisation import exportable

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


@exportable
@jax.tree_util.register_pytree_node_class
class InputBuffers:
    """Zeroed arrays for the largest step. Assign what the functions return to their attributes."""

    def __init__(self, max_num_reqs: int, max_num_tokens: int) -> None:
        requests = checks.static_int("max_num_reqs", max_num_reqs, minimum=1)
        tokens = checks.static_int("max_num_tokens", max_num_tokens, minimum=1)
        self.input_ids, self.positions = jnp.zeros(tokens, jnp.int32), jnp.zeros(tokens, jnp.int32)
        self.query_start_loc, self.seq_lens = jnp.zeros(requests + 1, jnp.int32), jnp.zeros(requests, jnp.int32)

    def tree_flatten(self) -> tuple[list[Array], tuple[str, ...]]:
        return list(vars(self).values()), tuple(vars(self))

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], arrays: list[Array]) -> Self:
        buffers = object.__new__(cls)
        vars(buffers).update(zip(names, arrays, strict=True))
        return buffers


@dataclasses.dataclass(frozen=True)
class InputBatch:
    """One step's inputs, with the host's copies of those that it decided. Pass its arrays, not itself, to `jax.jit`."""

    req_ids: list[str]
    num_scheduled_tokens: np.ndarray
    num_tokens: int
    num_tokens_after_padding: int
    num_draft_tokens: int
    idx_mapping: Array
    idx_mapping_np: np.ndarray
    expanded_idx_mapping: Array
    query_start_loc: Array
    query_start_loc_np: np.ndarray
    seq_lens: Array
    input_ids: Array
    positions: Array
    logits_indices: Array
    cu_num_logits: Array
    cu_num_logits_np: np.ndarray
    attn_metadata: Mapping[str, Any] | None = None  # by layer
    slot_mappings: Mapping[str, Array] | None = None
    mrope_positions: Array | None = None  # [3, padded T]
    inputs_embeds: Array | None = None  # [padded T, hidden]

    @property
    def num_reqs(self) -> int:
        return len(self.req_ids)

    @classmethod
    def make_dummy(cls, num_reqs: int, num_tokens: int, input_buffers: InputBuffers) -> Self:
        """Requests of equal length, the last with the remainder, for a profile run. It updates `input_buffers`."""
        count = checks.static_int("num_reqs", num_reqs, minimum=1)
        tokens = checks.static_int("num_tokens", num_tokens, minimum=count)
        if count > len(input_buffers.seq_lens) or tokens > len(input_buffers.input_ids):
            room = len(input_buffers.seq_lens), len(input_buffers.input_ids)
            raise ValueError(f"(num_reqs, num_tokens) is {count, tokens}, but the buffers have room for {room}")
        starts = np.append(np.arange(count) * (tokens // count), tokens).astype(np.int32)
        vars(input_buffers).update(vars(_fill_dummy(input_buffers, starts)))
        rows, logits = np.arange(count, dtype=np.int32), np.arange(count + 1, dtype=np.int32)
        return cls(
            req_ids=[f"dummy-{row}" for row in rows],
            num_scheduled_tokens=np.diff(starts),
            num_tokens=tokens,
            num_tokens_after_padding=tokens,
            num_draft_tokens=0,
            idx_mapping=jnp.asarray(rows),
            idx_mapping_np=rows,
            expanded_idx_mapping=jnp.asarray(rows),
            query_start_loc=jnp.asarray(starts),
            query_start_loc_np=starts,
            seq_lens=jnp.asarray(np.diff(starts)),
            input_ids=jnp.zeros(tokens, jnp.int32),
            positions=jnp.zeros(tokens, jnp.int32),
            logits_indices=jnp.asarray(starts[1:] - 1),
            cu_num_logits=jnp.asarray(logits),
            cu_num_logits_np=logits,
        )


def _takes_lists[F: Callable[..., Any]](fn: F) -> F:
    def convert(value: Any) -> Any:
        return jnp.asarray(value) if isinstance(value, list | tuple) else value

    @functools.wraps(fn)
    def on_arrays(*args: Any, **kwargs: Any) -> Any:
        return fn(*map(convert, args), **{name: convert(value) for name, value in kwargs.items()})

    return on_arrays  # type: ignore[return-value]


@jax.jit(donate_argnums=0)
def _fill_dummy(buffers: InputBuffers, starts: Array) -> InputBuffers:
    used = jnp.arange(len(buffers.input_ids)) < starts[-1]
    buffers.input_ids, buffers.positions = (jnp.where(used, 0, x) for x in (buffers.input_ids, buffers.positions))
    buffers.query_start_loc = jnp.full_like(buffers.query_start_loc, starts[-1]).at[: len(starts)].set(starts)
    buffers.seq_lens = jnp.diff(buffers.query_start_loc)
    return buffers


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
    """Copy each unfinished prompt's next chunk, and note the token after it. Returns the first two arguments."""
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
    """Each token's position, and each entry's length with them. Returns `(pos, seq_lens)`."""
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
    """Give each decoding entry its last token and its drafts. Returns `(input_ids, logits_indices)`.

    `num_logits` is static, and may be padded: the spare indices are 0.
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
    """Each entry's row, once for each of its logits, of which it has at most `max_expand_len`. Spare ones are -1."""
    checks.static_int("max_expand_len", max_expand_len, minimum=1)
    entry, _, real = _spread(_offsets("cu_num_logits", cu_num_logits, idx_mapping), total_num_logits)
    return jnp.where(real, idx_mapping[entry], -1)


@jax.jit(donate_argnames="num_sampled")
@_takes_lists
def get_num_sampled_and_rejected(
    num_sampled: Array, seq_lens: Array, cu_num_logits: Array, idx_mapping: Array, prefill_len: Array
) -> tuple[Array, Array]:
    """Returns `(num_sampled, num_rejected)`, both 0 for an entry that is not through its prompt."""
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
    """Record a step's results. Returns `(num_computed_tokens, last_sampled_tokens, output_bin_counts)`.

    `sampled_tokens` is `[B, steps + 1]`. An engine without penalties can pass counts of shape `[rows, 0]`.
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
    places = jnp.arange(size, dtype=jnp.int32)
    entry = owners(starts[1:], places)
    return _Spread(entry, places - starts[entry], (places >= starts[0]) & (places < starts[-1]))


def _offsets(name: str, starts: Array, idx_mapping: Array) -> Array:
    """The batch's own offsets, from a buffer that may be longer."""
    (count,), starts = checks.indices("idx_mapping", idx_mapping, 1).shape, checks.indices(name, starts, 1)
    if not count or len(starts) <= count:
        raise ValueError(f"idx_mapping must have B > 0 entries and {name} B + 1; got {count} and {len(starts)}")
    return starts[: count + 1]


def _set(array: Array, index: Array, values: Array) -> Array:
    """A negative index writes nothing. A column of shape `[n, 1]` is accepted too."""
    values = values.astype(array.dtype).reshape(len(index), *array.shape[1:])
    return array.at[index].set(values, mode="drop", wrap_negative_indices=False)
