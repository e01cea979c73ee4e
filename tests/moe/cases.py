"""Random weights in each format, and what a layer of experts gives in float64."""

import dataclasses
import math

import jax
import ml_dtypes
import numpy as np

from jaxattn import moe
from tests.quant import formats
from tests.quant.formats import BF16, E4M3, assert_product, f64, normal

F16, F32 = np.float16, np.float32
FP8 = ("fp8 per tensor", "fp8 per row", "fp8 blocks", "fp8 narrow blocks")
FP4 = ("nvfp4", "nvfp4 128x4", "mxfp4", "mxfp4 128x4")


def shuffled(x, run):
    """Axis 1, as TRT-LLM stores it."""
    if not run:
        return x
    r, step, out = np.arange(x.shape[1]), run // 8, np.empty_like(x)
    out[:, r // run * run + 8 * (r % step) + r % run // step] = x
    return out


def matrices(kind, shape, *, poisoned=(), shuffle=None):
    """Weights `[E, N, K]` of a dtype or of a quantised kind, and their values. The `poisoned` experts are NaN."""
    count, rows, depth = shape
    rng, size, poisoned = np.random.default_rng(shape), depth**-0.5, list(poisoned)

    def scales(*shape):
        found = (size * np.exp2(rng.uniform(-1, 1, shape))).astype(F32)
        found[poisoned] = np.nan
        return found

    def traced(make, *arrays):  # a known scale may not be NaN
        return jax.jit(make)(*arrays)

    if kind in FP4:
        block, layout = 16 if "nv" in kind else 32, "128x4" if "128x4" in kind else "linear"
        codes = rng.integers(0, 256, (count, rows, depth // 2), np.uint8)
        least, most = (0x18, 0x38) if block == 16 else (121, 125)
        block_scales = rng.integers(least, most, (count, rows, depth // block), np.uint8)
        block_scales[poisoned] = 0xFF
        values = formats.decode(codes, block_scales, block)
        codes, block_scales = shuffled(codes, shuffle), shuffled(block_scales, shuffle)
        if layout == "128x4":
            block_scales = np.stack([formats.swizzle(each, fill=0xFF) for each in block_scales])
        options = {"scale_layout": layout, "shuffle": shuffle}
        if block == 32:
            return moe.QuantizedWeights.mxfp4(codes.reshape(count, rows, -1, 16), block_scales, **options), values
        scale = scales(count)
        stored = traced(lambda *arrays: moe.QuantizedWeights.nvfp4(*arrays, **options), codes, block_scales, scale)
        return stored, values * f64(scale)[:, None, None]

    numbers = rng.standard_normal(shape)
    numbers[poisoned] = np.nan
    if kind not in FP8:
        stored = (numbers * size).astype(kind)
        return stored, f64(stored)
    codes = numbers.astype(E4M3)
    if "blocks" in kind:
        block = (128, 128) if kind == "fp8 blocks" else (1, 32)
        factors = scales(count, math.ceil(rows / block[0]), math.ceil(depth / block[1]))
        stored = moe.QuantizedWeights.fp8(shuffled(codes, shuffle), block_scales=factors, block=block, shuffle=shuffle)
        return stored, f64(codes) * f64(factors).repeat(block[0], 1).repeat(block[1], 2)[:, :rows, :depth]
    scale = scales(count, rows if kind == "fp8 per row" else 2 - rows % 2)
    stored_scale = shuffled(scale, shuffle) if kind == "fp8 per row" else scale
    stored = traced(lambda *xs: moe.QuantizedWeights.fp8(*xs, shuffle=shuffle), shuffled(codes, shuffle), stored_scale)
    return stored, f64(codes) * f64(scale).repeat(rows // scale.shape[1], 1)[..., None]


def check_grouped(backend, kind, dtype, sizes, *, rows, width, depth, transposed, out_dtype=None):
    w, values = matrices(kind, (len(sizes), width, depth), poisoned=np.flatnonzero(np.equal(sizes, 0)))
    x, starts = normal(rows, depth, dtype=dtype), np.cumsum([0, *sizes])
    x[starts[-1] :] = np.nan
    w = w if transposed else np.ascontiguousarray(w.mT)
    got = np.asarray(moe.grouped_matmul(x, w, sizes, transposed=transposed, out_dtype=out_dtype, backend=backend))
    for group in np.flatnonzero(sizes):
        own = slice(starts[group], starts[group + 1])
        assert_product(got[own], f64(x[own]), values[group], out_dtype or dtype)
    assert got.shape == (rows, width) and not got[starts[-1] :].any()


def random_picks(tokens, among, top_k, seed=0):
    rng = np.random.default_rng(seed)
    ids = np.stack([rng.choice(among, top_k, replace=False) for _ in range(tokens)]).astype(np.int32)
    return ids, rng.uniform(0.1, 1, ids.shape).astype(F32)


def activate(inner, expert, *, activation="swiglu", order="gate_up", alpha=1.0, beta=0.0, limit=np.inf):
    if activation == "relu2":
        return np.maximum(inner, 0) ** 2
    first, second = (inner[0::2], inner[1::2]) if "interleaved" in order else np.split(inner, 2)
    gate, up = (first, second) if order.startswith("gate") else (second, first)
    if activation == "geglu":
        return gate * (1 + np.vectorize(math.erf)(gate / math.sqrt(2))) / 2 * up
    if activation == "geglu_tanh":
        return gate * (1 + np.tanh(math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3))) / 2 * up
    alpha, beta, limit = (x[expert] if np.ndim(x) else x for x in (alpha, beta, limit))
    gate, up = np.minimum(gate, limit), np.clip(up, -limit, limit)
    return gate / (1 + np.exp(-alpha * gate)) * (up + beta)


@dataclasses.dataclass
class Layer:
    """Experts that no token picks are full of NaN."""

    kind: object = BF16
    dtype: object = BF16
    count: int = 5
    hidden: int = 64
    inner: int = 32
    picks: tuple = dataclasses.field(default_factory=lambda: random_picks(9, [0, 2, 3], 2))
    biases: bool = False
    shuffle: int | None = None
    options: dict = dataclasses.field(default_factory=dict)

    def __post_init__(self):
        self.ids, self.weights = self.picks
        rng = np.random.default_rng(1)
        self.x = rng.standard_normal((len(self.ids), self.hidden)).astype(self.dtype)
        rows = self.inner if self.options.get("activation") == "relu2" else 2 * self.inner
        unused = sorted(set(range(self.count)) - set(self.ids.ravel().tolist()))
        storage = {"poisoned": unused, "shuffle": self.shuffle}
        self.w_in, self.first = matrices(self.kind, (self.count, rows, self.hidden), **storage)
        self.w_out, self.second = matrices(self.kind, (self.count, self.hidden, self.inner), **storage)
        self.bias_in, self.bias_out = (
            (self.biases * rng.standard_normal((self.count, size))).astype(self.dtype) for size in (rows, self.hidden)
        )
        self.bias_in[unused] = self.bias_out[unused] = np.nan

    @property
    def arguments(self):
        return self.x, self.w_in, self.w_out, self.ids, self.weights

    @property
    def keywords(self):
        biases = {"bias_in": shuffled(self.bias_in, self.shuffle), "bias_out": shuffled(self.bias_out, self.shuffle)}
        return self.options | (biases if self.biases else {})

    def run(self, backend, **more):
        return moe.experts(*self.arguments, **self.keywords, **more, backend=backend)

    def check(self, backend, **more):
        got = self.run(backend, **more)
        assert got.dtype == more.get("out_dtype", self.dtype)
        self.verify(got)

    def verify(self, got):
        """A kernel may round to the dtype of `x` three times: between the products, after them, and after the sum."""
        options = dict(self.options)
        weigh_input = options.pop("weigh_input", False)
        want, spread, parts = np.zeros((3, *self.x.shape))
        for (token, pick), expert in np.ndenumerate(self.ids):
            if 0 <= expert < self.count:
                before, after = (self.weights[token, pick], 1) if weigh_input else (1, self.weights[token, pick])
                inner = self.first[expert] @ f64(self.x[token]) * before + f64(self.bias_in[expert])
                terms = self.second[expert] * activate(inner, expert, **options) * after
                part = terms.sum(1) + f64(self.bias_out[expert]) * after
                want[token] += part
                parts[token] += np.abs(part)
                spread[token] += (terms**2).sum(1)
        unit = float(ml_dtypes.finfo(self.dtype).eps) / 2
        allowed = unit * (np.abs(want) + parts) + (3 * unit + 1e-5) * np.sqrt(spread)
        assert got.shape == want.shape
        error = np.abs(f64(got) - want)
        assert (error <= allowed).all(), np.max(error / (allowed + 1e-30))
