"""The public products, which check their arguments and choose what runs them."""

import functools
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxattn.backends.registry import BackendName
from jaxattn.core import checks, placement, rules
from jaxattn.moe import parallel, runners
from jaxattn.moe.layer import Activation, ExpertLayer, RowOrder
from jaxattn.moe.matrices import Matrices
from jaxattn.moe.parallel import ExpertSharding
from jaxattn.moe.quantized import QuantizedWeights, check_shapes
from jaxattn.quant.common import BF16, F16, F32, FLOATS, one_of


def experts(
    x: jax.Array,
    w_in: jax.Array | QuantizedWeights,
    w_out: jax.Array | QuantizedWeights,
    ids: checks.Indices,
    weights: checks.Floats,
    *,
    activation: Activation = "swiglu",
    order: RowOrder = "gate_up",
    bias_in: jax.Array | None = None,
    bias_out: jax.Array | None = None,
    alpha: checks.Floats | None = None,
    beta: checks.Floats | None = None,
    limit: checks.Floats | None = None,
    weigh_input: bool = False,
    first_expert: int | jax.Array = 0,
    sharding: ExpertSharding | None = None,
    out_dtype: DTypeLike | None = None,
    backend: BackendName = "auto",
) -> jax.Array:
    """Send each token through the experts that it picked, and add up their results by weight.

    An id outside the experts, such as -1 for padding, adds nothing. An expert that nobody picks is never read.

    Args:
        x: The tokens, `[T, H]`, in bfloat16, float16 or float32. With plain weights it has their dtype, or is float32.
        w_in: The gate and up projections, `[E, 2I, H]`. For `"relu2"` there is no gate, so it is `[E, I, H]`.
        w_out: The down projections, `[E, H, I]`.
        ids: The experts that each token picked, `[T, k]`, as `route` gives them.
        weights: The weight of each pick, `[T, k]`.
        activation: With the gate `g` and the up projection `u`, `"swiglu"` is `g * sigmoid(alpha * g) * (u + beta)` and
            `"geglu"` is `gelu(g) * u`. `"geglu_tanh"` approximates that by a tanh, and `"relu2"` is `max(u, 0) ** 2`.
        order: The order of the rows of `w_in`. `"gate_up"` has the gate's first, and `"up_gate"` is FlashInfer's.
            `"gate_up_interleaved"`, which is gpt-oss', and `"up_gate_interleaved"` alternate them.
        bias_in: What is added to the first product, `[E, 2I]`, in the order of the rows of `w_in`.
        bias_out: What is added to the second, `[E, H]`, before it is weighed.
        alpha: SwiGLU's slope, as a number or `[E]`. It is 1 by default, and 1.702 in gpt-oss.
        beta: SwiGLU's offset, likewise. It is 0 by default, and 1 in gpt-oss.
        limit: SwiGLU first clamps `g` to at most this, and `u` to within it of 0. It is a number or `[E]`.
        weigh_input: Whether a weight multiplies the expert's input instead of its result, as in Llama 4.
        first_expert: The id of `w_in[0]`, if these are only some of the experts. It may be traced.
        sharding: How the experts and the tokens are divided among devices.
        out_dtype: The result's dtype, which is that of `x` by default. Sums are in float32.
        backend: `"auto"`, `"triton"`, `"cpu"`, `"xla"` or `"triton-interpret"`.

    Returns:
        The result, `[T, H]`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxattn import moe
        >>> x = jnp.array([[1.0, 2.0]])
        >>> w_in = jnp.array([[[0.0, 1.0], [1.0, 0.0]], [[1.0, 0.0], [0.0, 2.0]]])
        >>> w_out = jnp.array([[[1.0], [2.0]], [[-1.0], [1.0]]])
        >>> [round(y, 3) for y in moe.experts(x, w_in, w_out, [[0, 1]], [[0.75, 0.25]])[0].tolist()]
        [0.59, 3.373]
    """
    x = checks.tensor("x", x, "T, H", FLOATS)
    one_of("activation", activation, get_args(Activation.__value__))
    one_of("order", order, get_args(RowOrder.__value__))
    first, second = _matrices("w_in", w_in, "E, 2I, H", x), _matrices("w_out", w_out, "E, H, I", x)
    _check_sizes(x, first, second, gated=activation != "relu2")
    if activation == "relu2" and order != "gate_up":
        raise ValueError(f"order={order!r} is for an activation with a gate, and 'relu2' has none")
    if order.endswith("interleaved") and first.scale is not None and first.scale.shape[1] not in (1, first.shape[1]):
        raise ValueError(
            f"with order={order!r} a run of rows mixes the gate and the up projection, so w_in.scale must be for each "
            f"expert or for each row; got shape {first.scale.shape}"
        )
    ids, weights = _picks(ids, weights, len(x))
    dtype = _out_dtype(out_dtype, x)
    layer = ExpertLayer(
        w_in=first,
        w_out=second,
        bias_in=_bias("bias_in", bias_in, "w_in", first),
        bias_out=_bias("bias_out", bias_out, "w_out", second),
        alpha=_swiglu_setting("alpha", alpha, activation, first),
        beta=_swiglu_setting("beta", beta, activation, first),
        limit=_swiglu_setting("limit", limit, activation, first, positive=True),
        activation=activation,
        order=order,
        weigh_input=rules.flag("weigh_input", weigh_input),
        part_dtype=BF16 if dtype == x.dtype == BF16 else F32,  # float16 may overflow before a result is weighed
    )
    if checks.is_traced(first_expert) or checks.static_int("first_expert", first_expert, minimum=0):
        ids = jnp.where(ids < 0, -1, ids - checks.indices("first_expert", first_expert, 0))
    if sharding is None:
        _refuse_divided({"w_in": first, "w_out": second}, "pass sharding=moe.ExpertSharding(...)")
        x, ids, weights = placement.replicated((x, ids, weights))
    else:
        checks.instance("sharding", sharding, ExpertSharding)
        parallel.check_fit(sharding, layer.num_experts, len(x))
    runner = runners.choose(backend, sharding.mesh if sharding else first.values)
    return checks.forward_only("moe.experts", functools.partial(_mix, runner, sharding, dtype), layer, x, ids, weights)


