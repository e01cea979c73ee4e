"""Several sequences in one row, with their boundaries in the keywords of a forward pass."""

import dataclasses
import itertools
import warnings
from typing import Any

import torch

from jaxattn.bridge.hf_mask import ModelMask


def packed(mask: ModelMask, keywords: dict[str, Any]) -> ModelMask:
    """`mask`, cut at the boundaries in `cu_seq_lens_q`. The answer is kept for the pass's other layers."""
    if "packed" not in mask.derived:
        given = keywords.get("cu_seq_lens_q"), keywords.get("cu_seq_lens_k")
        if given[0] is None and given[1] is None:
            _warn_of_restarts(mask, keywords.get("position_ids"))
            mask.derived["packed"] = None
        else:
            mask.derived["packed"] = _cut(mask, _starts(mask, *given))
    return mask.derived["packed"] or mask


def _starts(mask: ModelMask, of_queries: Any, of_keys: Any) -> list[int]:
    """The column at which each sequence begins."""
    bounds, key_bounds = (None if x is None else torch.as_tensor(x).tolist() for x in (of_queries, of_keys))
    if bounds is None or bounds != key_bounds:
        raise ValueError(f"cu_seq_lens_q and cu_seq_lens_k must be equal, got {bounds} and {key_bounds}")
    if len(mask.real) != 1 or not mask.real.all():
        raise ValueError(
            "cu_seq_lens_q describes one row without padding, "
            f"but the input has {len(mask.real)} rows and {int((~mask.real).sum())} tokens of padding"
        )
    is_list = isinstance(bounds, list) and len(bounds) > 1 and all(isinstance(bound, int) for bound in bounds)
    rises = is_list and bounds[0] == 0 and all(a <= b for a, b in itertools.pairwise(bounds))
    # `generate` passes the prompt's boundaries at every step, so they may end early.
    if not rises or bounds[-1] > mask.columns.stop:
        raise ValueError(
            f"cu_seq_lens_q must be integers that rise from 0 to at most the row's {mask.columns.stop} tokens, "
            f"got {bounds}"
        )
    if mask.columns.start and bounds[-1] == len(mask.columns) > 1:
        raise ValueError(
            f"cu_seq_lens_q must count the {mask.columns.start} cached tokens too, but {bounds} covers only the new "
            "ones; for a new packed input, start with an empty cache"
        )
    return bounds[:-1]


def _cut(mask: ModelMask, starts: list[int]) -> ModelMask:
    device = mask.real.device
    first_columns = torch.tensor(starts, device=device)
    keys = torch.arange(mask.real.shape[1], device=device) + mask.first_key
    chunk = mask.local_size if mask.local_size == getattr(mask.model_config, "attention_chunk_size", None) else None

    def start_of(columns: torch.Tensor) -> torch.Tensor:
        return first_columns[torch.searchsorted(first_columns, columns, right=True) - 1]

    def rule(columns: range) -> torch.Tensor:
        queries = torch.arange(columns.start, columns.stop, device=device)[None, :, None]
        start = start_of(queries)
        if chunk:  # the model's rule counts chunks from the row's start, and they begin anew in each sequence
            return (keys >= queries - (queries - start) % chunk) & (keys <= queries)
        return mask.rule(columns) & (start_of(keys) == start)

    return dataclasses.replace(mask, rule=rule, known=None)


def _warn_of_restarts(mask: ModelMask, positions: Any) -> None:
    """`transformers` reads packing from `position_ids` only when it has no cache and no `attention_mask`."""
    count = len(mask.columns)
    if (
        count < 2
        or not isinstance(positions, torch.Tensor)
        or positions.shape not in ((1, count), (len(mask.real), count))
    ):
        return
    restarts = ((positions.diff() < 0) & (positions[:, 1:] == positions.min())).expand(len(mask.real), -1)
    if not restarts.any() or not mask.real.all() or mask.model_config is None:
        return
    request, before = restarts.nonzero()[0].tolist()
    column = mask.columns[before + 1]
    if mask.rule(range(column, column + 1))[request, 0, column - 1 - mask.first_key]:
        warnings.warn(
            "position_ids restart, but with a cache or an attention_mask transformers takes a row as one sequence, "
            "and so does jaxattn. To keep packed sequences apart, pass use_cache=False and no attention_mask, "
            "or pass cu_seq_lens_q and cu_seq_lens_k",
            stacklevel=2,
        )
