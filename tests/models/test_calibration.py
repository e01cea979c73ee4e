import jax.numpy as jnp
import numpy as np
import pytest

from jaxattn.models.calibration import calibrated
from jaxattn.models.caveats import CheckpointWarning
from tests.models.tiny import load, logits, save_tiny, their_logits

FP8 = jnp.float8_e4m3fn


def changed(folder, change):
    theirs = save_tiny(folder, "qwen2")
    for layer in theirs.model.layers:
        change(layer.self_attn)
    theirs.save_pretrained(folder, max_shard_size="30KB")
    return load(folder)


def test_keys_too_large_for_any_scale_are_reported(tmp_path):
    model = changed(tmp_path, lambda attention: attention.k_proj.bias.data.fill_(200))
    with pytest.warns(CheckpointWarning, match="too coarse for this model .* keys of about 200"):
        calibrated(model, FP8)


@pytest.mark.long
@pytest.mark.parametrize("model_type", ["qwen2", "qwen3"])
def test_a_model_that_fits_keeps_scales_of_1(tmp_path, model_type):
    save_tiny(tmp_path, model_type)
    assert calibrated(load(tmp_path), FP8).kv_scales == ((1, 1), (1, 1))


@pytest.mark.long
@pytest.mark.parametrize(("cached", "factor"), [("k", 2000), ("v", 2000), ("v", 1e-3)])
def test_scales_bring_keys_and_values_into_range(tmp_path, cached, factor):
    def change(attention):
        """The model computes the same, with other numbers in its cache."""
        for weight in getattr(attention, f"{cached}_proj").parameters():
            weight.data *= factor
        for weight in (attention.q_proj if cached == "k" else attention.o_proj).parameters():
            weight.data /= factor

    model, want = changed(tmp_path, change), their_logits(tmp_path).argmax(-1)
    before, after = (np.mean(logits(each, FP8).argmax(-1) == want) for each in (model, calibrated(model, FP8)))
    assert before < 0.5 and after > 0.8
