"""One attention call, checked, with its metadata on the host."""

import dataclasses
from typing import Any, Self

import numpy as np
import torch

from jaxattn.core.metadata import check_offsets
from jaxattn.core.pool import Pool
from jaxattn.torch_common import arguments, dtypes, pages, values
from jaxattn.torch_common.arguments import Options, Storage
from jaxattn.torch_common.pages import Pages


@dataclasses.dataclass(frozen=True)
class Problem:
    q: torch.Tensor
    pages: Pages
    starts: np.ndarray
    seq_lens: np.ndarray
    table: np.ndarray
    options: Options

    @classmethod
    def parse(cls, q: Any, storage: Storage, batch: tuple[Any, Any, Any], **given: Any) -> Self:
        """Reading the metadata waits for a GPU that holds it. In return, a bad index is an error."""
        q, layer = arguments.tensor("q", q, "T, Hq, D", dtypes.QUERIES).detach(), Pages.of(storage)
        pool, (tokens, heads, head_dim) = layer.pool, q.shape
        pages.check_device(layer.k.device, q=q)
        if head_dim != pool.head_dim:
            raise ValueError(f"q must have the keys' head_dim of {pool.head_dim}, got shape {tuple(q.shape)}")
        if not heads or heads % pool.num_kv_heads:
            raise ValueError(f"q's number of heads must be a multiple of the {pool.num_kv_heads} KV heads, got {heads}")
        named = zip(("query_start_loc", "seq_lens", "block_table"), arguments.batch(*batch), strict=True)
        starts, seq_lens, table = (values.int32(name, indices.cpu()).numpy() for name, indices in named)
        check_offsets("query_start_loc", starts, tokens)
        _check_pages(seq_lens, table, pool)
        options = pages.checked_options(arguments.options(q, **given), heads, pool.num_kv_heads, len(seq_lens))
        return cls(q, layer, starts, seq_lens, table, options)

    @property
    def scale(self) -> float:
        """What multiplies the dot product of a query and a stored key, apart from `q_scale`."""
        scale = self.q.shape[2] ** -0.5 if self.options.scale is None else float(self.options.scale)
        return scale * float(self.pages.k_scale)

    def blank(self, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
        """The result if no row saw a key: zeros, and an LSE of -inf."""
        q = self.q
        return q.new_zeros(q.shape, dtype=dtype), q.new_full(q.shape[:2], -torch.inf, dtype=torch.float32)

    def with_sinks(self, out: torch.Tensor, lse: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """A sink is one more state, whose value is zero. Padding rows have none."""
        if self.options.sinks is None:
            return out, lse
        sinks = torch.full_like(lse, -torch.inf)
        sinks[self.starts[0] : self.starts[-1]] = self.options.sinks.to(lse.device)
        total = torch.logaddexp(lse, sinks)
        share = torch.where(lse.isinf(), 0.0, (lse - total).exp())
        return (out * share[..., None]).to(out.dtype), total


def _check_pages(seq_lens: np.ndarray, table: np.ndarray, pool: Pool) -> None:
    capacity = table.shape[1] * pool.page_size
    for request in np.flatnonzero((seq_lens < 0) | (seq_lens.astype(np.int64) > capacity))[:1]:
        raise ValueError(f"request {request}: seq_lens is {seq_lens[request]}, but block_table holds 0 to {capacity}")
    used = np.arange(table.shape[1]) * pool.page_size < seq_lens[:, None]
    for request, column in np.argwhere(used & ((table < 0) | (table >= pool.num_pages)))[:1]:
        raise ValueError(
            f"request {request}: block_table[{request}, {column}] is {table[request, column]}, "
            f"but the cache has pages 0 to {pool.num_pages - 1}"
        )
