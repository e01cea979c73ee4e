"""The examples in the manual and in the docstrings run, and the reference has every public name."""

import doctest
import importlib
import json
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest

from tests import reference
from tests.cases import assert_close

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
TUTORIAL = DOCS / "tutorial.md"
PUBLIC_MODULES = [
    "jaxattn",
    "jaxattn.serving",
    "jaxattn.compat.flashinfer",
    "jaxattn.compat.flash_attn",
    "jaxattn.compat.sgl_kernel",
    "jaxattn.quant",
    "jaxattn.moe",
    "jaxattn.bridge",
    "jaxattn.bridge.hf",
    "jaxattn.torch_backend",
    "jaxattn.offline",
]


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def run_examples(page):
    names = {}
    for block in python_blocks(page):
        exec(block, names)
    return names


def pages_with_examples():
    """The tutorial has a test of its own."""
    pages = sorted(DOCS.rglob("*.md"))
    return [str(page.relative_to(DOCS)) for page in pages if python_blocks(page) and page != TUTORIAL]


def modules_with_examples():
    folders = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-dir"]
    modules = []
    for package, folder in folders.items():
        for path in sorted((ROOT / folder).rglob("*.py")):
            if ">>>" in path.read_text():
                parts = path.relative_to(ROOT / folder).with_suffix("").parts
                modules.append(".".join([package, *parts]).removesuffix(".__init__"))
    return modules


def test_the_readme_example_computes_attention():
    names = run_examples(ROOT / "README.md")
    q, k, v = (np.asarray(names[name]) for name in "qkv")
    want = [reference.attention(q[rows], k[rows], v[rows])[0] for rows in (slice(0, 20), slice(20, 23))]
    assert_close(names["out"][:23], np.concatenate(want), 1e-2)


@pytest.mark.long
@pytest.mark.parametrize("page", pages_with_examples())
def test_manual(page):
    assert run_examples(DOCS / page).keys() - {"__builtins__"}


@pytest.mark.long
def test_the_tutorial_serves_the_dense_models_tokens_from_two_programs(compilations):
    names = {}
    for block in python_blocks(TUTORIAL):
        before = len(compilations)
        exec(block, names)
        if "for bucket in" in block:
            programs_after_warm_up = names["forward"]._cache_size()
        if "def serve(" in block:
            compiled_while_serving = len(compilations) - before
    assert compiled_while_serving == 0
    # The first step, which is not padded, and the two buckets.
    assert programs_after_warm_up == names["forward"]._cache_size() == 3
    assert names["pool"].num_free == names["NUM_PAGES"]

    generated = []
    for prompt, request in zip(names["prompts"], names["requests"], strict=True):
        text = np.array(prompt + [0] * (48 - len(prompt)))
        for length, logits in zip(range(len(prompt), request.final_length), request.logits, strict=True):
            want = np.asarray(names["dense"](names["model"], text))[length - 1]
            assert np.linalg.norm(logits - want) < 1e-5 * np.linalg.norm(want)
            text[length] = want.argmax()
        assert request.tokens == text[: request.final_length].tolist()
        generated += request.tokens[len(prompt) :]
    assert len(set(generated)) > len(generated) / 2


README_STEP_WITH_CACHE_EVENTS = """
import json, jax
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event.split("/")[-1]))
{example}
print(json.dumps([events.count("cache_misses"), events.count("cache_hits"), out.tolist()]))
"""


@pytest.mark.long
def test_a_second_process_finds_the_step_in_the_persistent_compilation_cache(tmp_path):
    settings = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    script = README_STEP_WITH_CACHE_EVENTS.format(example=python_blocks(ROOT / "README.md")[0])

    def run():
        return json.loads(subprocess.check_output([sys.executable, "-c", script], env=os.environ | settings, cwd=ROOT))

    first_misses, _, first_out = run()
    assert list(tmp_path.glob("jit_step-*"))
    misses, hits, out = run()
    assert misses == 0 and hits >= first_misses
    assert out == first_out


@pytest.mark.long
@pytest.mark.parametrize("module", modules_with_examples())
def test_docstrings(module):
    failed, attempted = doctest.testmod(importlib.import_module(module))
    assert attempted and not failed


def test_the_reference_has_exactly_the_public_names():
    public = {f"{module}.{name}" for module in PUBLIC_MODULES for name in importlib.import_module(module).__all__}
    pages = "".join(page.read_text() for page in (DOCS / "reference").glob("*.md"))
    listed = re.findall(r"^::: (\S+)$", pages, re.MULTILINE)
    assert sorted(listed) == sorted(public - set(PUBLIC_MODULES))
