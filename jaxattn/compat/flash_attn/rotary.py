"""The rotary embedding that `flash_attn_with_kvcache` applies to its queries and new keys."""

import dataclasses
import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.compat.flash_attn.inputs import TokenRows
from jaxattn.core import checks, fp8, rules
from jaxattn.core.lengths import ordered
from jaxattn.core.pool import CACHE_DTYPES


@dataclasses.dataclass(frozen=True)
class RotaryTables:
    """A row for each position, and a column for each pair of elements that turns."""

    cos: jax.Array
    sin: jax.Array
    interleaved: bool

    @classmethod
    def parse(cls, cos: Any, sin: Any, interleaved: Any, head_dim: int) -> Self:
        cos = checks.tensor("rotary_cos", cos, "positions, rotary_dim / 2", CACHE_DTYPES)
        sin = checks.tensor("rotary_sin", sin, "positions, rotary_dim / 2", CACHE_DTYPES)
        if cos.shape != sin.shape or 2 * cos.shape[1] > head_dim:
            raise ValueError(
                f"rotary_cos and rotary_sin must have one shape, with at most {head_dim // 2} columns; "
                f"got {cos.shape} and {sin.shape}"
            )
        return cls(cos, sin, rules.flag("rotary_interleaved", interleaved))

    def rotate(self, tokens: TokenRows, first: jax.Array, *, advance: bool) -> TokenRows:
        """Request `b`'s tokens are all at position `first[b]`, or start there if they `advance`."""
        if not tokens.num_requests:
            return tokens
        if checks.checking() or not checks.is_traced(first, tokens.starts):
            checks.on_host(functools.partial(_check_positions, len(self.cos), advance), first, ordered(tokens.starts))
        request = tokens.requests()
        positions = first[request]
        if advance:
            positions += jnp.arange(len(tokens.rows), dtype=jnp.int32) - ordered(tokens.starts)[request]
        return dataclasses.replace(tokens, rows=_rotate(tokens.rows, self.cos, self.sin, positions, self.interleaved))


@functools.partial(jax.jit, static_argnums=4)
def _rotate(x: jax.Array, cos: jax.Array, sin: jax.Array, positions: jax.Array, interleaved: bool) -> jax.Array:
    """A position outside the tables gives NaN, which a wrong angle would hide."""
    cos, sin = (
        table.at[positions]
        .get(mode="fill", fill_value=np.nan, wrap_negative_indices=False)
        .astype(jnp.float32)[:, None]
        for table in (cos, sin)
    )
    half = cos.shape[-1]
    turning, rest = jnp.split(x.astype(jnp.float32), [2 * half], axis=-1)
    a, b = (turning[..., 0::2], turning[..., 1::2]) if interleaved else (turning[..., :half], turning[..., half:])
    turned = jnp.stack([a * cos - b * sin, a * sin + b * cos], axis=-1 if interleaved else -2)
    result = jnp.concatenate([turned.reshape(turning.shape), rest], axis=-1)
    if x.dtype in fp8.FORMATS:
        return fp8.encode(result, jnp.float32(1), x.dtype).view(x.dtype)
    return result.astype(x.dtype)


def _check_positions(size: int, advance: bool, first: np.ndarray, starts: np.ndarray) -> None:
    counts = np.diff(starts)
    last = first + (counts - 1 if advance else 0)
    outside = (counts > 0) & ((first < 0) | (last >= size))
    if outside.any():
        request = outside.argmax()
        raise ValueError(
            f"request {request}: its tokens are at positions {first[request]} to {last[request]}, "
            f"but rotary_cos has {size} rows"
        )
