"""Every Python example in the manual and in the docstrings runs."""

import doctest
import re
from pathlib import Path

import numpy as np
import pytest

import jaxattn
from tests import reference
from tests.cases import assert_close

ROOT = Path(__file__).parents[1]


def run_examples(path):
    names = {}
    for block in re.findall(r"^```python\n(.*?)^```", path.read_text(), re.DOTALL | re.MULTILINE):
        exec(block, names)
    return names


def test_the_readme_example_computes_attention():
    names = run_examples(ROOT / "README.md")
    q, k, v = (np.asarray(names[name]) for name in "qkv")
    want = [reference.attention(q[rows], k[rows], v[rows])[0] for rows in (slice(0, 20), slice(20, 23))]
    assert_close(names["out"][:23], np.concatenate(want), 1e-2)


@pytest.mark.parametrize("page", [p.name for p in sorted(ROOT.glob("docs/*.md")) if "```python" in p.read_text()])
def test_manual(page):
    assert run_examples(ROOT / "docs" / page).keys() - {"__builtins__"}


@pytest.mark.parametrize("module", [jaxattn.cache.batch, jaxattn.cache.kv_cache])
def test_docstrings(module):
    failed, attempted = doctest.testmod(module)
    assert attempted and not failed
