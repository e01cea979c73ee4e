"""FlashInfer's rearrangements of one expert's weights for the TRT-LLM calls. `jax.vmap` applies them to all."""

from typing import Any

import jax

from jaxattn.compat.common import check_among
from jaxattn.core import checks, fp8
from jaxattn.quant.common import E8M0, FLOATS, U8, multiple
from jaxattn.quant.layouts import nvfp4_block_scale_interleave, shuffle

_DTYPES = (U8, fp8.E4M3, E8M0, *FLOATS)


def reorder_rows_for_gated_act_gemm(x: Any) -> jax.Array:
    """Alternate the rows of the up projection, which come first, with those of the gate.

    Args:
        x: Values, codes or linear scales, `[2I, K]`. A bias is `[2I, 1]`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxattn.compat import flashinfer
        >>> flashinfer.reorder_rows_for_gated_act_gemm(jnp.arange(6.0)[:, None])[:, 0].tolist()
        [0.0, 3.0, 1.0, 4.0, 2.0, 5.0]
    """
    x = checks.tensor("x", x, "2I, K", _DTYPES)
    multiple("x", x.shape, 0, 2)
    return x.reshape(2, len(x) // 2, x.shape[1]).swapaxes(0, 1).reshape(x.shape)


def shuffle_matrix_a(input_tensor: Any, epilogue_tile_m: int) -> jax.Array:
    """Within each run of `8 * s` rows, move row `r` to `8 * (r % s) + r // s`.

    Args:
        input_tensor: Values or codes, `[N, K]`, in whole runs. A bias is `[N, 1]`.
        epilogue_tile_m: A multiple of 128 gives runs of 32, for the per-tensor and fp4 calls. Any other number, such as
            64, gives runs of 16, for `trtllm_fp8_block_scale_moe`.
    """
    x = checks.tensor("input_tensor", input_tensor, "N, K", _DTYPES)
    run = 16 if checks.static_int("epilogue_tile_m", epilogue_tile_m, minimum=1) % 128 else 32
    multiple("input_tensor", x.shape, 0, run)
    return shuffle(x, 0, run=run)


def shuffle_matrix_sf_a(input_tensor: Any, epilogue_tile_m: int, num_elts_per_sf: int = 16) -> jax.Array:
    """Move linear block scales with their rows, as `shuffle_matrix_a` does, and then into a flat 128x4 buffer.

    Args:
        input_tensor: The scales, as uint8, e4m3 or e8m0 `[N, blocks]`, with `N` a multiple of 128.
        epilogue_tile_m: As for `shuffle_matrix_a`.
        num_elts_per_sf: 16 or 32. The result is the same for both.
    """
    scales = checks.tensor("input_tensor", input_tensor, "N, blocks", (U8, fp8.E4M3, E8M0))
    multiple("input_tensor", scales.shape, 0, 128)
    check_among("num_elts_per_sf", num_elts_per_sf, (16, 32))
    return nvfp4_block_scale_interleave(shuffle_matrix_a(scales, epilogue_tile_m))


def convert_to_block_layout(input_tensor: Any, blockK: int) -> jax.Array:
    """Store a matrix as `[K / blockK, N, blockK]`, which is `WeightLayout.BlockMajorK`.

    Args:
        input_tensor: The matrix, `[N, K]`.
        blockK: The columns in a block, which divide `K`. `trtllm_fp8_block_scale_moe` wants 128.
    """
    x = checks.tensor("input_tensor", input_tensor, "N, K", _DTYPES)
    block = checks.static_int("blockK", blockK, minimum=1)
    multiple("input_tensor", x.shape, 1, block)
    return x.reshape(len(x), x.shape[1] // block, block).swapaxes(0, 1)
