"""NVFP4 keys and values, which each call decodes into a copy. No kernel reads them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.cache.batch import Batch
from jaxattn.compat.flashinfer.keys import RaggedKeys, key_slots, with_token_axis
from jaxattn.core import checks, fp8, rules
from jaxattn.quant import e2m1

type Packed = tuple[jax.Array, jax.Array]  # the bytes of the codes, [..., D / 2], and of their scales, [..., D / 16]


def _parse(name: str, codes: Any, scales: Any, axes: str) -> Packed:
    """`axes` are those before the head's own."""
    if getattr(codes, "dtype", None) != np.uint8:
        raise NotImplementedError(
            f"kv_cache_sf is implemented only for NVFP4, so {name} must be uint8; got {getattr(codes, 'dtype', codes)}"
        )
    codes = checks.tensor(name, codes, f"{axes}, D / 2", [np.dtype(np.uint8)])
    scales = checks.tensor("kv_cache_sf", scales, f"{axes}, D / 16", [np.dtype(np.uint8), fp8.E4M3])
    if (*scales.shape[:-1], scales.shape[-1] * e2m1.NV_BLOCK // 2) != codes.shape:
        raise ValueError(f"kv_cache_sf must have a scale for each 8 bytes of {name}, {codes.shape}; got {scales.shape}")
    return codes, scales.view(np.uint8)


def _halves(name: str, data: Any) -> tuple[Any, Any]:
    if isinstance(data, tuple | list) and len(data) == 2:
        return data[0], data[1]
    if getattr(data, "ndim", None) == 5 and data.shape[1] == 2:
        return data[:, 0], data[:, 1]
    found = getattr(data, "shape", type(data).__name__)
    raise ValueError(f"{name} must be a pair, for the keys and the values, or have pages of both; got {found}")


def decode_ragged(k: Any, v: Any, kv_cache_sf: Any, dtype: np.dtype) -> tuple[jax.Array, jax.Array]:
    """In the layout that they came in."""
    k_scales, v_scales = _halves("kv_cache_sf", kv_cache_sf)
    axes = "total_keys or Hkv, Hkv or total_keys"
    return decode(_parse("k", k, k_scales, axes), dtype), decode(_parse("v", v, v_scales, axes), dtype)


def parse_pages(data: Any, kv_cache_sf: Any, layout: str, *, interleaved: bool) -> list[Packed]:
    """The keys and the values, each with the axes `[pages, P, Hkv, ...]`. The values' scales may be `interleaved`."""
    rules.check_layout(layout, kv_axis=1)
    codes = _halves("paged_kv_cache", with_token_axis(data, layout))
    scales = _halves("kv_cache_sf", with_token_axis(kv_cache_sf, layout))
    axes = "pages, P, Hkv" if layout == "NHD" else "pages, Hkv, P"
    halves = [_parse("paged_kv_cache", *half, axes) for half in zip(codes, scales, strict=True)]
    if codes[0].shape[:-1] != codes[1].shape[:-1]:
        raise ValueError(f"the values must have the keys' pages and heads, {codes[0].shape}; got {codes[1].shape}")
    keys, (v_codes, v_scales) = halves if layout == "NHD" else jax.tree.map(lambda x: x.swapaxes(1, 2), halves)
    return [keys, (v_codes, _in_order(v_scales) if interleaved else v_scales)]


def _in_order(scales: jax.Array) -> jax.Array:
    """TRT-LLM stores the scales of each four tokens of a head block by block, with the four tokens side by side."""
    pages, page_size, heads, blocks = scales.shape
    if page_size % 4 or blocks % 4:
        raise ValueError(
            "interleaved NVFP4 scales need a page size that is a multiple of 4, and a head size that is one of 64; "
            f"got {page_size} and {blocks * e2m1.NV_BLOCK}"
        )
    groups = scales.reshape(pages, page_size // 4, 4, heads, blocks // 4, 4)
    return groups.transpose(0, 1, 5, 3, 2, 4).reshape(scales.shape)


def gather(
    halves: list[Packed], batch: Batch, max_keys: int | None, dtype: np.dtype, k_scale: Any, v_scale: Any
) -> RaggedKeys:
    """Decode the batch's own keys and values."""
    page_size = halves[0][0].shape[1]
    key_starts, slots = key_slots(batch, page_size, max_keys)
    page, token = jnp.divmod(slots, page_size)

    def take(array: jax.Array) -> jax.Array:
        return array.at[page, token].get(mode="fill", fill_value=0, wrap_negative_indices=False)

    k, v = (decode((take(codes), take(scales)), dtype) for codes, scales in halves)
    return RaggedKeys.parse(k, v, "NHD", batch.query_start_loc, key_starts, k_scale, v_scale)


def decode(packed: Packed, dtype: np.dtype) -> jax.Array:
    """It is exact in the queries' dtype, or in bfloat16 if they are fp8."""
    return e2m1.decode(*packed, e2m1.NV_BLOCK).astype(jnp.bfloat16 if dtype in fp8.FORMATS else dtype)
