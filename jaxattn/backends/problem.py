"""What a backend is given: checked arguments, in one form for paged and unpaged keys."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.core import fp8
from jaxattn.core.lengths import Lengths
from jaxattn.core.masks import Mask
from jaxattn.core.options import BY_NAME, Options
from jaxattn.core.pool import Pool, PoolData
from jaxattn.core.pytrees import static_field
from jaxattn.core.sharding import CacheSharding

type Result = tuple[jax.Array, jax.Array | None]  # the output, and the LSE, which may be None unless it was asked for

_OPTION_NAMES = [field.name for field in dataclasses.fields(Options)]
jax.tree_util.register_dataclass(
    Options,
    data_fields=[name for name in _OPTION_NAMES if BY_NAME[name].is_array],
    meta_fields=[name for name in _OPTION_NAMES if not BY_NAME[name].is_array],
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pages:
    """One layer of a pool. `data` is the whole pool, which backends index in place."""

    data: PoolData
    k_scale: jax.Array  # f32 [] or [num_layers]
    v_scale: jax.Array  # the same as `k_scale` in a latent pool
    layer: jax.Array | None  # int32 []
    pool: Pool = static_field()
    sharding: CacheSharding | None = static_field(None)

    @property
    def k_array(self) -> jax.Array:
        """The array in which `pool.k` lies."""
        return self.pool.k.array_in(self.data)

    @property
    def v_array(self) -> jax.Array:
        return self.pool.v.array_in(self.data)

    @property
    def half_arrays(self) -> tuple[jax.Array, jax.Array]:
        """The array in which each of `pool.halves` lies."""
        first, second = self.pool.halves
        return first.array_in(self.data), second.array_in(self.data)

    @property
    def layer_index(self) -> jax.Array | int:
        return 0 if self.layer is None else self.layer

    def scales(self) -> tuple[jax.Array, jax.Array]:
        k, v = (x.at[self.layer].get(mode="clip") if x.ndim else x for x in (self.k_scale, self.v_scale))
        return k, v


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Problem:
    """One attention call. Without a `block_table`, key `j` of request `b` is page `key_start_loc[b] + j`."""

    q: jax.Array  # [T, Hq, D]
    pages: Pages
    block_table: jax.Array | None  # int32 [B, max_pages]
    lengths: Lengths
    mask: Mask
    options: Options[jax.Array, np.dtype]
    q_rope: jax.Array | None = None  # [T, Hq, R] in q's dtype, for a latent pool: it meets `pool.rope`, as q `pool.k`

    @property
    def whole_q(self) -> jax.Array:
        """`[T, Hq, pool.head_dim]`, for a backend that can afford the copy."""
        return self.q if self.q_rope is None else jnp.concatenate([self.q, self.q_rope], axis=-1)

    @property
    def group(self) -> int:
        """Query heads per KV head."""
        return self.q.shape[1] // self.pages.pool.num_kv_heads

    @property
    def out_shape(self) -> tuple[int, int, int]:
        tokens, heads, _ = self.q.shape
        return tokens, heads, self.pages.pool.v.width

    @property
    def dot_dtype(self) -> np.dtype:
        """A dtype that holds both queries and keys exactly, in which the matrix products take their operands."""
        q, kv = self.q.dtype, self.pages.pool.dtype
        wide = {dtype for dtype in (q, kv) if dtype not in fp8.FORMATS}
        return jnp.dtype(jnp.float32) if len(wide) > 1 else next(iter(wide), jnp.dtype(jnp.bfloat16))
