"""One attention call, checked, with its metadata on the host."""

import dataclasses
from typing import Any, Self

import numpy as np
import torch

from jaxattn.core import metadata, options, rules
from jaxattn.core.options import Given, Options
from jaxattn.torch_common import arguments, dtypes, pages, values
from jaxattn.torch_common.arguments import Storage
from jaxattn.torch_common.pages import TorchPages


@dataclasses.dataclass(frozen=True)
class TorchProblem:
    q: torch.Tensor  # on a latent pool, `q_latent` and `q_rope` side by side
    pages: TorchPages
    starts: np.ndarray
    seq_lens: np.ndarray
    table: np.ndarray
    options: Options[torch.Tensor, torch.dtype]
    left: int | None  # how far a query sees
    right: int | None  # 0 is causal
    tree_mask: torch.Tensor | None
    tree_positions: torch.Tensor | None
    key_ranges: torch.Tensor | None
    mask: torch.Tensor | None  # bool, also if it came packed
    in_use: list[str]  # the options that are not at their defaults

    @classmethod
    def parse(cls, q: Any, storage: Storage, batch: tuple[Any, Any, Any], **given: Any) -> Self:
        """Reading the metadata waits for a GPU that holds it. In return, a bad index is an error."""
        q = arguments.tensor("q", q, "T, Hq, D", dtypes.QUERIES).detach()
        arguments.check_key_width("q", q, storage)
        layer = TorchPages.of(storage)
        pages.check_device(layer.k.device, q=q)
        rules.check_query_shape(tuple(q.shape), layer.pool.num_kv_heads, layer.pool.head_dim)
        return cls._of(q, layer, batch, options.with_scale(given, layer.pool.head_dim))

    @classmethod
    def parse_latent(
        cls, q_latent: Any, q_rope: Any, storage: Storage, batch: tuple[Any, Any, Any], **given: Any
    ) -> Self:
        q_latent, q_rope = arguments.latent_queries(q_latent, q_rope, given.get("scale"))
        layer = TorchPages.of(storage)
        pages.check_device(layer.k.device, q_latent=q_latent, q_rope=q_rope)
        rules.check_latent_query_shapes(tuple(q_latent.shape), tuple(q_rope.shape), *layer.pool.widths)
        q = torch.cat([pages.as_bits(x.detach()) for x in (q_latent, q_rope)], dim=-1).view(q_latent.dtype)
        return cls._of(q, layer, batch, given)

    @classmethod
    def _of(cls, q: torch.Tensor, layer: TorchPages, batch: tuple[Any, Any, Any], given: Given) -> Self:
        pool = layer.pool
        named = zip(("query_start_loc", "seq_lens", "block_table"), arguments.batch(*batch), strict=True)
        starts, seq_lens, table = (values.int32(name, indices.cpu()).numpy() for name, indices in named)
        read = arguments.read_options(q, given)
        checked = values.checked_options(read, q, num_requests=len(seq_lens), kv_heads=pool.num_kv_heads)
        left, right = options.window_of(checked)
        mask = checked["mask"]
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
            key_ranges=checked["key_ranges"],
            mask=None if mask is None else _unpacked(mask, len(q), table.shape[1] * pool.page_size),
            in_use=options.in_use(checked),
        )
        problem._check_batch()
        problem._check_tree()
        return problem

    def _check_batch(self) -> None:
        pool, starts, seq_lens = self.pages.pool, self.starts, self.seq_lens
        ranges = None
        if self.key_ranges is not None:
            rules.check_ranges_shape(tuple(self.key_ranges.shape), len(self.q))
            ranges = self.key_ranges.cpu().numpy()
        elif self.mask is not None:  # only each row's first key matters here; a row without keys gets one past the mask
            first = torch.nn.functional.pad(self.mask, (0, 1), value=True).byte().argmax(1).cpu().numpy()
            ranges = np.column_stack([first, first + 1])
        sizes = {"num_pages": pool.num_pages, "page_size": pool.page_size, "num_tokens": len(self.q)}
        metadata.check_batch(starts, seq_lens, self.table, **sizes, left=self.left, key_ranges=ranges)
        if self.mask is not None:
            metadata.check_mask_covers(np.diff(starts), seq_lens, width=self.mask.shape[1])
        elif ranges is not None:
            metadata.check_key_ranges(ranges, starts[:-1], np.diff(starts), seq_lens)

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

    @property
    def is_ranged(self) -> bool:
        """Whether `key_ranges` or `mask` says what each row sees."""
        return self.key_ranges is not None or self.mask is not None

    def visible(self, rows: slice, key_len: int) -> torch.Tensor:
        """If it is ranged: whether each of these rows of one request sees each of that request's keys."""
        device = self.q.device
        if self.mask is not None:
            return self.mask[rows, :key_len].to(device)
        assert self.key_ranges is not None
        keys, (begins, ends) = torch.arange(key_len, device=device), self.key_ranges[rows].to(device).split(1, dim=1)
        return (keys >= begins) & (keys < ends)

    def blank(self, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
        """The result if no row saw a key: zeros, and an LSE of -inf."""
        q, shape = self.q, (*self.q.shape[:2], self.pages.pool.v.width)
        return q.new_zeros(shape, dtype=dtype), q.new_full(q.shape[:2], -torch.inf, dtype=torch.float32)

    def with_sinks(self, out: torch.Tensor, lse: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """A sink is one more state, whose value is zero. Padding rows have none."""
        if self.options.sinks is None:
            return out, lse
        sinks = torch.full_like(lse, -torch.inf)
        sinks[self.starts[0] : self.starts[-1]] = self.options.sinks.to(lse.device)
        total = torch.logaddexp(lse, sinks)
        share = torch.where(lse.isinf(), 0.0, (lse - total).exp())
        return (out * share[..., None]).to(out.dtype), total


def _unpacked(mask: torch.Tensor, num_tokens: int, max_keys: int) -> torch.Tensor:
    packed = mask.dtype == torch.uint8
    rules.mask_width(tuple(mask.shape), num_tokens, max_keys, packed=packed)
    if not packed:
        return mask
    return (mask[..., None] >> torch.arange(8, dtype=torch.uint8, device=mask.device) & 1).flatten(1).bool()
