"""The JAX caches that stand on Torch's memory."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NoReturn, Self

import jax
from jax.typing import ArrayLike

from jaxattn.backends.problem import Pages
from jaxattn.cache import KVCache, LatentCache
from jaxattn.cache.paged import PooledCache
from jaxattn.core import checks, rules
from jaxattn.core.pool import LATENT, Pool
from jaxattn.core.serialisation import exportable


class ReadOnly(PooledCache):
    """It refuses writes, because JAX would write to a copy that Torch never sees."""

    @classmethod
    def tree_unflatten(cls, static: tuple[Any, ...], leaves: Sequence[Any]) -> Self:
        """A function that an older version exported has fewer static fields."""
        return cls(**dict(zip((*cls._LEAVES, *cls._STATIC), (*leaves, *static), strict=False)))

    def _check_writable(self) -> NoReturn:
        write, adopt = ("write_latent", "adopt_latent") if self._pool.latent else ("write_kv", "adopt")
        raise ValueError(
            f"Torch owns a cache from view_cache or view_latent_cache, and would not see this write; write with "
            f"bridge.{write}, or share the cache with SharedKVCache.{adopt}"
        )


class _OneLayer(ReadOnly):
    """One layer of an allocation, which JAX can only view whole. So `data` has every layer, and calls take none."""

    _index: jax.Array

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
        leaves, static = super().tree_flatten_with_keys()
        return [*leaves, (jax.tree_util.GetAttrKey("_index"), self._index)], static

    @classmethod
    def tree_unflatten(cls, static: tuple[Any, ...], leaves: Sequence[Any]) -> Self:
        return cls(**dict(zip((*cls._LEAVES, "_index", *cls._STATIC), (*leaves, *static), strict=True)))

    @property
    def num_layers(self) -> None:
        return None

    def _layer(self, layer: ArrayLike | None) -> Pages:
        rules.check_has_layer(layer, None)
        return Pages(self.data, *self._scales, checks.indices("layer", self._index, 0), self._pool, None)

    @property
    def _place(self) -> NoReturn:
        raise NotImplementedError(
            "the cache is one layer of a strided Torch allocation, and pages move in all layers at once; "
            "view the whole allocation"
        )


@exportable
@jax.tree_util.register_pytree_with_keys_class
class ReadOnlyKVCache(ReadOnly, KVCache):
    """A `KVCache` on Torch's memory."""


@exportable
@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class KVCacheLayer(_OneLayer, KVCache):
    """One layer of a strided `KVCache`."""

    _index: jax.Array = dataclasses.field(kw_only=True)


@exportable
@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ReadOnlyLatentCache(ReadOnly, LatentCache):
    """A `LatentCache` on Torch's memory, where the layers may lie inside the pages."""

    _STATIC = (*LatentCache._STATIC, "_layout")  # type: ignore[assignment]

    _layout: str = dataclasses.field(default=LATENT, kw_only=True)

    @property
    def _pool(self) -> Pool:
        kv_axis = None if isinstance(self.data, tuple) else -1
        return Pool.of(self.data, self.dtype, self._layout, kv_axis, self.latent_dim)


@exportable
@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class LatentCacheLayer(_OneLayer, ReadOnlyLatentCache):
    """One layer of a strided `LatentCache`."""

    _index: jax.Array = dataclasses.field(kw_only=True)


def cache_on(arrays: Sequence[jax.Array], pool: Pool, scales: Sequence[Any], layer: Any) -> Any:
    """`layer` is the one of the pool's that the cache stands for, or None for all that it has."""
    data = arrays[0] if pool.kv_axis is not None else (arrays[0], arrays[1])
    if pool.latent:
        if layer is None:
            return ReadOnlyLatentCache(data, scales[0], pool.k.width, pool.dtype, _layout=pool.layout)
        return LatentCacheLayer(data, scales[0], pool.k.width, pool.dtype, _layout=pool.layout, _index=layer)
    if layer is None:
        return ReadOnlyKVCache._of(pool, data, scales, None)
    k_scale, v_scale = scales
    return KVCacheLayer(data, k_scale, v_scale, pool.layout, -1, pool.dtype, _key_width=pool.k.width, _index=layer)
