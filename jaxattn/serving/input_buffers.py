"""The arrays that hold a step's inputs. `input_batch` has the operations that fill them."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.core import checks
from jaxattn.core.serialisation import exportable

Array = jax.Array


@exportable
@jax.tree_util.register_pytree_node_class
class InputBuffers:
    """Zeroed arrays for the largest step. Assign what the functions of `input_batch` return to their attributes.

    Args:
        max_num_reqs: The most requests in a step.
        max_num_tokens: The most tokens in a step.

    Attributes:
        input_ids: Each token's id, as int32 `[max_num_tokens]`.
        positions: Each token's position in its request, as int32 `[max_num_tokens]`.
        query_start_loc: The offsets of the requests' tokens, as int32 `[max_num_reqs + 1]`.
        seq_lens: Each request's length with its new tokens, as int32 `[max_num_reqs]`.
    """

    def __init__(self, max_num_reqs: int, max_num_tokens: int) -> None:
        requests = checks.static_int("max_num_reqs", max_num_reqs, minimum=1)
        tokens = checks.static_int("max_num_tokens", max_num_tokens, minimum=1)
        self.input_ids = jnp.zeros(tokens, jnp.int32)
        self.positions = jnp.zeros(tokens, jnp.int32)
        self.query_start_loc = jnp.zeros(requests + 1, jnp.int32)
        self.seq_lens = jnp.zeros(requests, jnp.int32)

    def tree_flatten(self) -> tuple[list[Array], tuple[str, ...]]:
        return list(vars(self).values()), tuple(vars(self))

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], arrays: list[Array]) -> Self:
        buffers = object.__new__(cls)
        vars(buffers).update(zip(names, arrays, strict=True))
        return buffers


@dataclasses.dataclass(frozen=True)
class InputBatch:
    """One step's inputs, with the host's copies of those that it decided. Pass its arrays, not itself, to `jax.jit`.

    Attributes:
        req_ids: The names of the `B` requests.
        num_scheduled_tokens: How many tokens each has in this step, `[B]`, on the host.
        num_tokens: The sum of those.
        num_tokens_after_padding: The padded number of tokens, `T`.
        num_draft_tokens: How many of the tokens are drafts.
        idx_mapping: Each request's row of the persistent state, `[B]`.
        idx_mapping_np: The host's copy of `idx_mapping`.
        expanded_idx_mapping: The row that each logit belongs to, `[logits]`.
        query_start_loc: The offsets of the requests' tokens, `[B + 1]`.
        query_start_loc_np: The host's copy of `query_start_loc`.
        seq_lens: Each request's length with its new tokens, `[B]`.
        input_ids: Each token's id, `[T]`.
        positions: Each token's position in its request, `[T]`.
        logits_indices: The tokens whose logits are wanted, `[logits]`.
        cu_num_logits: The offsets of the requests' logits, `[B + 1]`.
        cu_num_logits_np: The host's copy of `cu_num_logits`.
        attn_metadata: The attention metadata, by layer.
        slot_mappings: The tokens' slots, by layer.
        mrope_positions: The positions for multimodal RoPE, `[3, T]`.
        inputs_embeds: The tokens' embeddings, `[T, hidden]`.
    """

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
    attn_metadata: Mapping[str, Any] | None = None
    slot_mappings: Mapping[str, Array] | None = None
    mrope_positions: Array | None = None
    inputs_embeds: Array | None = None

    @property
    def num_reqs(self) -> int:
        """The number of requests, `B`."""
        return len(self.req_ids)

    @classmethod
    def make_dummy(cls, num_reqs: int, num_tokens: int, input_buffers: InputBuffers) -> Self:
        """A batch for a profile run: requests of equal length, the last with the remainder.

        Args:
            num_reqs: The number of requests.
            num_tokens: Their total number of tokens, which is at least `num_reqs`.
            input_buffers: Buffers with room for both. They are updated to describe the same batch.

        Examples:
            >>> from jaxattn.serving import InputBatch, InputBuffers
            >>> InputBatch.make_dummy(3, 8, InputBuffers(4, 16)).seq_lens.tolist()
            [2, 2, 4]
        """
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


@jax.jit(donate_argnums=0)
def _fill_dummy(buffers: InputBuffers, starts: Array) -> InputBuffers:
    used = jnp.arange(len(buffers.input_ids)) < starts[-1]
    buffers.input_ids = jnp.where(used, 0, buffers.input_ids)
    buffers.positions = jnp.where(used, 0, buffers.positions)
    buffers.query_start_loc = jnp.full_like(buffers.query_start_loc, starts[-1]).at[: len(starts)].set(starts)
    buffers.seq_lens = jnp.diff(buffers.query_start_loc)
    return buffers
