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


def test_a_call_on_xla_imports_no_optional_package():
    script = """
import sys, jax.numpy as jnp, jaxattn as ja, jaxattn.cli
ja.varlen_attention(*[jnp.ones((1, 1, 16))] * 3, [0, 1], [0, 1])
print(*sys.modules)
"""
    run = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, check=True)
    imported = set(run.stdout.split())
    assert "jaxattn.backends.xla.backend" in imported
    assert not imported & {"torch", "triton", "transformers", "jax.experimental.pallas", "jaxattn.backends.interpret"}
