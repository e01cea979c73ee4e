"""What the MLA wrapper's `plan` takes, and what it leaves for `run`."""

import dataclasses
from typing import Any, Self

import jax
import numpy as np

from jaxattn.cache.batch import Batch
from jaxattn.compat.flashinfer.plans import PageLists, WrapperPlan
from jaxattn.core import checks
from jaxattn.core.pytrees import static_field
from jaxattn.core.serialisation import exportable

_CSR = ("qo_indptr", "kv_indptr", "kv_indices", "kv_len_arr")
_DENSE = ("cum_seq_lens_q", "block_tables", "seq_lens")


@exportable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class MLAPlanMetadata:
    """A batch for the MLA wrapper's `plan`, as page lists, as a block table, or as both. It is a pytree.

    Attributes:
        qo_indptr: The offsets of the requests' queries, `[B + 1]`.
        kv_indptr: The offsets of their page lists, `[B + 1]`.
        kv_indices: The page lists, end to end.
        kv_len_arr: Each request's number of keys, `[B]`. It is the whole length, and not that of the last page.
        cum_seq_lens_q: `qo_indptr`, for a block table.
        block_tables: Each request's pages, `[B, max_pages]`.
        seq_lens: `kv_len_arr`, for a block table.
        max_q_len: It is accepted and not needed.
    """

    qo_indptr: Any = None
    kv_indptr: Any = None
    kv_indices: Any = None
    kv_len_arr: Any = None
    cum_seq_lens_q: Any = None
    block_tables: Any = None
    seq_lens: Any = None
    max_q_len: int | None = None

    @classmethod
    def csr(cls, qo_indptr: Any, kv_indptr: Any, kv_indices: Any, kv_len_arr: Any) -> Self:
        """From page lists."""
        return cls(qo_indptr, kv_indptr, kv_indices, kv_len_arr)

    @classmethod
    def dense(cls, cum_seq_lens_q: Any, block_tables: Any, seq_lens: Any, max_q_len: int | None = None) -> Self:
        """From a block table."""
        return cls(cum_seq_lens_q=cum_seq_lens_q, block_tables=block_tables, seq_lens=seq_lens, max_q_len=max_q_len)

    @classmethod
    def dual(
        cls,
        qo_indptr: Any,
        kv_indptr: Any,
        kv_indices: Any,
        kv_len_arr: Any,
        *,
        cum_seq_lens_q: Any,
        block_tables: Any,
        seq_lens: Any,
        max_q_len: int | None = None,
    ) -> Self:
        """From both, which must describe one batch."""
        return cls(qo_indptr, kv_indptr, kv_indices, kv_len_arr, cum_seq_lens_q, block_tables, seq_lens, max_q_len)

    def _has(self, names: tuple[str, ...]) -> bool:
        missing = [name for name in names if getattr(self, name) is None]
        if 0 < len(missing) < len(names):
            raise ValueError(f"{', '.join(names)} come together, but {missing[0]} is None")
        return not missing

    def _batch(self, page_size: int, buffer_size: int | None) -> Batch:
        batches = []
        if self._has(_CSR):
            lengths = checks.indices("kv_len_arr", self.kv_len_arr, 1)
            if not len(self.qo_indptr) == len(self.kv_indptr) == len(lengths) + 1:
                raise ValueError(
                    "qo_indptr, kv_indptr and kv_len_arr must have B + 1, B + 1 and B entries; "
                    f"got {len(self.qo_indptr)}, {len(self.kv_indptr)} and {len(lengths)}"
                )
            pages = PageLists.of_lengths(self.kv_indptr, self.kv_indices, lengths)
            batches.append(pages.batch(checks.indices("qo_indptr", self.qo_indptr, 1), page_size, buffer_size))
        if self._has(_DENSE):
            starts = checks.indices("cum_seq_lens_q", self.cum_seq_lens_q, 1)
            batches.append(Batch(starts, self.seq_lens, checks.indices("block_tables", self.block_tables, 2)))
        if not batches:
            raise TypeError(f"plan needs metadata, or {', '.join(_CSR)}, or {', '.join(_DENSE)}")
        if len(batches) == 2 and not checks.is_traced(batches):
            listed, tabled = (_as_lists(batch, page_size) for batch in batches)
            if listed != tabled:
                raise ValueError("metadata's page lists and its block table must describe one batch, but they differ")
        return batches[-1]


def _as_lists(batch: Batch, page_size: int) -> list[Any]:
    """The offsets, the lengths and the pages that are in use."""
    lengths, table = np.asarray(batch.seq_lens).tolist(), np.asarray(batch.block_table)
    pages = [row[: -(-length // page_size)].tolist() for row, length in zip(table, lengths, strict=True)]
    return [np.asarray(batch.query_start_loc).tolist(), lengths, pages]


@exportable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class MLAPlan(WrapperPlan):
    """Its `tensors` have a whole key's width as `head_dim`, and the latent's as `v_head_dim`."""

    lse_mode: str = static_field()
    # The arguments that `run` must be given, each with the argument of `plan` that says so.
    promised: tuple[tuple[str, str], ...] = static_field()

    def check_run(self, given: dict[str, Any]) -> None:
        """`given` are the arguments of `run`."""
        for name, source in self.promised:
            if given[name] is None:
                raise ValueError(f"the plan's {source} says that run is given {name}, but it is None")
        base = "basee" if given["return_lse_base_on_e"] else "base2"
        if given["return_lse"] and self.lse_mode not in ("none", base):
            raise ValueError(
                f"the plan's lse_mode is {self.lse_mode!r}, but return_lse_base_on_e is {given['return_lse_base_on_e']}"
            )
