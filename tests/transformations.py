"""Each kernel as a function of arrays, and each way in which JAX may wrap such a function.

A transformation is given the arguments of two calls, stacked along a new first axis, and returns their stacked results.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxattn as ja
from jaxattn import quant
from tests.cases import BF16, E4M3, F32, Case, arrange, bits
from tests.quant import formats
from tests.quant.formats import assert_product, decode, f64


@dataclasses.dataclass
class Call:
    fn: Callable
    arguments: tuple
    verify: Callable


def write(backend, which):
    """A pair of pools, so that the launch updates two arrays."""
    case = Case([(1, 20)], heads=2, dim=64, kv_axis=None, fill=3.0, seed=which)
    k, v = np.random.default_rng(which).standard_normal((2, 3, 2, 64)).astype(BF16)
    slots, before = np.array([5 + which, -1, 40], np.int32), arrange(case.pool[0].copy(), "NHD", None)
    case.pool[0][:, [0, 2], [5 + which, 8]] = k[::2], v[::2]

    def verify(data):
        assert bits(data) == bits(arrange(case.pool[0], "NHD", None))

    def fn(data, k, v, slots):
        return ja.KVCache.wrap(data).write(k, v, slots, backend=backend).data

    return Call(fn, (before, k, v, slots), verify)


def attention(lengths, backend, which):
    """The two calls have other lengths too, and so other schedules. The long request is cut and merged."""
    case = Case(lengths[::-1] if which else lengths, heads=4, dim=64, seed=which)

    def fn(q, data, batch):
        return ja.paged_attention(q, ja.KVCache.wrap(data), batch, return_lse=True, backend=backend)

    return Call(fn, (case.q, arrange(case.pool[0], "NHD", 1), case.batch()), case.verify)


def varlen(backend, which):
    case = Case([(1, 200), (18, 30)], heads=4, dim=64, seed=which)
    k, v = (np.concatenate([request[i] for request in case.requests]) for i in (1, 2))
    fn = functools.partial(ja.varlen_attention, return_lse=True, backend=backend)
    return Call(fn, (case.q, k, v, case.starts.astype(np.int32), np.array([0, 200, 230], np.int32)), case.verify)


def blockscale_product(backend, which):
    rng = np.random.default_rng(which)
    x, weight = (rng.integers(-8, 9, (rows, 128)).astype(E4M3) for rows in (5, 64))
    x_scales, weight_scales = (rng.uniform(0.5, 2, (rows, 1)).astype(F32) for rows in (5, 64))
    fn = functools.partial(quant.fp8_blockscale_gemm, out_dtype=F32, backend=backend)
    verify = functools.partial(assert_product, a=f64(x) * x_scales, b=f64(weight) * weight_scales, dtype=F32)
    return Call(fn, (x, weight, x_scales, weight_scales), verify)


def fp4_product(backend, which):
    rng = np.random.default_rng(which)
    a, b = (rng.integers(0, 256, (rows, 64), np.uint8) for rows in (5, 64))
    a_scales, b_scales = (rng.integers(0x30, 0x40, (rows, 8), np.uint8) for rows in (5, 64))

    def fn(a, b, a_scales, b_scales):
        return quant.mm_fp4(a, b.T, a_scales, b_scales.T, 1.0, F32, backend=backend)

    verify = functools.partial(assert_product, a=decode(a, a_scales, 16), b=decode(b, b_scales, 16), dtype=F32)
    return Call(fn, (a, b, formats.swizzle(a_scales), formats.swizzle(b_scales)), verify)


ATTENTION = {
    "decode": functools.partial(attention, [(1, 600), (1, 9)]),
    "mixed": functools.partial(attention, [(1, 300), (18, 600)]),
    "varlen": varlen,
}
# Both backends write with Triton's kernel, and the products have no other.
TRITON_ONLY = {"write": write, "blockscale": blockscale_product, "fp4": fp4_product}
KERNELS = ATTENTION | TRITON_ONLY


def stacked(calls):
    return jax.tree.map(lambda *each: np.stack(each), *(call.arguments for call in calls))


def pick(tree, index):
    return jax.tree.map(lambda x: x[index], tree)


def blank(fn, arguments):
    return jax.tree.map(lambda x: jnp.ones((2, *x.shape), x.dtype), jax.eval_shape(fn, *pick(arguments, 0)))


def update(fn, arguments, index, results):
    return jax.tree.map(lambda whole, x: whole.at[index].set(x), results, fn(*pick(arguments, index)))


# `one` is 1, but known only at run time.
def scan(fn, arguments, one):
    return lax.scan(lambda carry, each: (carry, fn(*each)), one, arguments)[1]


def fori_loop(fn, arguments, one):
    return lax.fori_loop(0, 2, functools.partial(update, fn, arguments), blank(fn, arguments))


def while_loop(fn, arguments, one):
    return lax.fori_loop(0, one + 1, functools.partial(update, fn, arguments), blank(fn, arguments))


def map_(fn, arguments, one):
    return lax.map(lambda each: fn(*each), arguments)


def vmap(fn, arguments, one):
    return jax.vmap(fn)(*arguments)


def cond(fn, arguments, one):
    results, branches = blank(fn, arguments), [functools.partial(update, fn, arguments, index) for index in (0, 1)]
    return lax.cond(one == 1, *branches, lax.cond(one == 0, *branches, results))


def static_slices(fn, arguments, one):
    return update(fn, arguments, 0, update(fn, arguments, 1, blank(fn, arguments)))


def dynamic_slices(fn, arguments, one):
    return update(fn, arguments, one - 1, update(fn, arguments, one, blank(fn, arguments)))


TRANSFORMATIONS = {
    fn.__name__.strip("_"): fn for fn in (scan, fori_loop, while_loop, map_, vmap, cond, static_slices, dynamic_slices)
}
