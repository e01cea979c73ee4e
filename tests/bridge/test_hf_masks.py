"""Masks other than a plain causal one, and the options that they become."""

import pytest
import torch

from jaxattn.bridge import hf_sight
from jaxattn.bridge.hf import PagedCache
from tests.bridge.hf_models import assert_same_logits, generated, tiny

TOKENS = torch.randint(3, 97, (2, 12), generator=torch.Generator().manual_seed(0))
WITH_A_GAP = torch.tensor([[1] * 12, [1] * 3 + [0] * 4 + [1] * 5])


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        ("0000 0100 0110 0111", {"sliding_window": None}),
        ("0000 0100 0110 0011", {"sliding_window": 2}),
        ("1111 1111 1111 1111", {"causal": False}),
        ("1000 1110 1110 0001", {"key_ranges": [[0, 2], [0, 2], [2, 3], [0, 0]]}),
        ("1000 1100 1110 0101", {"mask": [[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [0, 0, 0, 0]]}),
    ],
)
def test_a_mask_becomes_the_cheapest_option_that_says_the_same(rows, options, monkeypatch):
    """The first token is padding, so keys are counted from the second, and a query that sees none goes last."""
    monkeypatch.setattr(hf_sight, "_BLOCK", 12)
    visible = torch.tensor([[[digit == "1" for digit in row] for row in rows.split()]])
    real = torch.tensor([[False, True, True, True]])
    sight = hf_sight.of_rule(lambda block: visible[:, block], range(4), real, options.get("sliding_window"))
    assert {name: x.tolist() if torch.is_tensor(x) else x for name, x in sight.options.items()} == options


@pytest.mark.long
def test_a_window_counts_the_padding_inside_a_row():
    eager, model = tiny("mistral", "eager"), tiny("mistral", "jaxattn")
    inputs = {"input_ids": TOKENS, "attention_mask": WITH_A_GAP}
    assert_same_logits(model(**inputs).logits, eager(**inputs).logits, WITH_A_GAP)
    assert_same_logits(generated(model, **inputs, cache=PagedCache(model, 2, 16)), generated(eager, **inputs))


@pytest.mark.long
def test_a_bidirectional_model_and_a_mask_of_the_callers_own():
    eager, model = (tiny("mistral", name, is_causal=False, sliding_window=None) for name in ("eager", "jaxattn"))
    assert_same_logits(model(TOKENS, WITH_A_GAP).logits, eager(TOKENS, WITH_A_GAP).logits, WITH_A_GAP)
    visible = (torch.rand(2, 1, 12, 12) < 0.5) | torch.eye(12, dtype=torch.bool)
    added = torch.where(visible, 0, torch.finfo(torch.float32).min)
    for mask in visible, added:
        assert_same_logits(model(TOKENS, mask).logits, eager(TOKENS, added).logits)


@pytest.mark.long
def test_positions_that_restart_beside_a_cache_are_one_sequence_with_a_warning():
    inputs = {"input_ids": TOKENS, "position_ids": torch.arange(12)[None] % 6, "use_cache": True}
    with pytest.warns(UserWarning, match="position_ids restart"):
        got = tiny("mistral", "jaxattn")(**inputs).logits
    assert_same_logits(got, tiny("mistral", "eager")(**inputs).logits)


@pytest.mark.parametrize(
    ("rows", "of_queries", "of_keys", "message"),
    [
        (1, [0, 5, 12], None, "must be equal"),
        (1, [0, 5, 12], [0, 6, 12], "must be equal"),
        (2, [0, 5, 12], [0, 5, 12], "one row without padding"),
        (1, [0, 5, 13], [0, 5, 13], "rise from 0"),
        (1, [0, 7, 5], [0, 7, 5], "rise from 0"),
        (1, [0.0, 12.0], [0.0, 12.0], "must be integers"),
    ],
)
def test_bad_boundaries_of_packed_sequences_are_refused(rows, of_queries, of_keys, message):
    with pytest.raises(ValueError, match=message):
        tiny("mistral", "jaxattn")(TOKENS[:rows], cu_seq_lens_q=of_queries, cu_seq_lens_k=of_keys)
