"""Paged and unpaged attention: their signatures and documentation."""

from typing import Any, Literal, TypedDict, Unpack, overload

import jax
from jax.typing import ArrayLike, DTypeLike

from jaxattn.attention.problems import check_indices, latent_problem, paged_problem, varlen_problem
from jaxattn.backends import dispatch
from jaxattn.backends.registry import BackendName
from jaxattn.cache import Batch, KVCache, LatentCache
from jaxattn.core.checks import Floats, Indices
from jaxattn.core.options import OPTIONS, VARLEN_OPTIONS, pick
from jaxattn.core.rules import Window


class _CommonKeywords(TypedDict, total=False):
    """For type checkers: the keywords of the overloads, which tell the result's type from `return_lse`."""

    causal: bool
    sliding_window: int | None
    window: Window | None
    soft_cap: float | None
    alibi_slopes: Floats | None
    sinks: Floats | None
    q_scale: Floats | None
    key_ranges: Indices | None
    mask: ArrayLike | None
    out_dtype: DTypeLike | None
    batch_invariant: bool
    backend: BackendName


class LatentKeywords(_CommonKeywords, total=False):
    tree_mask: ArrayLike | None
    tree_positions: Indices | None
    layer: ArrayLike | None


class PagedKeywords(LatentKeywords, total=False):
    scale: Floats | None


class VarlenKeywords(_CommonKeywords, total=False):
    scale: Floats | None
    k_scale: Floats
    v_scale: Floats


