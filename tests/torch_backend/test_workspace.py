"""The workspace against the sizes that the installed FlashInfer's planner, which needs a GPU, would ask of it."""

import importlib.util
import itertools
import math
import re
from pathlib import Path

import pytest
import torch

from jaxattn.torch_backend import launch, translate

pytestmark = pytest.mark.floor


@pytest.fixture(scope="module")
def planner():
    """From the planner's C++: the blocks that it gives each SM, and the sizes of its two float buffers."""
    folder = Path(importlib.util.find_spec("flashinfer").origin).parent
    source = (folder / "data/include/flashinfer/attention/scheduler.cuh").read_text()
    (blocks,) = re.findall(r"int num_blocks_per_sm = (\d+);\s+int64_t available_ctas", source)
    sizes = re.findall(r'\(\s+([\w *]+) \* sizeof\(float\), 16,\s+"batch_prefill_tmp_[vs]"', source)
    assert len(sizes) == 2
    return int(blocks), [size.split(" * ") for size in sizes]


def tallest_tile(rows, head_dim):
    """FlashInfer's `FA2DetermineCtaTileQ`, which may also choose 16."""
    return 128 if rows > 64 and head_dim < 256 else 64


@pytest.mark.parametrize("group", [1, 4, 16, 32, 71, 128])
def test_the_workspace_holds_the_partial_results_of_the_finest_split(planner, group):
    blocks_per_sm, buffers = planner
    for kv_heads, head_dim, tokens, sms in itertools.product((1, 8), (64, 128, 256), (1, 4, 512), (108, 132, 188)):
        heads, tile, items = group * kv_heads, tallest_tile(tokens * group, head_dim), blocks_per_sm * sms // kv_heads
        values = {"num_qo_heads": heads, "padded_batch_size": items, "cta_tile_q": tile, "head_dim_vo": head_dim}
        values["max_partial_rows"] = math.ceil(items * tile / group)
        needed = sum(4 * math.prod(values[factor] for factor in factors) for factors in buffers)

        plan, run = {"num_kv_heads": kv_heads}, {"q": torch.empty(tokens, heads, head_dim, device="meta")}
        if tokens == 1:
            call = translate.Call(translate.DECODE, {}, plan, run)
        else:
            call = translate.Call(translate.PREFILL, {}, plan | {"qo_indptr": [0, tokens]}, run)
        assert needed < launch.workspace_bytes(call, sms)
        if group <= 4:
            assert launch.workspace_bytes(call, sms) == 256 * 2**20
