"""vLLM's input batch: a decode with two drafts, a plain decode, a final chunk of a prompt and a middle one."""

import jax.numpy as jnp
import numpy as np
import pytest

from jaxattn.serving import InputBatch, InputBuffers
from jaxattn.serving import input_batch as ops


@pytest.mark.parametrize("padding", [0, 2])
def test_the_operations_in_order(padding):
    mapping = jnp.array([2, 0, 3, 1] + [-1] * padding)
    starts, logits = jnp.array([0, 3, 4, 6, 9] + [9] * padding), jnp.array([0, 3, 4, 5, 6] + [6] * padding)
    prefill_len, computed, last = jnp.array([3, 8, 4, 5]), jnp.array([6, 2, 5, 3]), jnp.array([7, 0, 9, 0])
    prompts = 10 * jnp.arange(1, 5)[:, None] + jnp.arange(8)
    drafts, buffers, spare = jnp.zeros((4, 2), int).at[2].set([5, 6]), InputBuffers(6, 12), [0] * padding

    ids, following = ops.prepare_prefill_inputs(
        buffers.input_ids, jnp.full(4, -1), mapping, starts, prompts, prefill_len, computed
    )
    assert ids.tolist() == [0, 0, 0, 0, 43, 44, 22, 23, 24, 0, 0, 0] and following.tolist() == [-1, 25, -1, -1]
    positions, lengths = ops.prepare_pos_seq_lens(mapping, starts, computed, buffers.positions - 1, buffers.seq_lens)
    assert positions.tolist() == [5, 6, 7, 6, 3, 4, 2, 3, 4, -1, -1, -1] and lengths.tolist() == [8, 7, 5, 5, 0, 0]
    assert buffers.input_ids.is_deleted() and buffers.seq_lens.is_deleted()

    ids, places = ops.combine_sampled_and_draft_tokens(
        ids, mapping, last, starts, lengths, prefill_len, drafts, logits, 6 + padding
    )
    assert ids[:9].tolist() == [9, 5, 6, 7, 43, 44, 22, 23, 24] and places.tolist() == [0, 1, 2, 3, 5, 8, *spare]
    assert ops.expand_idx_mapping(mapping, 6 + padding, logits, 3).tolist() == [2, 2, 2, 0, 3, 1] + [-1] * padding

    sampled, rejected = ops.get_num_sampled_and_rejected(
        jnp.array([2, 1, 1, 1] + [1] * padding), lengths, logits, mapping, prefill_len
    )
    assert sampled.tolist() == [2, 1, 1, 0, *spare] and rejected.tolist() == [1, 0, 0, 0, *spare]
    tokens = jnp.array([[5, 5, 1], [8, 1, 1], [3, 1, 1], [4, 1, 1]] + [[1, 1, 1]] * padding)
    computed, last, counts = ops.post_update(
        mapping, computed, last, jnp.zeros((4, 10), int), tokens, sampled, rejected, starts
    )
    assert computed.tolist() == [7, 5, 7, 5] and last.tolist() == [8, 0, 5, 3]
    assert {place: n for place, n in np.ndenumerate(counts) if n} == {(2, 5): 2, (0, 8): 1, (3, 3): 1}


def test_lists_are_accepted():
    sampled, rejected = ops.get_num_sampled_and_rejected(
        jnp.array([2, 1]), [8, 5], [0, 3, 4], [1, 0], prefill_len=[8, 4]
    )
    assert (sampled.tolist(), rejected.tolist()) == ([2, 0], [1, 0])


def test_the_dummy_batch():
    buffers = InputBuffers(6, 12)
    buffers.input_ids += 7
    batch = InputBatch.make_dummy(3, 8, buffers)
    assert buffers.seq_lens.tolist() == [2, 2, 4, 0, 0, 0] and buffers.query_start_loc.tolist() == [0, 2, 4, 8, 8, 8, 8]
    assert buffers.input_ids.tolist() == [0] * 8 + [7] * 4 and batch.logits_indices.tolist() == [1, 3, 7]
    assert len(set(batch.req_ids)) == 3 and batch.cu_num_logits.tolist() == [0, 1, 2, 3]
    for requests, tokens in (0, 8), (3, 2), (7, 8), (3, 13):
        with pytest.raises(ValueError, match="num_"):
            InputBatch.make_dummy(requests, tokens, buffers)
