"""Products of NVFP4 or MXFP4 matrices."""

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxattn.core import checks, fp8, rules
from jaxattn.quant import e2m1, layouts, routes
from jaxattn.quant.common import E8M0, F32, FLOATS, U8, compiled, multiple, multiplier, one_of, same_size

if TYPE_CHECKING:
    from jaxattn.backends.target import Gpu

# The last three are FlashInfer's kernels. Here they say how the operands were prepared, and otherwise mean "auto".
_BACKENDS = ("auto", "xla", *routes.KERNEL_BACKENDS, "cutlass", "cudnn", "trtllm")


def mm_fp4(
    a: jax.Array,
    b: jax.Array,
    a_descale: jax.Array,
    b_descale: jax.Array,
    alpha: checks.Floats | None = None,
    out_dtype: DTypeLike = jnp.bfloat16,
    block_size: int = 16,
    use_8x4_sf_layout: bool = False,
    backend: str = "auto",
) -> jax.Array:
    """`alpha * (a @ b)` on the decoded operands, in NVFP4 or MXFP4.

    Args:
        a: The input's codes, `[m, k / 2]`.
        b: The transpose of the weight's codes, `[k / 2, n]`.
        a_descale: The scales of `a`, as the quantiser returned them or flat.
        b_descale: The transpose of the weight's `"128x4"` scales, or those scales flat.
        alpha: A float32 scalar, by default 1. For NVFP4 it is the reciprocal of the product of the two global scales.
        out_dtype: The result's dtype.
        block_size: It is 16 for NVFP4, and 32 for MXFP4.
        use_8x4_sf_layout: Whether `a_descale` is in the `"8x4"` layout instead of `"128x4"`.
        backend: `"auto"`, `"xla"`, `"triton"` or `"triton-interpret"`. FlashInfer's `"cutlass"`, `"cudnn"` and
            `"trtllm"` mean `"auto"`, but with `"trtllm"` the weight must have been quantised with `do_shuffle`.

    Returns:
        The product, `[m, n]`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxattn import quant
        >>> codes, scales = quant.mxfp4_quantize(jnp.ones((1, 32)))
        >>> quant.mm_fp4(codes, codes.T, scales, scales.T, block_size=32).tolist()
        [[32.0]]
    """
    a, b = checks.tensor("a", a, "m, k / 2", [U8]), checks.tensor("b", b, "k / 2, n", [U8])
    same_size("b", b, 0, "a", a, 1)
    block = checks.static_int("block_size", block_size, minimum=0)
    if block not in (e2m1.NV_BLOCK, e2m1.MX_BLOCK):
        raise ValueError(f"block_size must be 16 (NVFP4) or 32 (MXFP4), got {block}")
    multiple("a", a.shape, 1, block // 2)
    layout = "8x4" if rules.flag("use_8x4_sf_layout", use_8x4_sf_layout) else "128x4"
    a_scales = layouts.scale_bytes("a_descale", a_descale, a.shape, block, layout)
    b_scales = layouts.scale_bytes("b_descale", b_descale, b.shape[::-1], block, "128x4", transposed=True)
    if one_of("backend", backend, _BACKENDS) == "trtllm":
        multiple('b, with backend="trtllm",', b.shape, 1, 32)
    return _product(a, b.T, a_scales, b_scales, alpha, out_dtype, block, layout, backend)


def scaled_fp4_mm(
    a: jax.Array,
    b: jax.Array,
    block_scale_a: jax.Array,
    block_scale_b: jax.Array,
    alpha: checks.Floats,
    out_dtype: DTypeLike = jnp.bfloat16,
    backend: str = "auto",
) -> jax.Array:
    """`alpha * (a @ b.T)` on NVFP4 operands, just as `nvfp4_quantize` returns them.

    Args:
        a: The input's codes, `[m, k / 2]`.
        b: The weight's codes, `[n, k / 2]`.
        block_scale_a: The scales of `a`, in the `"128x4"` layout. They may be flat.
        block_scale_b: The scales of `b`, likewise.
        alpha: The reciprocal of the product of the two global scales, as a float32 scalar.
        out_dtype: The result's dtype.
        backend: It is as in `mm_fp4`. With `"trtllm"` the weight is shuffled, and if `m <= 32` the scales of `a` are in
            the `"8x4"` layout.

    Returns:
        The product, `[m, n]`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxattn import quant
        >>> codes, scales = quant.nvfp4_quantize(jnp.ones((1, 16)), 6.0)
        >>> quant.scaled_fp4_mm(codes, codes, scales, scales, alpha=1 / 36).tolist()
        [[16.0]]
    """
    a, b = checks.tensor("a", a, "m, k / 2", [U8]), checks.tensor("b", b, "n, k / 2", [U8])
    same_size("b", b, 1, "a", a, 1)
    multiple("a", a.shape, 1, e2m1.NV_BLOCK // 2)
    if one_of("backend", backend, _BACKENDS) == "trtllm":
        multiple('b, with backend="trtllm",', b.shape, 0, 32)
    layout = "8x4" if backend == "trtllm" and len(a) <= 32 else "128x4"
    a_scales = layouts.scale_bytes("block_scale_a", block_scale_a, a.shape, e2m1.NV_BLOCK, layout)
    b_scales = layouts.scale_bytes("block_scale_b", block_scale_b, b.shape, e2m1.NV_BLOCK, "128x4")
    return _product(a, b, a_scales, b_scales, alpha, out_dtype, e2m1.NV_BLOCK, layout, backend)


def _product(
    a: jax.Array,
    b: jax.Array,
    a_scales: jax.Array,
    b_scales: jax.Array,
    alpha: checks.Floats | None,
    out_dtype: DTypeLike,
    block: int,
    layout: str,
    backend: str,
) -> jax.Array:
    alpha = multiplier("alpha", 1.0 if alpha is None else alpha)
    dtype = checks.dtype_among("out_dtype", out_dtype, FLOATS)
    route = routes.choose(backend, b, _xla_fuses)
    shuffled = backend == "trtllm"
    return _multiply(
        a, b, a_scales, b_scales, alpha, dtype=dtype, block=block, layout=layout, shuffled=shuffled, route=route
    )


def _xla_fuses(gpu: "Gpu") -> bool:
    """Whether XLA compiles `lax.scaled_dot` to one kernel that reads the packed codes."""
    return jax.__version_info__ >= (0, 12, 1) and gpu.capability in (90, 100)


@compiled
@routes.portable
def _multiply(
    a: jax.Array,
    b: jax.Array,
    a_scales: jax.Array,
    b_scales: jax.Array,
    alpha: jax.Array,
    *,
    dtype: np.dtype,
    block: int,
    layout: str,
    shuffled: bool,
    route: routes.Route,
) -> jax.Array:
    (m, width), n = a.shape, len(b)
    if not a.size or not b.size:
        return jnp.zeros((m, n), dtype)
    blocks = 2 * width // block
    if route.kernel:
        from jaxattn.quant import launches  # Triton is optional

        if layout != "128x4":
            a_scales = layouts.swizzle(layouts.unswizzle(a_scales, m, blocks, layout), "128x4")
        out = launches.fp4(a, b, a_scales, b_scales, alpha, block, dtype, route.gpu)
    else:
        a_scales = layouts.unswizzle(a_scales, m, blocks, layout)
        b_scales = layouts.unswizzle(b_scales, n, blocks, "128x4")
        if route.gpu and _xla_fuses(route.gpu):
            sums = scaled_dot(a, b, a_scales, b_scales, block)
        else:
            sums = route.dot(e2m1.decode(a, a_scales, block), e2m1.decode(b, b_scales, block))
        out = (sums * alpha).astype(dtype)
    # Shuffled rows of the weight give shuffled columns of the result, which is much the cheaper to put back.
    return layouts.shuffle(out, 1, undo=True) if shuffled else out


def scaled_dot(a: jax.Array, b: jax.Array, a_scales: jax.Array, b_scales: jax.Array, block: int) -> jax.Array:
    """`a @ b.T` in float32 through XLA's own fp4 types, for linear scales."""
    lhs = lax.bitcast_convert_type(a, jnp.float4_e2m1fn).reshape(len(a), -1)
    rhs = lax.bitcast_convert_type(b, jnp.float4_e2m1fn).reshape(len(b), -1)
    kind = fp8.E4M3 if block == e2m1.NV_BLOCK else E8M0
    return lax.scaled_dot(
        lhs,
        rhs,
        lhs_scale=lax.bitcast_convert_type(a_scales, kind),
        rhs_scale=lax.bitcast_convert_type(b_scales, kind),
        dimension_numbers=(((1,), (1,)), ((), ())),
        preferred_element_type=F32,
    )
