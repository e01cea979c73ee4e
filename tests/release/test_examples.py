"""The examples that each release documented run, unchanged, on today's code."""

import doctest
import importlib
import sys

import numpy as np
import pytest

from tests import reference
from tests.cases import assert_close
from tests.release.record import PINS


def each(argument, pattern):
    paths = sorted(PINS.glob(pattern))
    assert paths, f"no release has pinned {pattern}"
    return pytest.mark.parametrize(argument, paths, ids=lambda path: str(path.relative_to(PINS)))


def run(*sources, name="example"):
    """In one namespace, which is returned."""
    defined = {"__name__": name}
    for source in sources:
        exec(compile(source.read_bytes(), source, "exec"), defined)
    return defined


def run_page(page):
    return run(*sorted(page.glob("*.txt"), key=lambda block: int(block.stem)))


@pytest.mark.long
@each("page", "*/manual/*")
def test_manual(page):
    assert run_page(page).keys() - {"__builtins__", "__name__"}


@pytest.mark.long
def test_the_first_readme_computes_attention():
    defined = run_page(PINS / "0.1.0/manual/README")
    q, k, v = (np.asarray(defined[name]) for name in "qkv")
    want = [reference.attention(q[rows], k[rows], v[rows])[0] for rows in (slice(0, 20), slice(20, 23))]
    assert_close(defined["out"][:23], np.concatenate(want), 1e-2)


@pytest.mark.long
@each("docstring", "*/doctests/*/*.txt")
def test_doctest(docstring):
    module = importlib.import_module(docstring.parent.name)
    failed, attempted = doctest.testfile(str(docstring), module_relative=False, globs=vars(module), encoding="utf-8")
    assert attempted and not failed


@pytest.mark.model
@each("program", "*/examples/hand_over.txt")
def test_hand_over_prints_what_transformers_generates_alone(program, monkeypatch, capsys):
    prompts = ["Explain gravity.", "Write a short story about a red fox."]
    monkeypatch.setattr(sys, "argv", ["hand_over.py", *prompts])
    example = run(program, name="__main__")
    printed = capsys.readouterr().out

    tokenizer, model, _ = example["load"]()
    model.set_attn_implementation("eager")
    inputs = example["encode"](tokenizer, prompts).to(model.device)
    want = ""
    for row in model.generate(**inputs, max_new_tokens=25, do_sample=False, eos_token_id=None):
        turns = [tokenizer.decode(part).strip() for part in row[-25:].split([1, 12, 12])]
        want += "[Torch] {} [JAX] {} [Torch] {}\n".format(*turns)
    assert printed == want
