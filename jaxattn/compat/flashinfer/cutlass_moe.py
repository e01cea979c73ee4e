"""FlashInfer's CUTLASS call for a layer of experts, which is given the picks."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn import moe
from jaxattn.compat.common import only_defaults, parse_dtype
from jaxattn.compat.flashinfer import moe_operands as operands
from jaxattn.compat.flashinfer.moe_enums import ActivationType, meaning
from jaxattn.core import checks, fp8, rules
from jaxattn.moe import QuantizedWeights
from jaxattn.moe.layer import Activation
from jaxattn.quant import e2m1
from jaxattn.quant.common import BF16, FLOATS, U8

type _Weights = jax.Array | QuantizedWeights

_ACTIVATIONS: dict[ActivationType, Activation] = {
    ActivationType.Swiglu: "swiglu",
    ActivationType.Geglu: "geglu",
    ActivationType.SwigluBias: "swiglu",
    ActivationType.Relu2: "relu2",
    ActivationType.GegluTanh: "geglu_tanh",
}


@only_defaults(
    "cluster_size cluster_rank use_w4_group_scaling min_latency_mode use_packed_weights use_wfp4afp8_humming "
    "clamped_relu2_limit situ_beta situ_linear_beta backend nvfp4_4over6"
)
def cutlass_fused_moe(
    input: Any,
    token_selected_experts: Any,
    token_final_scales: Any,
    fc1_expert_weights: Any,
    fc2_expert_weights: Any,
    output_dtype: Any,
    quant_scales: Any,
    fc1_expert_biases: Any = None,
    fc2_expert_biases: Any = None,
    input_sf: Any = None,
    swiglu_alpha: Any = None,
    swiglu_beta: Any = None,
    swiglu_limit: Any = None,
    tp_size: int = 1,
    tp_rank: int = 0,
    ep_size: int = 1,
    ep_rank: int = 0,
    cluster_size: int = 1,
    cluster_rank: int = 0,
    output: Any = None,
    enable_alltoall: bool = False,
    use_deepseek_fp8_block_scale: bool = False,
    use_w4_group_scaling: bool = False,
    use_mxfp8_act_scaling: bool = False,
    min_latency_mode: bool = False,
    use_packed_weights: bool = False,
    use_wfp4afp8_humming: bool = False,
    tune_max_num_tokens: int = 8192,
    enable_pdl: bool | None = None,
    activation_type: int = ActivationType.Swiglu,
    swizzled_input_sf: bool = True,
    use_fused_finalize: bool | None = None,
    profile_ids: Any = None,
    workspace_buffer: Any = None,
    *,
    clamped_relu2_limit: Any = None,
    situ_beta: Any = None,
    situ_linear_beta: Any = None,
    backend: str = "cutlass",
    nvfp4_4over6: Any = None,
) -> list[jax.Array]:
    """Send each token through those of its picks that this rank holds, and add up their results by weight.

    Let `s1` and `s2` be the scales of the two weights, and `a1` and `a2` those of the two products' inputs. All
    multiply on the way out, and each term below is a number or `[E]`. `b1` and `b2` are the weights' block scales.

    | Weights | `input` | `quant_scales` |
    |---|---|---|
    | Floats | The same dtype | `[]` |
    | e4m3 | e4m3 | `[s1 * a1, 1 / a2, s2 * a2, a1]` |
    | e4m3, with `use_deepseek_fp8_block_scale` | Floats | `[b1, b2]`, in float32 for blocks of 128 by 128 |
    | NVFP4 | Floats, or NVFP4 with `input_sf` | `[1 / a1, b1, s1 * a1, 1 / a2, b2, s2 * a2]` |
    | MXFP4 | e4m3 | `[b1, s1 * a1, 1 / a2, b2, s2 * a2]` |
    | MXFP4, with `use_mxfp8_act_scaling` | MXFP8 with `input_sf` | `[b1, _, b2, _]` |

    fp4 block scales are a 128x4 buffer for each expert, as uint8, fp8 or int32. Nothing is rounded to fp8 or fp4 here,
    so `a2` cancels, and so does `a1` for an input of floats. As in FlashInfer's kernels, a `_` is not read.

    These are accepted and not needed: `enable_alltoall`, `tune_max_num_tokens`, `enable_pdl`, `use_fused_finalize`,
    `profile_ids` and `workspace_buffer`. Any other argument that is not listed below is refused unless it is at its
    default.

    Args:
        input: The tokens, `[T, H]`, or NVFP4 codes as uint8 `[T, H / 2]`.
        token_selected_experts: The picks, as ids among all ranks' experts, `[T, k]`.
        token_final_scales: The picks' weights, `[T, k]`. None stands for ones.
        fc1_expert_weights: The up projections and **then** the gates, `[E, 2I, H]`, or `[E, I, H]` for `Relu2`. fp4
            codes are uint8, with half as many columns. FlashInfer's int64 view is taken from NumPy, but not under
            `jax.jit`, unless JAX has 64-bit types enabled.
        fc2_expert_weights: The down projections, `[E, H, I]`.
        output_dtype: bfloat16, float16 or float32.
        quant_scales: A list, as in the table.
        fc1_expert_biases: What is added to the first product once it is scaled, `[E, 2I]`.
        fc2_expert_biases: What is added to the second, `[E, H]`, if `tp_rank` is 0.
        input_sf: The block scales of an NVFP4 or MXFP8 input.
        swiglu_alpha: `alpha` in `g * sigmoid(alpha * g) * (u + beta)`, `[E]`.
        swiglu_beta: `beta` there, `[E]`.
        swiglu_limit: What `g` is first clamped to from above, and `u` from both sides, `[E]`.
        tp_size: The number of ranks that divide `I`. The caller adds up their results.
        tp_rank: This one's place among those. It may be traced.
        ep_size: The number of ranks that divide the experts. The caller adds up their results.
        ep_rank: This one holds the experts from `ep_rank * E` on. It may be traced.
        output: An array like the result, which is checked and not written to.
        use_deepseek_fp8_block_scale: See the table.
        use_mxfp8_act_scaling: See the table.
        activation_type: `Swiglu`, `SwigluBias`, which is the same, `Geglu`, `GegluTanh` or `Relu2`.
        swizzled_input_sf: Whether `input_sf` is in the 128x4 layout, and not the linear one.

    Returns:
        A list of the result, `[T, H]`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxattn.compat import flashinfer
        >>> x = jnp.array([[1.0, 2.0]])
        >>> w1 = jnp.array([[[1.0, 0.0], [0.0, 1.0]], [[0.0, 2.0], [1.0, 0.0]]])
        >>> w2 = jnp.array([[[1.0], [2.0]], [[-1.0], [1.0]]])
        >>> flashinfer.cutlass_fused_moe(x, [[0, 1]], [[0.75, 0.25]], w1, w2, "bfloat16", [])[0].tolist()
        [[0.58984375, 3.375]]
    """
    activation = meaning("activation_type", activation_type, _ACTIVATIONS)
    dtype = checks.dtype_among("output_dtype", parse_dtype("output_dtype", output_dtype), FLOATS)
    given = checks.tensor("input", input, "T, H", (*FLOATS, fp8.E4M3, U8))
    mxfp8 = rules.flag("use_mxfp8_act_scaling", use_mxfp8_act_scaling)
    x = _tokens(given, input_sf, mxfp8, "128x4" if rules.flag("swizzled_input_sf", swizzled_input_sf) else "linear")
    w1, w2 = _matrices(fc1_expert_weights, fc2_expert_weights, x.shape[1], gated=activation != "relu2")
    count, rows, _ = w1.shape
    by_block = rules.flag("use_deepseek_fp8_block_scale", use_deepseek_fp8_block_scale)
    w_in, w_out = _with_scales(w1, w2, quant_scales, given.dtype, by_block=by_block, mxfp8=mxfp8)

    ids = checks.indices("token_selected_experts", token_selected_experts, 2)
    if len(ids) != len(x):
        raise ValueError(f"token_selected_experts must have a row for each of the {len(x)} tokens, got {ids.shape}")
    weights = np.ones(ids.shape, np.float32) if token_final_scales is None else token_final_scales
    if not (isinstance(weights, jax.Array) and weights.shape == ids.shape):
        weights = checks.floats("token_final_scales", weights, [ids.shape])
    bias_out = operands.bias("fc2_expert_biases", fc2_expert_biases, count, x.shape[1])
    adds_bias = _rank("tp_rank", tp_rank, "tp_size", tp_size) == 0
    operands.check_output(output, x.shape, dtype)
    settings = swiglu_alpha, swiglu_beta, swiglu_limit
    result = moe.experts(
        x,
        w_in,
        w_out,
        ids,
        weights,
        activation=activation,
        order="gate_up" if activation == "relu2" else "up_gate",
        bias_in=operands.bias("fc1_expert_biases", fc1_expert_biases, count, rows),
        bias_out=None if bias_out is None else jnp.where(adds_bias, bias_out, 0),
        first_expert=_rank("ep_rank", ep_rank, "ep_size", ep_size) * count,
        out_dtype=dtype,
        **operands.swiglu_settings("swiglu_alpha swiglu_beta swiglu_limit", settings, activation, count),
    )
    return [result]


def _rank(name: str, rank: Any, size_name: str, size: int) -> int | jax.Array:
    size = checks.static_int(size_name, size, minimum=1)
    if checks.is_traced(rank):
        return checks.indices(name, rank, 0)
    if (number := checks.static_int(name, rank, minimum=0)) >= size:
        raise ValueError(f"{name} must be below {size_name}, which is {size}; got {number}")
    return number


def _tokens(x: jax.Array, input_sf: Any, mxfp8: bool, layout: str) -> jax.Array:
    """The input as floats, without its scale `a1`."""
    if mxfp8 and x.dtype != fp8.E4M3:
        raise TypeError(f"input must be float8_e4m3fn with use_mxfp8_act_scaling, got {x.dtype}")
    if mxfp8 or x.dtype == U8:
        return operands.block_scaled_input("input", x, "input_sf", input_sf, layout)
    if input_sf is not None:
        raise ValueError(f"input_sf is for an NVFP4 input, or for use_mxfp8_act_scaling; but input is {x.dtype}")
    return x.astype(BF16) if x.dtype == fp8.E4M3 else x


def _matrices(w1: Any, w2: Any, hidden: int, *, gated: bool) -> tuple[jax.Array, jax.Array]:
    packed = np.issubdtype(getattr(w1, "dtype", float), np.integer)
    if packed:
        w1, w2 = operands.packed_codes("fc1_expert_weights", w1), operands.packed_codes("fc2_expert_weights", w2)
    per_element, halved = (2, " / 2") if packed else (1, "")
    axes = f"E, {'2I' if gated else 'I'}, H{halved}"
    w1 = checks.tensor("fc1_expert_weights", w1, axes, (*FLOATS, fp8.E4M3, U8))
    count, rows, columns = w1.shape
    if columns * per_element != hidden or (gated and rows % 2):
        raise ValueError(f"fc1_expert_weights must be [{axes}], with the H of input, {hidden}; got {w1.shape}")
    shape = count, hidden, (rows // 2 if gated else rows) // per_element
    return w1, operands.shaped("fc2_expert_weights", w2, f"E, H, I{halved}", shape, [w1.dtype])


def _with_scales(
    w1: jax.Array, w2: jax.Array, quant_scales: Any, input_dtype: np.dtype, *, by_block: bool, mxfp8: bool
) -> tuple[_Weights, _Weights]:
    """As in FlashInfer, the dtypes and the two flags say what `quant_scales` holds."""
    if not isinstance(quant_scales, list | tuple | None):
        raise TypeError(f"quant_scales must be a list, got {type(quant_scales).__name__}")
    scales = quant_scales or []

    def expect(kind: str, length: int, inputs: tuple[np.dtype, ...]) -> None:
        checks.dtype_among(f"with {kind}, input.dtype", input_dtype, inputs)
        if len(scales) != length:
            raise ValueError(f"quant_scales must have {length} entries for {kind}, got {len(scales)}")

    def factor(index: int) -> jax.Array:
        return operands.per_expert(f"quant_scales[{index}]", scales[index], len(w1))

    def fp4(codes: jax.Array, index: int, block: int, scale: jax.Array | float) -> QuantizedWeights:
        return operands.fp4_weights(f"quant_scales[{index}]", codes, scales[index], block, scale)

    if mxfp8 and w1.dtype != U8:
        raise NotImplementedError(f"jaxattn implements use_mxfp8_act_scaling only for MXFP4 weights, got {w1.dtype}")
    if by_block:
        checks.dtype_among("with use_deepseek_fp8_block_scale, fc1_expert_weights.dtype", w1.dtype, [fp8.E4M3])
        expect("use_deepseek_fp8_block_scale", 2, FLOATS)
        first = operands.fp8_block_weights("quant_scales[0]", w1, scales[0])
        return first, operands.fp8_block_weights("quant_scales[1]", w2, scales[1])
    if w1.dtype == fp8.E4M3:
        expect("fp8 weights that have no block scales", 4, (fp8.E4M3,))
        return QuantizedWeights.fp8(w1, factor(0)), QuantizedWeights.fp8(w2, factor(1) * factor(2))
    if w1.dtype != U8:
        expect(f"{w1.dtype} weights", 0, (w1.dtype,))
        return w1, w2
    if mxfp8:
        expect("MXFP4 weights and an MXFP8 input", 4, (fp8.E4M3,))
        return fp4(w1, 0, e2m1.MX_BLOCK, 1.0), fp4(w2, 2, e2m1.MX_BLOCK, 1.0)
    if input_dtype == fp8.E4M3:
        expect("MXFP4 weights and an fp8 input", 5, (fp8.E4M3,))
        return fp4(w1, 0, e2m1.MX_BLOCK, factor(1)), fp4(w2, 3, e2m1.MX_BLOCK, factor(2) * factor(4))
    expect("NVFP4 weights", 6, (*FLOATS, U8))
    scale = factor(2) if input_dtype == U8 else factor(0) * factor(2)  # codes have been divided by a1 already
    return fp4(w1, 1, e2m1.NV_BLOCK, scale), fp4(w2, 4, e2m1.NV_BLOCK, factor(3) * factor(5))
