"""Routing and experts together give what the blocks of `transformers` give."""

import numpy as np
import pytest
import torch
import transformers
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3MoE
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssMLP
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

from jaxattn import moe

pytestmark = pytest.mark.experts

HIDDEN, INNER, COUNT, TOP_K = 64, 32, 16, 3
X = np.random.default_rng(0).standard_normal((7, HIDDEN), np.float32)  # too few to pick every expert


def random_block(block_type, config_type, **fields):
    block = block_type(
        config_type(hidden_size=HIDDEN, num_experts_per_tok=TOP_K, experts_implementation="eager", **fields)
    )
    generator = torch.Generator().manual_seed(0)
    for tensor in block.requires_grad_(False).state_dict().values():
        tensor.normal_(std=0.2, generator=generator)
    return block, {name: tensor.numpy() for name, tensor in block.state_dict().items()}


def assert_close(got, want):
    np.testing.assert_allclose(got, want.reshape(X.shape), atol=2e-6 * float(want.abs().max()))


@pytest.mark.parametrize("normalize", [False, True])
def test_qwen3_moe(backend, normalize):
    sizes = {"num_experts": COUNT, "moe_intermediate_size": INNER}
    block, w = random_block(Qwen3MoeSparseMoeBlock, transformers.Qwen3MoeConfig, **sizes, norm_topk_prob=normalize)
    picks = moe.route(X @ w["gate.weight"].T, TOP_K, normalize=normalize, backend=backend)
    got = moe.experts(X, w["experts.gate_up_proj"], w["experts.down_proj"], *picks, backend=backend)
    assert_close(got, block(torch.from_numpy(X)[None]))


def test_deepseek_v3(backend):
    sizes = {"n_routed_experts": COUNT, "moe_intermediate_size": INNER, "n_group": 4, "topk_group": 2}
    block, w = random_block(DeepseekV3MoE, transformers.DeepseekV3Config, **sizes, routed_scaling_factor=2.5)
    rule = {"scoring": "sigmoid", "bias": w["gate.e_score_correction_bias"], "groups": 4, "top_groups": 2, "scale": 2.5}
    picks = moe.route(X @ w["gate.weight"].T, TOP_K, **rule, backend=backend)
    got = moe.experts(X, w["experts.gate_up_proj"], w["experts.down_proj"], *picks, backend=backend)
    x = torch.from_numpy(X)[None]
    assert_close(got + block.shared_experts(x).numpy()[0], block(x))


@pytest.mark.parametrize("quantised", [False, True], ids=["plain", "mxfp4"])
def test_gpt_oss(backend, quantised):
    block, w = random_block(GptOssMLP, transformers.GptOssConfig, num_local_experts=COUNT, intermediate_size=INNER)
    rng, matrices = np.random.default_rng(1), []
    for name in "experts.gate_up_proj", "experts.down_proj":
        _, depth, rows = w[name].shape
        if quantised:  # as its checkpoints store them, and as `transformers` reads those
            blocks = rng.integers(0, 256, (COUNT, rows, depth // 32, 16), np.uint8)
            scales = rng.integers(122, 126, blocks.shape[:3], np.uint8)
            w[name][:] = convert_moe_packed_tensors(*map(torch.from_numpy, (blocks, scales)), dtype=torch.float32).cpu()
        matrices.append(moe.QuantizedWeights.mxfp4(blocks, scales) if quantised else w[name].mT)
    got = moe.experts(
        X,
        *matrices,
        *moe.route(X @ w["router.weight"].T + w["router.bias"], TOP_K, backend=backend),
        order="gate_up_interleaved",
        bias_in=w["experts.gate_up_proj_bias"],
        bias_out=w["experts.down_proj_bias"],
        alpha=1.702,
        beta=1.0,
        limit=7.0,
        backend=backend,
    )
    assert_close(got, block(torch.from_numpy(X)[None])[0])