def grouped_matmul(
    x: jax.Array,
    w: jax.Array | QuantizedWeights,
    group_sizes: checks.Indices,
    *,
    transposed: bool = False,
    out_dtype: DTypeLike | None = None,
    backend: BackendName = "auto",
) -> jax.Array:
    """Multiply each run of rows by its own matrix, as `jax.lax.ragged_dot` does, at a cost that follows the rows.

    Rows after the last group give 0, and the matrix of an empty group is never read.

    Args:
        x: The rows, sorted by group, `[M, K]`. The rules for its dtype are those of `experts`.
        w: The matrices, `[G, K, N]`.
        group_sizes: The rows in each group, `[G]`. If they are traced, a negative size counts as 0, and the groups end
            with the rows; `JAXATTN_CHECK=1` makes both errors, as they are for known values.
        transposed: Whether `w` is `[G, N, K]`, as quantised weights must be.
        out_dtype: The result's dtype, which is that of `x` by default. Sums are in float32.
        backend: As for `experts`.

    Returns:
        The products, `[M, N]`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxattn import moe
        >>> w = jnp.array([1.0, 10.0, 100.0])[:, None, None] * jnp.eye(2)
        >>> moe.grouped_matmul(jnp.arange(1.0, 9.0).reshape(4, 2), w, [1, 0, 2]).tolist()
        [[1.0, 2.0], [300.0, 400.0], [500.0, 600.0], [0.0, 0.0]]
    """
    x = checks.tensor("x", x, "M, K", FLOATS)
    by_column = not rules.flag("transposed", transposed)
    if by_column and isinstance(w, QuantizedWeights):
        raise ValueError("w is quantised, and so has the shape [G, N, K]; pass transposed=True")
    axes = "G, K, N" if by_column else "G, N, K"
    matrices = _matrices("w", w, axes, x, by_column=by_column)
    count, _, depth = matrices.shape
    if depth != x.shape[1]:
        raise ValueError(f"w must be [{axes}] with the K of x, {x.shape[1]}; got K = {depth}")
    if not checks.is_traced(group_sizes) or checks.checking():
        checks.on_host(functools.partial(check_group_sizes, len(x)), checks.narrowable("group_sizes", group_sizes, 1))
    sizes = checks.indices("group_sizes", group_sizes, 1)
    if len(sizes) != count:
        raise ValueError(f"group_sizes must have a size for each of the {count} matrices of w, got {len(sizes)}")
    _refuse_divided({"w": matrices}, "call it inside jax.shard_map")
    run = functools.partial(_multiply, runners.choose(backend, matrices.values), _out_dtype(out_dtype, x))
    return checks.forward_only("moe.grouped_matmul", run, matrices, *placement.replicated((x, sizes)))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
@checks.numpy_rules
def _mix(
    runner: runners.Runner,
    sharding: ExpertSharding | None,
    dtype: np.dtype,
    layer: ExpertLayer,
    x: jax.Array,
    ids: jax.Array,
    weights: jax.Array,
) -> jax.Array:
    if not (x.size and ids.size and layer.num_experts):
        return jnp.zeros_like(x, dtype)
    if sharding is None:
        return runner.experts(dtype, layer, x, ids, weights)
    return parallel.experts(functools.partial(runner.experts, F32), sharding, dtype, layer, x, ids, weights)


