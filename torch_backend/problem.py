"""One attention call, checked, with its metadata on the host."""

import dataclasses
from typing import Any, Self

import numpy as np
import torch

from jaxattn.core import metadata, options, rules
from jaxattn.core.options import Options
from jaxattn.torch_common import arguments, dtypes, pages, values
from jaxattn.torch_common.arguments import Storage
from jaxattn.torch_common.pages import TorchPages


@dataclasses.dataclass(frozen=True)
class TorchProblem:
    q: torch.Tensor
    pages: TorchPages
    starts: np.ndarray
    seq_lens: np.ndarray
    table: np.ndarray
    options: Options[torch.Tensor, torch.dtype]
    left: int | None  # how far a query sees
    right: int | None  # 0 is causal
    tree_mask: torch.Tensor | None
    tree_positions: torch.Tensor | None
    in_use: list[str]  # the options that are not at their defaults

    @classmethod
    def parse(cls, q: Any, storage: Storage, batch: tuple[Any, Any, Any], **given: Any) -> Self:
        """Reading the metadata waits for a GPU that holds it. In return, a bad index is an error."""
        q, layer = arguments.tensor("q", q, "T, Hq, D", dtypes.QUERIES).detach(), TorchPages.of(storage)
        pool = layer.pool
        pages.check_device(layer.k.device, q=q)
        rules.check_query_shape(tuple(q.shape), pool.num_kv_heads, pool.head_dim)
        named = zip(("query_start_loc", "seq_lens", "block_table"), arguments.batch(*batch), strict=True)
        starts, seq_lens, table = (values.int32(name, indices.cpu()).numpy() for name, indices in named)
        read = arguments.read_options(q, options.with_scale(given, pool.head_dim))
        checked = values.checked_options(read, q, num_requests=len(seq_lens), kv_heads=pool.num_kv_heads)
        left, right = options.window_of(checked)
        metadata.check_batch(
            starts, seq_lens, table, num_pages=pool.num_pages, page_size=pool.page_size, num_tokens=len(q), left=left
        )
        problem = cls(
            q=q,
            pages=layer,
            starts=starts,
            seq_lens=seq_lens,
            table=table,
            options=Options.of(checked),
            left=left,
            right=right,
            tree_mask=checked["tree_mask"],
            tree_positions=checked["tree_positions"],
            in_use=options.in_use(checked),
        )
        problem._check_tree()
        return problem

    def _check_tree(self) -> None:
        mask, positions = self.tree_mask, self.tree_positions
        if mask is None:
            return
        rules.check_tree_shapes(tuple(mask.shape), None if positions is None else tuple(positions.shape), len(self.q))
        if positions is not None:
            metadata.check_tree_positions(
                positions.cpu().numpy(), self.starts[:-1], np.diff(self.starts), self.seq_lens, width=mask.shape[1]
            )

    @property
    def scale(self) -> float:
        """What multiplies the dot product of a query and a stored key, apart from `q_scale`."""
        return float(self.options.scale) * float(self.pages.k_scale)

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
