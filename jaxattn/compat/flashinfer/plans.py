"""What a wrapper's `plan` leaves for its `run`: the requests' lengths and pages, the sizes and the options."""

import dataclasses
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.cache.batch import Batch
from jaxattn.compat.common import parse_dtype
from jaxattn.compat.flashinfer.masks import CustomMask
from jaxattn.compat.flashinfer.scoring import Scoring
from jaxattn.core import checks, fp8, rules
from jaxattn.core.metadata import check_offsets, first_true
from jaxattn.core.pytrees import static_field
from jaxattn.core.rules import check_width, power_of_two
from jaxattn.core.serialisation import exportable

# An engine's buffer of page ids has room for its largest batch at the longest context. A table with a row of that
# length for each request would take gigabytes.
_MAX_PADDED_TABLE = 1 << 22
_MAX_PADDED_INDICES = 1 << 16


@exportable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PlannedTensors:
    """The sizes and dtypes that `run` must be given."""

    num_qo_heads: int = static_field()
    num_kv_heads: int = static_field()
    head_dim: int = static_field()
    page_size: int | None = static_field()  # None for keys that are not paged
    q_dtype: np.dtype = static_field()
    kv_dtype: np.dtype = static_field()
    out_dtype: np.dtype | None = static_field()
    v_sf_swizzled: bool = static_field()
    v_head_dim: int = static_field()

    @classmethod
    def parse(
        cls,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim_qk: int,
        page_size: int | None,
        *,
        head_dim_vo: int | None = None,
        q_data_type: Any,
        kv_data_type: Any,
        o_data_type: Any = None,
        v_sf_swizzled: bool = False,
    ) -> Self:
        head_dim_vo = head_dim_qk if head_dim_vo is None else head_dim_vo
        check_width("head_dim", head_dim_qk)
        check_width("head_dim_vo", head_dim_vo)
        q_dtype = parse_dtype("q_data_type", q_data_type)
        kv_dtype = q_dtype if kv_data_type is None else parse_dtype("kv_data_type", kv_data_type)
        out_dtype = None if o_data_type is None else parse_dtype("o_data_type", o_data_type)
        swizzled = rules.flag("v_sf_swizzled", v_sf_swizzled)
        dtypes = q_dtype, kv_dtype, out_dtype
        return cls(num_qo_heads, num_kv_heads, head_dim_qk, page_size, *dtypes, swizzled, head_dim_vo)

    @property
    def is_nvfp4(self) -> bool:
        return self.kv_dtype == np.uint8

    def check_kv_dtype(self, data: Any, kv_cache_sf: Any) -> None:
        """fp8 may be stored as uint8."""
        if self.is_nvfp4 != (kv_cache_sf is not None):
            raise NotImplementedError(
                "kv_cache_sf goes with NVFP4, whose kv_data_type is uint8, and is implemented for nothing else; "
                f"the plan has {self.kv_dtype}, and kv_cache_sf is {'None' if kv_cache_sf is None else 'given'}"
            )
        for array in jax.tree.leaves(data):
            found = getattr(array, "dtype", self.kv_dtype)
            if found != self.kv_dtype and not (found == np.uint8 and self.kv_dtype in fp8.FORMATS):
                raise ValueError(f"the plan has kv_data_type {self.kv_dtype}, but the keys or values are {found}")

    def check(self, q: Any, num_kv_heads: int, head_dim: int, v_head_dim: int, page_size: int | None) -> None:
        planned = self.num_qo_heads, self.num_kv_heads, self.head_dim, self.page_size
        found = (*q.shape[1:2], num_kv_heads, head_dim, page_size)
        if found != planned or q.dtype != self.q_dtype:
            raise ValueError(
                f"the plan has (heads, KV heads, head size, page size) {planned} and q_data_type {self.q_dtype}, "
                f"but the arguments have {found} and {q.dtype}"
            )
        if v_head_dim != self.v_head_dim:
            raise ValueError(f"the plan has head_dim_vo {self.v_head_dim}, but the values have {v_head_dim} columns")


@exportable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class WrapperPlan:
    requests: Any  # a Batch, or for keys that are not paged, the offsets of the queries and those of the keys
    tensors: PlannedTensors
    scoring: Scoring
    batch_invariant: bool = static_field()
    rows: int | None = static_field(None)  # of q, where the plan fixes them
    max_keys: int | None = static_field(None)  # the length of the copy that ROPE_LLAMA and NVFP4 need
    mask: CustomMask | None = None


