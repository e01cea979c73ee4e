"""Tiny random `transformers` models, and their comparison with eager attention."""

import copy
import functools

import torch
import transformers

import jaxattn.bridge.hf  # noqa: F401
from tests.models.tiny import SIZES

IMAGE = 2  # the token that an image's features replace
_TEXT = SIZES | {"pad_token_id": 0, "eos_token_id": None, "bos_token_id": 1}
_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_YARN = {"rope_type": "yarn", "factor": 32.0, "mscale": 1.0, "mscale_all_dim": 1.0}
_YARN |= {"rope_theta": 1e4, "original_max_position_embeddings": 16}
_LOCAL_THEN_GLOBAL = ["sliding_attention", "full_attention"]

MODELS = {
    "mistral": {"sliding_window": 5},
    "gemma2": {"sliding_window": 5, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 9},
    "gpt_oss": {"sliding_window": 5, "num_local_experts": 2, "num_experts_per_tok": 1},
}
FAMILIES = {
    "deepseek_v3": _TEXT
    | {
        "num_attention_heads": 2,
        "head_dim": 64,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "kv_lora_rank": 512,
        "q_lora_rank": 16,
        "first_k_dense_replace": 1,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "n_group": 1,
        "topk_group": 1,
        "moe_intermediate_size": 8,
        "rope_parameters": _YARN,
    },
    "gemma3": {
        "text_config": _TEXT | {"sliding_window": 3, "layer_types": _LOCAL_THEN_GLOBAL, "query_pre_attn_scalar": 9},
        "vision_config": _TOWER | {"image_size": 8, "patch_size": 2},
        "mm_tokens_per_image": 4,
        "image_token_index": IMAGE,
    },
    "gemma4": {
        "text_config": _TEXT
        | {
            "num_hidden_layers": 4,
            "layer_types": _LOCAL_THEN_GLOBAL * 2,
            "num_kv_shared_layers": 2,
            "sliding_window": 3,
            "global_head_dim": 512,
            "num_global_key_value_heads": 1,
            "attention_k_eq_v": True,
            "use_bidirectional_attention": "vision",
            "vocab_size_per_layer_input": 97,
            "hidden_size_per_layer_input": 8,
        },
        "vision_config": _TOWER
        | {
            "num_key_value_heads": 2,
            "head_dim": 16,
            "patch_size": 2,
            "pooling_kernel_size": 2,
            "position_embedding_size": 8,
        },
        "image_token_id": IMAGE,
    },
    "llama4": {
        "text_config": _TEXT
        | {"attention_chunk_size": 5, "no_rope_layers": [1, 0], "num_local_experts": 2, "intermediate_size_mlp": 16},
        "vision_config": _TOWER
        | {
            "image_size": 8,
            "patch_size": 2,
            "intermediate_size": 128,
            "vision_output_dim": 32,
            "projector_input_dim": 32,
            "projector_output_dim": 32,
        },
        "image_token_index": IMAGE,
    },
}


def _randomised(model, spread):
    for weight in model.parameters():
        weight.data += spread * torch.randn_like(weight)
    return model.eval().requires_grad_(False)


def tiny(model_type, implementation, **config):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        model_type, **SIZES | MODELS.get(model_type, {}) | config, pad_token_id=0
    )
    return _randomised(transformers.AutoModelForCausalLM.from_config(config, attn_implementation=implementation), 0.2)


@functools.cache
def eager_and_ours(family):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(FAMILIES[family]))
    has_images = "vision_config" in FAMILIES[family]
    auto = transformers.AutoModelForImageTextToText if has_images else transformers.AutoModelForCausalLM
    eager = _randomised(auto.from_config(config, attn_implementation="eager"), spread=0.05)
    ours = copy.deepcopy(eager)
    ours.set_attn_implementation("jaxattn")
    return eager, ours


def with_images(family, tokens):
    """The inputs for two rows of tokens, with an image of four tokens in each if the family takes images."""
    if family == "deepseek_v3":
        return {"input_ids": tokens}
    tokens, generator = tokens.clone(), torch.Generator().manual_seed(1)
    tokens[0, 2:6] = tokens[1, 5:9] = IMAGE
    if family == "gemma4":  # 16 patches, and 4 of padding
        places = torch.cat([torch.cartesian_prod(torch.arange(4), torch.arange(4)), torch.full((4, 2), -1)])
        return {
            "input_ids": tokens,
            "pixel_values": torch.rand(2, 20, 12, generator=generator),
            "image_position_ids": places.expand(2, -1, -1),
            "mm_token_type_ids": (tokens == IMAGE).long(),
        }
    spans = {"token_type_ids": (tokens == IMAGE).long()} if family == "gemma3" else {}
    return {"input_ids": tokens, "pixel_values": torch.randn(2, 3, 8, 8, generator=generator), **spans}


def generated(model, max_new_tokens=4, **inputs):
    """The logits of each greedy step, `[B, max_new_tokens, vocabulary]`."""
    settings = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    return torch.stack(model.generate(**inputs, max_new_tokens=max_new_tokens, **settings).logits, dim=1)


def assert_same_logits(got, want, mask=None):
    if mask is not None:
        got, want = got[mask.bool()], want[mask.bool()]
    torch.testing.assert_close(got, want, rtol=0, atol=2e-5 * want.abs().max().item())
