"""A layer's attention over a step's new keys alone, as in an encoder or a profile run.

The keys are rounded as the cache `like` would hold them, so that a profile run computes what a real one does. The rows
of `batch` are the queries, and those of `writer` are the keys.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxattn.attention.calls import varlen_attention
from jaxattn.attention.latent import mla_attention
from jaxattn.cache import Batch, KVCache, LatentCache
from jaxattn.core import fp8
from jaxattn.core.lengths import ordered
from jaxattn.core.ragged import offsets
from jaxattn.core.sharding import CacheSharding

_PAGE_SIZE = 16  # of the latents' temporary cache. Every backend takes it.


def own_keys(batch: Batch, writer: Batch, key_rows: int) -> Batch:
    """`batch`, where each request has only its new keys, and no pages."""
    _, lengths, _ = writer._lengths(key_rows).spans()
    return Batch(batch.query_start_loc, lengths, batch.block_table[:, :0])


def attend(
    q: jax.Array,
    *,
    k: jax.Array,
    v: jax.Array,
    like: KVCache | None,
    layer: ArrayLike | None,
    batch: Batch,
    writer: Batch,
    **options: Any,
) -> Any:
    if like is not None and like.dtype in fp8.FORMATS:
        k_scale, v_scale = like._layer(layer).scales()
        k, v = (fp8.encode(x, scale, like.dtype).view(like.dtype) for x, scale in ((k, k_scale), (v, v_scale)))
        options |= {"k_scale": k_scale, "v_scale": v_scale}
    key_starts = ordered(writer.query_start_loc)  # they are rows too, and are read as rows are
    return varlen_attention(q, k, v, batch.query_start_loc, key_starts, **_with_mask_cut(options, len(k)))


def attend_latent(
    q: jax.Array,
    *,
    k: jax.Array,
    v: jax.Array,
    like: LatentCache | None,
    layer: ArrayLike | None,
    batch: Batch,
    writer: Batch,
    **options: Any,
) -> Any:
    """`k` and `v` are the latents and the rotary keys. They go into a small cache of their own."""
    max_pages = -(-len(k) // _PAGE_SIZE)
    sharding = None if like is None else like.sharding
    cache = LatentCache.zeros(
        max_pages + batch.num_requests,
        _PAGE_SIZE,
        latent_dim=k.shape[1],
        rope_dim=v.shape[1],
        dtype=k.dtype if like is None else like.dtype,
        scale=1.0 if like is None else like._layer(layer).scales()[0],
        sharding=CacheSharding(sharding.mesh, heads=sharding.heads) if sharding else None,
    )
    first_pages = offsets(-(-batch.seq_lens // _PAGE_SIZE))[:-1]
    table = first_pages[:, None] + jnp.arange(max_pages, dtype=jnp.int32)
    slots = Batch(writer.query_start_loc, batch.seq_lens, table).slots(len(k), _PAGE_SIZE)
    cache = cache.write(k, v, slots, backend=options["backend"])
    batch = Batch(batch.query_start_loc, batch.seq_lens, table)
    return mla_attention(q, cache=cache, batch=batch, **_with_mask_cut(options, len(k)))


def _with_mask_cut(options: dict[str, Any], num_keys: int) -> dict[str, Any]:
    """A packed mask that fits a real step's block table is wider than these few keys allow."""
    mask: Any = options.get("mask")
    if getattr(mask, "dtype", None) != jnp.uint8 or mask.ndim != 2:
        return options
    return options | {"mask": mask[:, : -(-num_keys // 8)]}
