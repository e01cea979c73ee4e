"""The inputs of `tests.cases` as Torch tensors, converted without the bridge."""

import numpy as np
import pytest
import torch

from tests.cases import arrange

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def tensor(array, device="cpu"):
    array = np.ascontiguousarray(array)
    raw = torch.empty(array.nbytes, dtype=torch.uint8).copy_(torch.tensor(array.reshape(-1).view(np.uint8)))
    return raw.view(getattr(torch, array.dtype.name)).view(array.shape).to(device)


def array(x):
    name = str(x.dtype).removeprefix("torch.")
    return x.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().view(name).reshape(x.shape).copy()


def parts(kv):
    return kv if isinstance(kv, tuple) else (kv,)


def kv_of(case, device="cpu"):
    data = arrange(case.pool if case.num_layers else case.pool[0], case.layout, case.kv_axis)
    tensors = tuple(tensor(part.view(case.kv_dtype), device) for part in parts(data))
    return tensors if case.kv_axis is None else tensors[0]


def batch_of(case, device="cpu"):
    lens = [lk for _, lk in case.lengths]
    return [torch.tensor(x, dtype=torch.int32, device=device) for x in (case.starts, lens, case.table)]


def keywords_of(case):
    return {name: getattr(case, name) for name in ("layout", "kv_axis", "k_scale", "v_scale", "layer")}


def verify(case, result, **options):
    case.verify(tuple(map(array, result)), **options)
