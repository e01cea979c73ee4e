"""`flashinfer.gemm`, of which there is the masked grouped product."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn import moe
from jaxattn.compat.common import only_defaults, parse_dtype
from jaxattn.compat.flashinfer import moe_operands as operands
from jaxattn.compat.flashinfer.results import narrow
from jaxattn.core import checks, fp8
from jaxattn.moe import QuantizedWeights
from jaxattn.quant import layouts
from jaxattn.quant.common import E8M0, F32, FLOATS, U8, multiple

__all__ = ["grouped_gemm_nt_masked"]

# The dtype in which the values arrive, by `ab_dtype`, `sf_dtype` and `sf_vec_size`.
_FORMATS = {
    ("float4_e2m1fn", "float8_e4m3fn", 16): U8,
    ("float4_e2m1fn", "float8_e8m0fnu", 32): U8,
    ("float8_e4m3fn", "float8_e8m0fnu", 32): fp8.E4M3,
}
_NO_LIMIT = float(np.finfo(np.float32).max)


@only_defaults(
    "topk_weights idx_src_info rank_src_info out_ptrs num_ranks dst_signals barrier_flag_local barrier_flag_multicast "
    "is_combine_fusion is_swap_ab activation_type swiglu_alpha swiglu_beta swiglu_limit alpha_up a_per_token_scale "
    "out_scale out_global_scale nvfp4_4over6"
)
def grouped_gemm_nt_masked(
    lhs: tuple[Any, Any],
    rhs: tuple[Any, Any],
    out: Any,
    masked_m: Any,
    *,
    ab_dtype: str,
    sf_dtype: str,
    c_dtype: str,
    sf_vec_size: int,
    topk_weights: Any = None,
    idx_src_info: Any = None,
    rank_src_info: Any = None,
    out_ptrs: Any = None,
    num_ranks: int = 0,
    dst_signals: Any = None,
    sm_count: int | None = None,
    barrier_flag_local: Any = None,
    barrier_flag_multicast: Any = None,
    is_combine_fusion: bool = False,
    is_swap_ab: bool = False,
    activation_type: int | None = None,
    swiglu_alpha: float = 1.0,
    swiglu_beta: float = 0.0,
    swiglu_limit: float = _NO_LIMIT,
    alpha_up: Any = None,
    a_per_token_scale: Any = None,
    out_scale: Any = None,
    out_global_scale: Any = None,
    nvfp4_4over6: Any = None,
    **kwargs: Any,
) -> jax.Array:
    """Multiply the first `masked_m[i]` rows of each of `l` groups by the transpose of that group's matrix.

    The groups are the **last** axis. In Torch that is a view of an array that has them first, and JAX has no views. So
    store the groups first and transpose inside `jax.jit`, where that cancels ours. Otherwise each call copies `B`.

    `sm_count`, `mma_tiler_mn`, `cluster_shape_mn` and `alpha_dtype` are accepted and not needed. Any other argument
    that is not listed below is refused unless it is at its default.

    Args:
        lhs: The rows `A`, as e4m3 `[m, k, l]` or fp4 codes in uint8 `[m, k / 2, l]`, and their scales. Those are a
            128x4 buffer for each group, as bytes `[32, 4, ceil(m / 128), 4, ceil(k / (4 * sf_vec_size)), l]`.
        rhs: The matrices `B` and their scales, likewise with `n` rows.
        out: An array like the result, which is checked and not written to, or None.
        masked_m: The number of real rows in each group, `[l]`, from 0 to `m`. Traced numbers are clamped to that.
        ab_dtype: `"float4_e2m1fn"` or `"float8_e4m3fn"`.
        sf_dtype: `"float8_e4m3fn"` for NVFP4, or `"float8_e8m0fnu"` for MXFP4 and MXFP8.
        c_dtype: The result's dtype: bfloat16, float16, float32 or fp8, which saturates.
        sf_vec_size: 16 for NVFP4, and otherwise 32.
        **kwargs: `alpha`, a factor for each group, `[l]` or `[1, 1, l]`.

    Returns:
        The products, `[m, n, l]`, with zeros from row `masked_m[i]` on.
    """
    if unknown := kwargs.keys() - {"alpha", "alpha_dtype", "mma_tiler_mn", "cluster_shape_mn"}:
        raise TypeError(f"grouped_gemm_nt_masked got an unexpected keyword argument {min(unknown)!r}")
    if (given := (ab_dtype, sf_dtype, sf_vec_size)) not in _FORMATS:
        wanted = ", ".join(map(str, _FORMATS))
        raise NotImplementedError(f"jaxattn implements (ab_dtype, sf_dtype, sf_vec_size) of {wanted}; got {given}")
    if c_dtype == "float4_e2m1fn":
        raise NotImplementedError("jaxattn does not implement c_dtype='float4_e2m1fn'; quantise a bfloat16 result")
    dtype = checks.dtype_among("c_dtype", parse_dtype("c_dtype", c_dtype), (*FLOATS, *fp8.FORMATS))
    a, a_scales = _groups_first("lhs", lhs, _FORMATS[given], sf_vec_size)
    b, b_scales = _groups_first("rhs", rhs, _FORMATS[given], sf_vec_size)
    (count, m, _), n = a.shape, b.shape[1]
    if (len(b), b.shape[2]) != (count, a.shape[2]):
        raise ValueError(f"lhs[0] and rhs[0] must agree in k and l, got shapes {lhs[0].shape} and {rhs[0].shape}")
    if out is not None:
        operands.shaped("out", out, "m, n, l", (m, n, count), [dtype])
    sizes = _sizes(masked_m, count, m)
    alpha = 1.0 if kwargs.get("alpha") is None else kwargs["alpha"]
    if getattr(alpha, "shape", None) == (1, 1, count):
        alpha = jnp.ravel(alpha)
    alpha = operands.per_expert("alpha", alpha, count)
    if b.dtype == U8:
        w = operands.fp4_weights("rhs[1]", b, b_scales, sf_vec_size, alpha)
    else:
        linear = layouts.unswizzle(b_scales, n, b.shape[2] // sf_vec_size, "128x4")
        w = QuantizedWeights.fp8(b, alpha, block_scales=operands.powers_of_two(linear), block=(1, sf_vec_size))
    x = operands.decode_blocks(a, a_scales, block=sf_vec_size, layout="128x4")
    return _multiply(x, w, sizes, dtype)


def _multiply(x: jax.Array, w: QuantizedWeights, sizes: jax.Array, dtype: np.dtype) -> jax.Array:
    """Close up the real rows of `x [l, m, k]`, so that the others cost nothing, and spread the results out again."""
    count, m, k = x.shape
    rows = jnp.arange(m, dtype=jnp.int32)[None]
    places = jnp.where(rows < sizes[:, None], (jnp.cumsum(sizes) - sizes)[:, None] + rows, count * m)
    packed = jnp.zeros((count * m, k), x.dtype).at[places].set(x, mode="drop")
    products = moe.grouped_matmul(packed, w, sizes, transposed=True, out_dtype=dtype if dtype in FLOATS else F32)
    return narrow(products.at[places].get(mode="fill", fill_value=0), dtype).transpose(1, 2, 0)


def _groups_first(name: str, pair: Any, dtype: np.dtype, block: int) -> tuple[jax.Array, jax.Array]:
    """The values, `[l, rows, _]`, and the bytes of their scales, `[l, padded rows, padded blocks]`."""
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise TypeError(f"{name} must be a pair of values and scales, got {type(pair).__name__}")
    per_element = 2 if dtype == U8 else 1
    values = checks.tensor(f"{name}[0]", pair[0], "rows, k, l", [dtype])
    multiple(f"{name}[0]", values.shape, 1, block // per_element)
    rows, columns, count = values.shape
    height, width = layouts.buffer_shape(rows, columns * per_element // block, "128x4")
    axes, shape = "32, 4, row tiles, 4, column tiles, l", (32, 4, height // 128, 4, width // 4, count)
    scales = operands.shaped(f"{name}[1]", pair[1], axes, shape, (U8, fp8.E4M3, E8M0)).view(U8)
    return values.transpose(2, 0, 1), scales.transpose(5, 2, 4, 0, 1, 3).reshape(count, height, width)


def _sizes(masked_m: Any, count: int, m: int) -> jax.Array:
    def check(sizes: np.ndarray) -> None:
        if ((sizes < 0) | (sizes > m)).any():
            raise ValueError(f"masked_m must be from 0 to the {m} rows of a group, got {sizes.tolist()}")

    sizes = checks.indices("masked_m", masked_m, 1)
    if len(sizes) != count:
        raise ValueError(f"masked_m must have a number for each of the {count} groups, got {len(sizes)}")
    if not checks.is_traced(sizes) or checks.checking():
        checks.on_host(check, sizes)
    return jnp.clip(sizes, 0, m)
