"""Small layers of experts on Torch tensors, for the operators' tests and the parity suite."""

import torch

from jaxattn.bridge import moe

E4M3 = torch.float8_e4m3fn
EXPERTS, HIDDEN, INNER = 4, 256, 128


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape)))


def integers(low, high, *shape):
    return torch.randint(low, high, shape, generator=torch.Generator().manual_seed(sum(shape)), dtype=torch.uint8)


def weights(kind, count, rows, columns, device="cpu", **options):
    """Each product keeps the size of its input, roughly. Every scale differs from its neighbours."""
    values, unit = normal(count, rows, columns).to(device), columns**-0.5
    scale = (unit * torch.linspace(0.5, 1.5, count)).to(device)
    if kind == "float":
        return (values * unit).bfloat16()
    if kind == "fp8":
        return moe.QuantizedWeights.fp8(values.to(E4M3), scale, **options)
    if kind == "block":
        scales = unit * (normal(count, -(-rows // 128), -(-columns // 128)) / 2).exp().to(device)
        return moe.QuantizedWeights.fp8(values.to(E4M3), block_scales=scales, **options)
    codes = integers(0, 256, count, rows, columns // 2).to(device)
    if kind == "nvfp4":
        scales = integers(0x20, 0x30, count, rows, columns // 16).view(E4M3).to(device)
        return moe.QuantizedWeights.nvfp4(codes, scales, scale, **options)
    return moe.QuantizedWeights.mxfp4(codes, integers(120, 123, count, rows, columns // 32).to(device), **options)


def layer(kind, device="cpu", *, tokens=7, count=EXPERTS, hidden=HIDDEN, inner=INNER, halves=2, **options):
    """`x, w_in, w_out, ids, weights`, with Torch's own int64 ids."""
    top = normal(tokens, count).to(device).softmax(1).topk(2)
    w_in = weights(kind, count, halves * inner, hidden, device, **options)
    w_out = weights(kind, count, hidden, inner, device, **options)
    return normal(tokens, hidden).bfloat16().to(device), w_in, w_out, top.indices, top.values


def gpt_oss_options(device="cpu"):
    return {
        "order": "gate_up_interleaved",
        "bias_in": normal(EXPERTS, 2 * INNER).bfloat16().to(device),
        "bias_out": normal(EXPERTS, HIDDEN, seed=1).bfloat16().to(device) / 4,
        "alpha": 1.702,
        "beta": 1.0,
        "limit": [0.5, 1.0, 2.0, 7.0],
    }
