"""What import-linter does not check about the package's shape."""

import ast
import collections
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGES = ("jaxattn", "bridge", "torch_backend", "torch_common")


def test_the_root_holds_few_modules():
    assert len({path.stem for path in ROOT.glob("jaxattn/*.py")} - {"__init__", "__main__"}) <= 3


def test_a_class_name_means_one_thing():
    places = collections.defaultdict(list)
    for path in (path for package in PACKAGES for path in (ROOT / package).rglob("*.py")):
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.ClassDef):
                places[node.name.lstrip("_")].append(str(path.relative_to(ROOT)))
    assert "KVCache" in places
    assert {name: paths for name, paths in places.items() if len(paths) > 1} == {}


def imported_by(script):
    command = [sys.executable, "-c", f"import sys, jax.numpy as jnp, jaxattn as ja\n{script}\nprint(*sys.modules)"]
    return set(subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout.split())


def test_a_call_on_a_cpu_imports_no_optional_package():
    imported = imported_by("import jaxattn.cli; ja.varlen_attention(*[jnp.ones((1, 1, 16))] * 3, [0, 1], [0, 1])")
    assert {"jaxattn.backends.cpu.backend", "jaxattn.backends.xla.backend"} <= imported
    assert not imported & {"torch", "triton", "transformers", "jax.experimental.pallas", "jaxattn.backends.interpret"}


def test_passing_over_mosaic_on_an_h100_does_not_import_pallas(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    script = """
from jaxattn.attention.problems import paged_problem
from jaxattn.backends import selection, target
problem = paged_problem(jnp.ones((1, 1, 64), "bfloat16"), ja.KVCache.zeros(2, 16, 1, 64), ja.Batch([0, 1], [1], [[0]]))
assert selection.choose("auto", target.Target("gpu", "some card", target.Gpu(90, 132)), problem).require() == "triton"
"""
    imported = imported_by(script)
    assert "jaxattn.backends.mosaic.backend" in imported
    assert not imported & {"jax.experimental.pallas", "jaxattn.backends.interpret"}
