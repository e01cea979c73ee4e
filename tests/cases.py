"""Test inputs, laid out with NumPy alone. Pools are full of NaN and pages are shuffled."""

import dataclasses
import itertools

import jax.numpy as jnp
import numpy as np

import jaxattn as ja
from tests import reference

F32, BF16, F16, E4M3, E5M2 = map(
    jnp.dtype, (jnp.float32, jnp.bfloat16, jnp.float16, jnp.float8_e4m3fn, jnp.float8_e5m2)
)
LAYOUTS = list(itertools.product(("NHD", "HND"), (0, 1, None)))
TOLERANCE = {F32: 1e-5, BF16: 1e-2, F16: 2e-3}
MOSAIC_HEAD_SIZES = (64, 128, 256)


def is_mosaic(backend):
    return backend.startswith("mosaic")


def within_limits(backend, dtype=BF16, kv_dtype=None, dim=128, page=16):
    """Whether the manual says that the backend takes such a `Case`. `test_declines.py` holds each backend to this."""
    if not is_mosaic(backend):
        return True
    wide_dtypes = {dtype, kv_dtype or dtype} - {E4M3, E5M2}
    return wide_dtypes in ({BF16}, {F16}, set()) and dim in MOSAIC_HEAD_SIZES and page % 8 == 0


def least_dim(backend, dim):
    return 64 if is_mosaic(backend) else dim


def finest(backend):
    """The most precise dtype that the backend multiplies in."""
    return F16 if is_mosaic(backend) else F32


def small(backend):
    return {"heads": 4, "dim": least_dim(backend, 32)}


def arrange(pool, layout, kv_axis):
    """Put a [..., 2, pages, tokens, heads, dim] array into a layout."""
    pool = pool.view(np.uint8) if pool.itemsize == 1 else pool
    pool = pool.swapaxes(-2, -3) if layout == "HND" else pool
    if kv_axis is None:
        return tuple(np.moveaxis(pool, -5, 0))
    return pool.swapaxes(-4, -5) if kv_axis == 1 else pool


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

    def __post_init__(self):
        self.kv_dtype = self.kv_dtype or self.dtype
        self.requests = [self._request(*pair, i) for i, pair in enumerate(self.lengths)]
        self.starts = np.cumsum([0, *(lq for lq, _ in self.lengths)])
        self.q = np.full((self.tokens or self.starts[-1], self.heads, self.dim), np.nan, self.dtype)
        self.q[: self.starts[-1]] = np.concatenate([q for q, _, _ in self.requests])

        counts = [-(-lk // self.page) for _, lk in self.lengths]
        self.num_pages = self.num_pages or sum(counts) + 2
        free = iter(np.random.default_rng(self.seed).permutation(np.arange(1, self.num_pages)))  # page 0 stays NaN
        self.table = np.zeros((len(counts), self.max_pages or max(counts) + 1), np.int32)
        for row, count in zip(self.table, counts, strict=True):
            row[:count] = list(itertools.islice(free, count))
        shape = (self.num_layers or 1, 2, self.num_pages, self.page, self.kv_heads, self.dim)
        self.pool = np.full(shape, self.fill, np.float32).astype(self.kv_dtype)
        for row, (_, k, v) in zip(self.table, self.requests, strict=True):
            column, token = np.divmod(np.arange(len(k)), self.page)
            self.pool[self.layer or 0][:, row[column], token] = k, v

    def _request(self, query_len, key_len, index):
        rng = np.random.default_rng([self.seed, index])
        q = rng.standard_normal((query_len, self.heads, self.dim)).astype(self.dtype)
        k, v = rng.standard_normal((2, key_len, self.kv_heads, self.dim))
        return q, (k / self.k_scale).astype(self.kv_dtype), (v / self.v_scale).astype(self.kv_dtype)

    def cache(self):
        data = arrange(self.pool if self.num_layers else self.pool[0], self.layout, self.kv_axis)
        scales = {"k_scale": self.k_scale, "v_scale": self.v_scale}
        return ja.KVCache.wrap(data, layout=self.layout, kv_axis=self.kv_axis, dtype=self.kv_dtype, **scales)

    def batch(self):
        return ja.Batch(self.starts, [lk for _, lk in self.lengths], self.table)

    def paged(self, backend, **options):
        arguments = self.q, self.cache(), self.batch()
        return ja.paged_attention(*arguments, layer=self.layer, return_lse=True, backend=backend, **options)

    def varlen(self, backend, **options):
        spare = np.full((3, self.kv_heads, self.dim), np.nan, self.kv_dtype)
        k, v = (np.concatenate([spare, *(request[i] for request in self.requests), spare]) for i in (1, 2))
        key_starts = np.cumsum([len(spare), *(lk for _, lk in self.lengths)])
        options |= {"k_scale": self.k_scale, "v_scale": self.v_scale, "return_lse": True, "backend": backend}
        return ja.varlen_attention(self.q, k, v, self.starts, key_starts, **options)

    def expected(self, q_scale=1.0, alibi_slopes=None, batch_invariant=None, out_dtype=None, **options):
        out, lse = np.zeros(self.q.shape), np.full(self.q.shape[:2], -np.inf)
        for i, request in enumerate(self.requests):
            q, k, v = (x.astype(np.float64) for x in request)
            slopes = alibi_slopes[i] if np.ndim(alibi_slopes) == 2 else alibi_slopes
            factor = np.repeat(q_scale[i], self.heads // self.kv_heads)[:, None] if np.ndim(q_scale) else q_scale
            rows = slice(*self.starts[i : i + 2])
            out[rows], lse[rows] = reference.attention(
                q * factor, k * self.k_scale, v * self.v_scale, alibi_slopes=slopes, **options
            )
        return out, lse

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