class PageLists(NamedTuple):
    """FlashInfer's description of the requests' keys. `seq_lens` and `block_tables` take over from the first three."""

    indptr: Any
    indices: Any
    last_page_len: Any
    seq_lens: Any = None
    block_tables: Any = None
    lengths_name: str = "seq_lens"  # for errors

    @classmethod
    def of_lengths(cls, indptr: Any, indices: Any, kv_len_arr: Any) -> Self:
        return cls(indptr, indices, np.ones(len(kv_len_arr), np.int32), kv_len_arr, lengths_name="kv_len_arr")

    def batch(self, query_starts: Any, page_size: int, buffer_size: int | None) -> Batch:
        """`buffer_size` is the length of a CUDA-graph wrapper's buffer of page ids."""
        width = self._width(buffer_size)
        indices = self._padded_indices(buffer_size)
        listed = Batch.from_csr(query_starts, self.indptr, indices, self.last_page_len, page_size, max_pages=width)
        table, lengths = listed.block_table, listed.seq_lens
        if self.block_tables is not None:
            table = checks.indices("block_tables", self.block_tables, 2)[: listed.num_requests]
        if self.seq_lens is not None:
            given = self.seq_lens.ravel() if hasattr(self.seq_lens, "ravel") else self.seq_lens  # cuDNN's has 4 axes
            lengths = checks.indices(self.lengths_name, given, 1)
        batch = Batch(listed.query_start_loc, lengths, table)
        if self.seq_lens is None or self.block_tables is not None:
            return batch
        # `get_seq_lens` gives a request without pages its last_page_len, which padding may leave at 1.
        room = jnp.diff(checks.indices("indptr", self.indptr, 1)) * page_size
        lengths = jnp.where(room == 0, 0, lengths)
        if not checks.is_traced(lengths) and (request := first_true(np.asarray(lengths > room))) is not None:
            raise ValueError(
                f"request {request}: {self.lengths_name} is {lengths[request]}, but its pages hold {room[request]}"
            )
        return Batch(batch.query_start_loc, jnp.minimum(lengths, room), table)

    def _padded_indices(self, buffer_size: int | None) -> Any:
        """vLLM's list has a new length in most steps, and each length would be a compilation."""
        if checks.is_traced(self.indptr, self.indices) or len(self.indices) == buffer_size:
            return self.indices
        indices = np.asarray(checks.narrowable("indices", self.indices, 1))
        if len(self.indptr):
            check_offsets("indptr", np.asarray(self.indptr), len(indices))
        least = min(buffer_size or 0, _MAX_PADDED_INDICES)
        return np.pad(indices, (0, power_of_two(max(len(indices), least)) - len(indices)))

    def _width(self, buffer_size: int | None) -> int:
        """Of the block table. There are few widths, so there are few compilations."""
        padded = min(buffer_size or 0, _MAX_PADDED_TABLE // max(len(self.last_page_len), 1))
        if checks.is_traced(self.indptr):
            return max(padded, len(self.indices))
        longest = int(np.diff(checks.narrowable("indptr", self.indptr, 1)).max(initial=1))
        return padded if longest <= padded else power_of_two(longest)

    def max_keys(self, batch: Batch, page_size: int) -> int | None:
        """A bound on the keys of all requests together, or None for all that the table holds."""
        if not checks.is_traced(batch):
            return power_of_two(int(np.asarray(batch.seq_lens).sum()))
        return len(self.indices) * page_size if self.block_tables is None else None


def wants_invariance(fixed_split_size: int | None, disable_split_kv: bool) -> bool:
    """Either makes a request's bits independent of its batch in FlashInfer, and the engines pass them for that."""
    return bool(disable_split_kv) or (fixed_split_size is not None and fixed_split_size > 0)


def check_restates(name: str, given: Any, source: str, wanted: jax.Array) -> None:
    """For an argument with which only cuDNN can say anything that `source` does not."""

    def check(given: np.ndarray, wanted: np.ndarray) -> None:
        if not np.array_equal(given.ravel(), wanted):
            raise NotImplementedError(f"{name} must agree with {source}, which gives {wanted}; got {given.ravel()}")

    if given is not None:
        checks.on_host(check, jnp.asarray(given), wanted)
