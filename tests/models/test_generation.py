import json

import pytest
import transformers

from jaxattn.models.caveats import CheckpointWarning
from jaxattn.models.checkpoint import Checkpoint
from jaxattn.models.generation import GREEDY_SETTINGS, SAMPLING_SETTINGS, warn_of_unused_settings

NOT_REPORTED = {
    "honoured": "eos_token_id",
    "replaced by flags": "do_sample temperature top_p max_length max_new_tokens num_return_sequences",
    "only for beams": "diversity_penalty early_stopping length_penalty low_memory num_beam_groups",
    "only without a prompt, or for padding": "bos_token_id decoder_start_token_id pad_token_id",
    "for drafts": "assistant_confidence_threshold assistant_early_exit assistant_ensemble_weight assistant_lookbehind "
    "is_assistant max_matching_ngram_size num_assistant_tokens num_assistant_tokens_schedule "
    "prompt_lookup_num_tokens speculation_type target_lookbehind use_mtp",
    "how it is computed": "cache_config cache_implementation compile_config continuous_batching_config disable_compile "
    "max_cache_len prefill_chunk_size remove_invalid_values renormalize_logits use_cache",
    "records": "_from_model_config output_attentions output_hidden_states output_logits output_scores "
    "return_dict_in_generate transformers_version",
}


def test_every_setting_of_transformers_is_accounted_for():
    known = {*GREEDY_SETTINGS, *SAMPLING_SETTINGS, *" ".join(NOT_REPORTED.values()).split()}
    assert transformers.GenerationConfig().to_dict().keys() - known == set()


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_settings_that_would_change_the_tokens_are_named(tmp_path, file):
    checkpoint = Checkpoint(str(tmp_path))
    (tmp_path / file).write_text(json.dumps({"repetition_penalty": 1.0, "top_k": 20, "temperature": 0.7}))
    warn_of_unused_settings(checkpoint, sampling=False)  # a warning would be an error here
    (tmp_path / file).write_text(json.dumps({"repetition_penalty": 1.1, "top_k": 20}))
    with pytest.warns(CheckpointWarning, match=f"{file} are not applied.*: repetition_penalty, top_k$"):
        warn_of_unused_settings(checkpoint, sampling=True)