@functools.partial(jax.jit, static_argnums=(0, 1))
@checks.numpy_rules
def _multiply(runner: runners.Runner, dtype: np.dtype, w: Matrices, x: jax.Array, sizes: jax.Array) -> jax.Array:
    rows = len(x)
    if not (x.size and w.values.size):
        return jnp.zeros((rows, w.shape[1]), dtype)
    # A sum that stops at the last row cannot overflow.
    ends = jax.lax.associative_scan(lambda a, b: a + jnp.minimum(b, rows - a), jnp.clip(sizes, 0, rows))
    return runner.grouped_matmul(dtype, w, x, jnp.pad(ends, (1, 0)))


def _matrices(name: str, w: Any, axes: str, x: jax.Array, *, by_column: bool = False) -> Matrices:
    if isinstance(w, QuantizedWeights):
        check_shapes(f"{name}.", w)
        if w.format == "mxfp4" and x.dtype == F16:
            raise TypeError(f"x must be bfloat16 or float32, since float16 cannot hold the MXFP4 weights of {name}")
        matrices: Matrices = w
    else:
        if isinstance(w, jax.Array | np.ndarray) and w.dtype.itemsize == 1:
            raise TypeError(f"{name} is {w.dtype}, which needs its scales; wrap it in a moe.QuantizedWeights")
        matrices = Matrices(checks.tensor(name, w, axes, FLOATS), by_column=by_column)
        if x.dtype not in (w.dtype, F32):
            raise TypeError(f"x must be float32 or have the dtype of {name}, which is {w.dtype}; got {x.dtype}")
    _, rows, columns = matrices.shape
    if rows * columns > rules.INT32_MAX // 2:
        raise ValueError(f"each matrix of {name} must have fewer than 2**30 values, got {rows} by {columns}")
    return matrices


def _check_sizes(x: jax.Array, w_in: Matrices, w_out: Matrices, *, gated: bool) -> None:
    hidden = x.shape[1]
    count, rows, columns = w_in.shape
    if columns != hidden or not rows or (gated and rows % 2):
        axes = "E, 2I, H" if gated else "E, I, H"
        raise ValueError(f"w_in must be [{axes}], with I from 1 and the H of x, {hidden}; got {w_in.shape}")
    wanted = count, hidden, rows // 2 if gated else rows
    if w_out.shape != wanted:
        raise ValueError(f"w_out must be [E, H, I] = {wanted}, for w_in of shape {w_in.shape}; got {w_out.shape}")


def _picks(ids: checks.Indices, weights: Any, num_tokens: int) -> tuple[jax.Array, jax.Array]:
    ids = checks.indices("ids", ids, 2)
    if len(ids) != num_tokens:
        raise ValueError(f"ids must be [T, k], with a row for each of the {num_tokens} tokens of x; got {ids.shape}")
    if not isinstance(weights, jax.Array):
        return ids, checks.floats("weights", weights, [ids.shape])
    if weights.shape != ids.shape:
        raise ValueError(f"weights must have the shape of ids, {ids.shape}; got {weights.shape}")
    return ids, checks.tensor("weights", weights, "T, k", FLOATS)


def _out_dtype(out_dtype: DTypeLike | None, x: jax.Array) -> np.dtype:
    return x.dtype if out_dtype is None else checks.dtype_among("out_dtype", out_dtype, FLOATS)


def _bias(name: str, bias: jax.Array | None, weight_name: str, w: Matrices) -> jax.Array | None:
    if bias is None:
        return None
    bias = checks.tensor(name, bias, "E, rows", FLOATS)
    if bias.shape != w.shape[:2]:
        raise ValueError(f"{name} must have a value for each row of {weight_name}, {w.shape[:2]}; got {bias.shape}")
    return bias


def _swiglu_setting(
    name: str, value: checks.Floats | None, activation: str, w_in: Matrices, *, positive: bool = False
) -> jax.Array | None:
    """`[E]`. A number becomes a constant, which takes no launch to repeat."""
    if value is None:
        return None
    if activation != "swiglu":
        raise ValueError(f"{name} is a setting of 'swiglu', but activation is {activation!r}")
    count = w_in.shape[0]
    if isinstance(value, int | float) and not isinstance(value, bool):
        value = np.full(count, value)
    return jnp.broadcast_to(checks.floats(name, value, [(), (count,)], positive=positive), (count,))


def check_group_sizes(rows: int, sizes: np.ndarray) -> None:
    if (sizes < 0).any():
        raise ValueError(f"group_sizes must not be negative, got {sizes.min()} for group {sizes.argmin()}")
    if (total := sizes.sum(dtype=np.int64)) > rows:
        raise ValueError(f"group_sizes add up to {total}, but x has {rows} rows")


def _refuse_divided(weights: dict[str, Matrices], remedy: str) -> None:
    for name, w in weights.items():
        known = isinstance(w.values, jax.Array) and not checks.is_traced(w.values)
        if placement.is_divided(w.values) or (known and not w.values.is_fully_replicated):
            raise ValueError(f"{name} is divided among devices, and would be gathered; {remedy}")
