"""The inputs of `tests.cases` as Torch tensors, converted without the bridge."""

import dataclasses

import numpy as np
import pytest
import torch

from tests.cases import LatentCase, bits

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
    tensors = tuple(tensor(part.view(case.kv_dtype), device) for part in parts(case.data()))
    return tensors if case.kv_axis is None else tensors[0]


def batch_of(case, device="cpu"):
    lens = [lk for _, lk in case.lengths]
    return [torch.tensor(x, dtype=torch.int32, device=device) for x in (case.starts, lens, case.table)]


def keywords_of(case):
    if isinstance(case, LatentCase):
        return {"latent_dim": case.dim, "cache_scale": case.k_scale, "layer": case.layer}
    widths = {} if case.v_dim == case.dim else {"v_head_dim": case.v_dim}
    return widths | {name: getattr(case, name) for name in ("layout", "kv_axis", "k_scale", "v_scale", "layer")}


def tokens_of(case):
    """Every key and value, or latent and rotary key, as a model would give it, and its slot."""
    k, v = (np.concatenate([request[i] for request in case.requests]).astype(np.float32) for i in (1, 2))
    k, v = (k[:, 0], v[:, 0]) if isinstance(case, LatentCase) else (k, v)
    places = [np.divmod(np.arange(keys), case.page) for _, keys in case.lengths]
    slots = [row[column] * case.page + token for row, (column, token) in zip(case.table, places, strict=True)]
    return k * np.float32(case.k_scale), v * np.float32(case.v_scale), np.concatenate(slots).astype(np.int32)


def attend(module, case, kv, device="cpu", **changes):
    """`(out, lse)` from the call of `bridge` or `torch_backend` that suits the case."""
    batch, keywords = batch_of(case, device), keywords_of(case) | {"return_lse": True}
    if isinstance(case, LatentCase):
        queries = tensor(case.q, device).split([case.dim, case.rope_dim], dim=-1)
        return module.mla_attention(*queries, kv, *batch, **keywords | {"scale": case.scale} | changes)
    return module.paged_attention(tensor(case.q, device), kv, *batch, **keywords | changes)


def write(module, case, kv, device="cpu", rows=slice(None), **changes):
    """Store the case's tokens, or some `rows` of them."""
    call = module.write_latent if isinstance(case, LatentCase) else module.write_kv
    return call(kv, *(tensor(x[rows], device) for x in tokens_of(case)), **keywords_of(case) | changes)


def emptied(case):
    """The same case, with a pool in which nothing is written yet."""
    empty = dataclasses.replace(case)
    empty.pool[:] = np.float32(case.fill).astype(case.kv_dtype)
    return empty


def stored_bits(kv):
    return bits(tuple(map(array, parts(kv))))


def verify(case, result, **options):
    case.verify(tuple(map(array, result)), **options)
