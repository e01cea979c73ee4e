"""Test inputs, laid out with NumPy alone. Pools are full of NaN and pages are shuffled."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

import jaxattn as ja
from tests import reference

F32, BF16, F16, E4M3, E5M2 = map(
    jnp.dtype, (jnp.float32, jnp.bfloat16, jnp.float16, jnp.float8_e4m3fn, jnp.float8_e5m2)
)
LAYOUTS = list(itertools.product(("NHD", "HND"), (0, 1, None)))
SIDE_BY_SIDE = [(layout, -1) for layout in ("NHD", "HND", "LHBNC", "BLNHC", "BLHNC", "BHLNC")]
TOLERANCE = {F32: 1e-5, BF16: 1e-2, F16: 2e-3}
MOSAIC_HEAD_SIZES = (64, 128, 256)


def is_mosaic(backend):
    return backend.startswith("mosaic")


def within_limits(backend, dtype=BF16, kv_dtype=None, dim=128, v_dim=None, page=16, rope_dim=None, mask=False):
    """Whether the manual says that the backend takes such a `Case`. `test_declines.py` holds each backend to this."""
    if not is_mosaic(backend):
        return True
    if rope_dim is not None:
        sized = (dim, rope_dim) == (512, 64)
    else:
        sized = (dim, v_dim) == (192, 128) or (dim in MOSAIC_HEAD_SIZES and v_dim in (None, dim))
    wide_dtypes = {dtype, kv_dtype or dtype} - {E4M3, E5M2}
    return wide_dtypes in ({BF16}, {F16}, set()) and sized and page % 8 == 0 and not mask


def least_dim(backend, dim):
    return 64 if is_mosaic(backend) else dim


def finest(backend):
    """The most precise dtype that the backend multiplies in."""
    return F16 if is_mosaic(backend) else F32


def small(backend):
    return {"heads": 4, "dim": least_dim(backend, 32)}


def arrange(pool, layout, kv_axis, widths=(None, None)):
    """Put a [..., 2, pages, tokens, heads, dim] array into a layout. K and V keep their first `widths` columns."""
    pool = pool.view(np.uint8) if pool.itemsize == 1 else pool
    pool = pool.swapaxes(-2, -3) if layout == "HND" else pool
    if kv_axis in (0, 1):
        return pool.swapaxes(-4, -5) if kv_axis == 1 else pool
    pair = tuple(half[..., :width] for half, width in zip(np.moveaxis(pool, -5, 0), widths, strict=True))
    if kv_axis is None:
        return pair
    joined = np.concatenate(pair, axis=-1)
    return joined if layout in ("NHD", "HND") else np.einsum(f"LBNHC->{layout}", joined)


def untouched(cache):
    """Inside `jax.jit`, a new cache of many GB without the work of filling it. Only written slots may be read."""
    if jax.default_backend() != "cpu":
        return cache  # a GPU fills it at once, and its allocator could hand back what an earlier test wrote
    leave_alone = buffer_callback(lambda context, out: None, jax.ShapeDtypeStruct(cache.data.shape, cache.data.dtype))
    return dataclasses.replace(cache, data=leave_alone())


def bits(tree):
    arrays = tree if isinstance(tree, tuple) else (tree,)
    return [np.ascontiguousarray(x).tobytes() for x in arrays]


def assert_close(got, want, tolerance):
    """The relative error of every token, by itself. A token that should be zero must be exactly zero."""
    got = np.asarray(got).astype(np.float64)
    assert got.shape == want.shape
    error, size = (np.sqrt(np.square(x).sum(axis=(1, 2))) for x in (got - want, want))
    bad = np.flatnonzero(~(error <= tolerance * size))
    assert not bad.size, f"tokens {bad[:8]} have errors {error[bad[:8]]} in norms {size[bad[:8]]}"


@dataclasses.dataclass
class Case:
    """Requests as (query length, key length) pairs."""

    lengths: list
    heads: int = 8
    kv_heads: int = 2
    dim: int = 128
    page: int = 16
    dtype: np.dtype = BF16
    kv_dtype: np.dtype | None = None
    layout: str = "NHD"
    kv_axis: int | None = 1
    num_layers: int | None = None
    layer: int | None = None
    k_scale: float = 1.0
    v_scale: float = 1.0
    fill: float = np.nan
    tokens: int | None = None
    max_pages: int | None = None
    num_pages: int | None = None
    seed: int = 0
    v_dim: int | None = None

    def __post_init__(self):
        self.kv_dtype = self.kv_dtype or self.dtype
        self.v_dim = self.v_dim or self.dim
        self.requests = [self._request(*pair, i) for i, pair in enumerate(self.lengths)]
        self.starts = np.cumsum([0, *(lq for lq, _ in self.lengths)])
        self.q = np.full((self.tokens or self.starts[-1], self.heads, self.q_dim), np.nan, self.dtype)
        self.q[: self.starts[-1]] = np.concatenate([q for q, _, _ in self.requests])

        counts = [-(-lk // self.page) for _, lk in self.lengths]
        self.num_pages = self.num_pages or sum(counts) + 2
        free = iter(np.random.default_rng(self.seed).permutation(np.arange(1, self.num_pages)))  # page 0 stays NaN
        self.table = np.zeros((len(counts), self.max_pages or max(counts) + 1), np.int32)
        for row, count in zip(self.table, counts, strict=True):
            row[:count] = list(itertools.islice(free, count))
        shape = (self.num_layers or 1, 2, self.num_pages, self.page, self.kv_heads, max(self.dim, self.v_dim))
        self.pool = np.full(shape, self.fill, np.float32).astype(self.kv_dtype)
        for row, (_, k, v) in zip(self.table, self.requests, strict=True):
            column, token = np.divmod(np.arange(len(k)), self.page)
            for half, x in zip(self.pool[self.layer or 0], (k, v), strict=True):
                half[row[column], token, :, : x.shape[-1]] = x

    @property
    def q_dim(self):
        return self.dim

    def _request(self, query_len, key_len, index):
        rng = np.random.default_rng([self.seed, index])
        q = rng.standard_normal((query_len, self.heads, self.q_dim)).astype(self.dtype)
        k, v = rng.standard_normal((2, key_len, self.kv_heads, max(self.dim, self.v_dim)))
        k, v = k[..., : self.dim], v[..., : self.v_dim]
        return q, (k / self.k_scale).astype(self.kv_dtype), (v / self.v_scale).astype(self.kv_dtype)

    def data(self):
        pool = self.pool if self.num_layers else self.pool[0]
        return arrange(pool, self.layout, self.kv_axis, (self.dim, self.v_dim))

    def cache(self):
        kind = {"layout": self.layout, "kv_axis": self.kv_axis, "v_head_dim": self.v_dim, "dtype": self.kv_dtype}
        return ja.KVCache.wrap(self.data(), **kind, k_scale=self.k_scale, v_scale=self.v_scale)

    def batch(self):
        return ja.Batch(self.starts, [lk for _, lk in self.lengths], self.table)

    def paged(self, backend, **options):
        arguments = self.q, self.cache(), self.batch()
        return ja.paged_attention(*arguments, layer=self.layer, return_lse=True, backend=backend, **options)

    def varlen(self, backend, **options):
        def between_nans(index, width):
            spare = np.full((3, self.kv_heads, width), np.nan, self.kv_dtype)
            return np.concatenate([spare, *(request[index] for request in self.requests), spare])

        k, v = between_nans(1, self.dim), between_nans(2, self.v_dim)
        key_starts = np.cumsum([3, *(lk for _, lk in self.lengths)])
        options |= {"k_scale": self.k_scale, "v_scale": self.v_scale, "return_lse": True, "backend": backend}
        return ja.varlen_attention(self.q, k, v, self.starts, key_starts, **options)

    def expected(self, q_scale=1.0, alibi_slopes=None, batch_invariant=None, out_dtype=None, **options):
        out, lse = np.zeros((*self.q.shape[:2], self.out_dim)), np.full(self.q.shape[:2], -np.inf)
        for i, request in enumerate(self.requests):
            q, k, v = self.real_values(*(x.astype(np.float64) for x in request))
            slopes = alibi_slopes[i] if np.ndim(alibi_slopes) == 2 else alibi_slopes
            factor = np.repeat(q_scale[i], self.heads // self.kv_heads)[:, None] if np.ndim(q_scale) else q_scale
            rows = slice(*self.starts[i : i + 2])
            own = {name: np.asarray(options[name])[rows] for name in ("key_ranges", "mask") if name in options}
            out[rows], lse[rows] = reference.attention(q * factor, k, v, alibi_slopes=slopes, **options | own)
        return out, lse

    @property
    def out_dim(self):
        return self.v_dim

    def real_values(self, q, k, v):
        return q, k * self.k_scale, v * self.v_scale

    def verify(self, result, **options):
        assert result[0].dtype == options.get("out_dtype", BF16 if self.dtype == E4M3 else self.dtype)
        self.compare(result, self.expected(**options))

    def compare(self, result, wanted):
        (out, lse), (want_out, want_lse) = result, wanted
        assert lse.dtype == F32
        assert_close(out, want_out, max(TOLERANCE[out.dtype], TOLERANCE.get(self.dtype, 0)))
        np.testing.assert_allclose(lse, want_lse, rtol=1e-5, atol=1e-5)  # scores are float32 whatever the dtypes

    def check(self, backend, **options):
        """The backend computes the right answer. One that declines the case fails."""
        self.verify(self.paged(backend, **options), **options)


@dataclasses.dataclass
class LatentCase(Case):
    """For `mla_attention`. A request is `(q, latent, rope)`, and `dim` is the latent's. `kv_axis=None` is a pair."""

    heads: int = 16
    kv_heads: int = 1
    dim: int = 512
    kv_axis: int | None = -1
    rope_dim: int = 64
    scale: float = 192**-0.5 / 2  # the softmax's, unless a call gives another

    def __post_init__(self):
        self.v_dim, self.v_scale = self.rope_dim, self.k_scale
        super().__post_init__()

    @property
    def q_dim(self):
        return self.dim + self.rope_dim

    @property
    def out_dim(self):
        return self.dim

    def queries(self):
        return self.q[..., : self.dim], self.q[..., self.dim :]

    def real_values(self, q, latent, rope):
        return q, np.concatenate([latent, rope], axis=-1) * self.k_scale, latent * self.k_scale

    def data(self):
        return jax.tree.map(lambda x: x[..., 0, :], super().data())

    def cache(self):
        return ja.LatentCache.wrap(self.data(), latent_dim=self.dim, dtype=self.kv_dtype, scale=self.k_scale)

    def paged(self, backend, **options):
        options = {"scale": self.scale, "layer": self.layer, "return_lse": True, "backend": backend} | options
        return ja.mla_attention(*self.queries(), self.cache(), self.batch(), **options)

    def expected(self, **options):
        return super().expected(**{"scale": self.scale} | options)