@overload
def paged_attention(
    q: ArrayLike, cache: KVCache, batch: Batch, *, return_lse: Literal[False] = False, **options: Unpack[PagedKeywords]
) -> jax.Array: ...
@overload
def paged_attention(
    q: ArrayLike, cache: KVCache, batch: Batch, *, return_lse: Literal[True], **options: Unpack[PagedKeywords]
) -> tuple[jax.Array, jax.Array]: ...
@overload
def paged_attention(
    q: ArrayLike, cache: KVCache, batch: Batch, *, return_lse: bool, **options: Unpack[PagedKeywords]
) -> jax.Array | tuple[jax.Array, jax.Array]: ...
def paged_attention(
    q: ArrayLike,
    cache: KVCache,
    batch: Batch,
    *,
    causal: bool = True,
    scale: Floats | None = None,
    sliding_window: int | None = None,
    window: Window | None = None,
    soft_cap: float | None = None,
    alibi_slopes: Floats | None = None,
    sinks: Floats | None = None,
    q_scale: Floats | None = None,
    tree_mask: ArrayLike | None = None,
    tree_positions: Indices | None = None,
    key_ranges: Indices | None = None,
    mask: ArrayLike | None = None,
    layer: ArrayLike | None = None,
    out_dtype: DTypeLike | None = None,
    return_lse: bool = False,
    batch_invariant: bool = False,
    backend: BackendName = "auto",
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """Attend from each request's new tokens to its keys in `cache`: prefill, decode, or any mix of them.

    Write the new tokens' keys and values first. A request's last query row is at the position of its last key.

    Args:
        q: `[T, Hq, D]` in float32, bfloat16, float16, or float8_e4m3fn with `q_scale`.
        cache: The keys and values. `Hq` must be a multiple of its number of heads.
        batch: Which rows of `q` and which pages belong to each request.
        causal: Whether a query sees no key after its own position.
        scale: Multiplies each dot product. The default is `D ** -0.5`.
        sliding_window: A query sees this many keys, ending with its own.
        window: `(left, right)`: a query sees keys up to these distances from its own. `None` is no bound.
        soft_cap: Scores become `soft_cap * tanh(score / soft_cap)`.
        alibi_slopes: `[Hq]` or `[B, Hq]`. After the cap, scores lose `slope * abs(distance)`.
        sinks: `[Hq]`. One more logit in each softmax, whose value is zero.
        q_scale: Multiplies `q`. One number, or `[B, Hkv]`: one for each request and group of heads.
        tree_mask: bool `[T, n]`, with `n` up to 64: which of its request's new tokens each new token sees, in place
            of the causal rule. A request with more than `n` new tokens stays causal.
        tree_positions: `[T]`, for a window or ALiBi. By default a token comes just after the new ones that it sees.
        key_ranges: `[T, 2]`: row `t` sees its request's keys `begin <= j < end`, in place of the causal rule. It
            excludes windows and the other masks. `Batch.key_ranges` makes those of chunks and image spans.
        mask: bool `[T, max_keys]`: whether row `t` sees its request's key `j`, likewise. As uint8, it holds 8 keys in
            a byte, lowest bit first.
        layer: Which layer of a stacked cache to read. It may be traced.
        out_dtype: The default is `q`'s dtype, or bfloat16 for fp8 queries.
        return_lse: Also return the natural logarithm of each softmax's denominator, float32 `[T, Hq]`.
        batch_invariant: Make each request's bits independent of the rest of the batch, at some cost in speed.
        backend: `"auto"`, `"mosaic"`, `"triton"`, `"cpu"`, `"xla"`, `"mosaic-interpret"` or `"triton-interpret"`.

    Returns:
        `out` of shape `[T, Hq, Dv]`, or `(out, lse)`. Padding rows and rows that see no key are 0.

    Examples:
        A request decodes its third token. Its query is zero, so it takes the mean of the three values.

        >>> import jax.numpy as jnp
        >>> kv = jnp.arange(3.0)[:, None, None] * jnp.ones((3, 1, 16))
        >>> cache = KVCache.zeros(4, 8, 1, 16, dtype=jnp.float32).write(kv, kv, slots=[16, 17, 18])
        >>> batch = Batch.from_lengths(query_lens=[1], seq_lens=[3], block_table=[[2]])
        >>> float(paged_attention(jnp.zeros((1, 4, 16)), cache, batch)[0, 0, 0])
        1.0
    """
    given = pick(locals(), OPTIONS)
    problem = paged_problem(q, cache, batch, layer=layer, **given)
    check_indices(problem, cache, batch)
    return dispatch.attend(backend, problem)


@overload
def varlen_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    query_start_loc: Indices,
    key_start_loc: Indices,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[VarlenKeywords],
) -> jax.Array: ...
@overload
def varlen_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    query_start_loc: Indices,
    key_start_loc: Indices,
    *,
    return_lse: Literal[True],
    **options: Unpack[VarlenKeywords],
) -> tuple[jax.Array, jax.Array]: ...
@overload
def varlen_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    query_start_loc: Indices,
    key_start_loc: Indices,
    *,
    return_lse: bool,
    **options: Unpack[VarlenKeywords],
) -> jax.Array | tuple[jax.Array, jax.Array]: ...
def varlen_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    query_start_loc: Indices,
    key_start_loc: Indices,
    *,
    causal: bool = True,
    scale: Floats | None = None,
    sliding_window: int | None = None,
    window: Window | None = None,
    soft_cap: float | None = None,
    alibi_slopes: Floats | None = None,
    sinks: Floats | None = None,
    q_scale: Floats | None = None,
    key_ranges: Indices | None = None,
    mask: ArrayLike | None = None,
    k_scale: Floats = 1.0,
    v_scale: Floats = 1.0,
    out_dtype: DTypeLike | None = None,
    return_lse: bool = False,
    batch_invariant: bool = False,
    backend: BackendName = "auto",
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """`paged_attention` without a cache. The arguments that are not listed here mean what they do there.

    Args:
        q: `[T, Hq, D]`.
        k: `[total_keys, Hkv, D]`, in any dtype that a cache can have, fp8 included.
        v: `[total_keys, Hkv, Dv]`, in the dtype of `k`.
        query_start_loc: `[B + 1]`. Request `b` owns the rows of `q` from entry `b` up to entry `b + 1`.
        key_start_loc: `[B + 1]`. The same for the rows of `k` and `v`.
        k_scale: One number, which multiplies `k`.
        v_scale: One number, which multiplies `v`.

    Returns:
        `out` of shape `[T, Hq, Dv]`, or `(out, lse)`.

    Examples:
        >>> import jax.numpy as jnp
        >>> q, kv = jnp.ones((5, 4, 16)), jnp.ones((5, 2, 16))
        >>> varlen_attention(q, kv, kv, [0, 3, 5], [0, 3, 5]).shape
        (5, 4, 16)
    """
    given = pick(locals(), VARLEN_OPTIONS)
    problem = varlen_problem(q, k, v, query_start_loc, key_start_loc, k_scale=k_scale, v_scale=v_scale, **given)
    return dispatch.attend(backend, problem)


def explain(
    q: ArrayLike | tuple[ArrayLike, ArrayLike],
    cache: KVCache | LatentCache,
    batch: Batch,
    *,
    backend: BackendName = "auto",
    **options: Any,
) -> str:
    """Say which backend `paged_attention` would run with these arguments, and why each other would not.

    With a `LatentCache` it answers for `mla_attention`, and `q` is the pair `(q_latent, q_rope)`.

    Examples:
        >>> import jax.numpy as jnp
        >>> cache, batch = KVCache.zeros(4, 8, 1, 16), Batch.from_lengths([1], [3], [[2]])
        >>> explain(jnp.zeros((1, 4, 16)), cache, batch, backend="xla").splitlines()[0]
        'backend: xla (named by backend)'
    """
    if not isinstance(cache, LatentCache):
        return dispatch.explain(backend, paged_problem(q, cache, batch, **options))  # type: ignore[arg-type]
    if not isinstance(q, tuple) or len(q) != 2:
        raise TypeError(f"with a LatentCache, q must be the pair (q_latent, q_rope), got {type(q).__name__}")
    return dispatch.explain(backend, latent_problem(*q, cache, batch, **options))
