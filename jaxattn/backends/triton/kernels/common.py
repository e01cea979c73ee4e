"""Device functions that the kernels share. Scores and LSEs are in base 2 until they are stored for the caller."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)
NO_MAXIMUM = tl.constexpr(-1e30)  # finite, so that a row which has seen no key never computes inf - inf


@triton.jit
def wait_for_inputs(S: tl.constexpr) -> None:
    """XLA may mark a launch as programmatically dependent, which lets it start early. Otherwise this does nothing."""
    if S.capability >= 90:
        gdc_wait()


@triton.jit
def load_columns(Row: tl.tensor, WIDTH: tl.constexpr) -> tuple:
    """The columns of a table's row, or rows. The compiler drops the loads of those that are not used."""
    columns = ()
    for column in tl.static_range(WIDTH):
        columns += (tl.load(Row + column),)  # type: ignore[assignment]
    return columns


@triton.jit
def column_addresses(Row: tl.tensor, WIDTH: tl.constexpr) -> tuple:
    """For a load that needs a mask or a modifier."""
    addresses = ()
    for column in tl.static_range(WIDTH):
        addresses += (Row + column,)  # type: ignore[assignment]
    return addresses


@triton.jit
def load_row(Table: tl.tensor, index: tl.tensor, WIDTH: tl.constexpr) -> tuple:
    return load_columns(Table + index.to(tl.int64) * WIDTH, WIDTH)


@triton.jit
def store_row(Table: tl.tensor, index: tl.tensor, columns: tl.tuple, mask: tl.tensor) -> None:
    for column in tl.static_range(len(columns)):
        tl.store(Table + index.to(tl.int64) * len(columns) + column, columns[column], mask=mask)


@triton.jit
def larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


@triton.jit
def in_head(mask: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """Widen a mask of rows to the columns that lie inside a head of K, or of V."""
    mask = mask[:, None]
    if HALF.width < HALF.block_width:
        mask = mask & (tl.arange(0, HALF.block_width) < HALF.width)[None, :]
    return mask


@triton.jit
def head_columns(Heads: tl.tensor, index: tl.tensor, PART: tl.constexpr) -> tl.tensor:
    """The addresses of some columns of the heads at `index`, in an array that is seen as `[n, D]`."""
    columns = PART.first + tl.arange(0, PART.block_width)
    return Heads + index.to(tl.int64)[:, None] * PART.head_width + columns[None, :]


@triton.jit
def locate_layer(Layer: tl.tensor, num_layers: tl.tensor, num_pages: tl.tensor, layer_rows: tl.tensor) -> tuple:
    """The layer, its first row in the pool, and how many pages may be followed: none if the layer does not exist."""
    layer = 0
    if Layer is not None:
        layer = tl.load(Layer)
        exists = (layer >= 0) & (layer < num_layers)
        layer = tl.where(exists, layer, 0)
        num_pages = tl.where(exists, num_pages, 0)
    return layer, layer * layer_rows, num_pages


@triton.jit
def query_heads(rows: tl.tensor, kv_head: tl.tensor, S: tl.constexpr) -> tuple:
    """For packed rows of one KV head: the query head, and the index of that head and token in `[T * Hq]`."""
    head = kv_head * S.group + rows % S.group
    return head, (rows // S.group) * (S.kv_heads * S.group) + head


@triton.jit
def store_result(
    Out: tl.tensor,
    Lse: tl.tensor,
    Sinks: tl.tensor,
    weighted: tl.tensor,
    top: tl.tensor,
    total: tl.tensor,
    value_scale: tl.tensor,
    rows: tl.tensor,
    kv_head: tl.tensor,
    valid: tl.tensor,
    S: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    """Finish the softmax of some rows, for the columns `VALUES`: add the sink, divide, and store."""
    head, index = query_heads(rows, kv_head, S)
    if Sinks is not None:
        sink = tl.load(Sinks + head) * LOG2_E
        new_top = tl.maximum(top, sink)
        decay = tl.exp2(top - new_top)
        top, total, value_scale = new_top, total * decay + tl.exp2(sink - new_top), value_scale * decay
    out = weighted * (value_scale / tl.where(total == 0, 1.0, total))[:, None]
    tl.store(head_columns(Out, index, VALUES), out.to(Out.dtype.element_ty), mask=in_head(valid, VALUES))
    if Lse is not None:
        tl.store(Lse + index, (top + tl.log2(total)) * LN_2, mask=valid)
