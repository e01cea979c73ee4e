"""Pin a release: `python -m tests.release.record TREE`, where TREE holds its source, as from `git archive`.

Run it once for each release, with every extra installed, and commit the new folder `pins/VERSION`. The tests here hold
today's code to every such folder, so they need no history. Never edit a pin to make a test pass.

| File | Holds |
|---|---|
| `names.txt` | Each public name, with its parameters and the module that defined it |
| `flags.json` | The command's subcommands and arguments |
| `manual/PAGE/N.txt` | The Python blocks of the README and of each page of the manual |
| `doctests/MODULE/NAME.txt` | The docstrings with examples, from the modules that define public names |
| `examples/NAME.txt` | The programs in `examples/` |
| `tune/` | A file that the release's `verdicts.save` wrote, for a GPU and findings that are made up |

Source is stored as `.txt`, so that no formatter touches it.

Caches and quantised weights need no pins. `tests/backends/test_conformance.py`, `tests/cache/test_kv_cache.py` and
`tests/quant/test_formats.py` hold their bytes to definitions that use none of the package's code.
"""

import argparse
import doctest
import importlib
import json
import re
import shutil
import sys
import tempfile
import tomllib
from pathlib import Path
from unittest import mock

from tests.release import flags, names

PINS = Path(__file__).parent / "pins"
GPU_NAME, CAPABILITY, NUM_SMS = "Example GPU", 90, 132


def releases():
    return sorted(folder for folder in PINS.iterdir() if folder.is_dir())


def install(tree, project, site):
    """Lay the packages out as installing would, and put them ahead of any other `jaxattn`."""
    for package, folder in sorted(project["tool"]["setuptools"]["package-dir"].items()):
        shutil.copytree(tree / folder, site.joinpath(*package.split(".")))
    sys.path.insert(0, str(site))


def store(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())


def record_flags(out):
    described = flags.describe(flags.command_parser())
    lines = [f"  {json.dumps(name)}: {json.dumps(settings)}" for name, settings in described.items()]
    store(out / "flags.json", "{\n" + ",\n".join(lines) + "\n}\n")


def record_examples(tree, out):
    for page in tree / "README.md", *tree.glob("docs/**/*.md"):
        blocks = re.findall(r"^```python\n(.*?)^```", page.read_bytes().decode(), re.DOTALL | re.MULTILINE)
        name = "-".join(page.relative_to(tree).with_suffix("").parts).removeprefix("docs-")
        for number, block in enumerate(blocks, 1):
            store(out / "manual" / name / f"{number}.txt", block)
    for program in tree.glob("examples/*.py"):
        store(out / "examples" / f"{program.stem}.txt", program.read_bytes().decode())


def record_doctests(entries, out):
    for module in {entry.module for entry in entries if entry.module}:
        for test in doctest.DocTestFinder().find(importlib.import_module(module)):
            if test.examples:
                store(out / "doctests" / module / f"{test.name.removeprefix(f'{module}.')}.txt", test.docstring)


def record_tune_file(out):
    from jaxattn.backends import verdicts
    from jaxattn.backends.target import Gpu, Target

    device = verdicts.device_key(Target("gpu", GPU_NAME, Gpu(CAPABILITY, NUM_SMS)))
    tile = {"rows": 8, "keys": 64, "k_stages": 6, "v_stages": 6, "fp8_stages": 0}
    with mock.patch.object(verdicts, "folder", return_value=out / "tune"):
        verdicts.save(device, "mosaic", verdicts.PASSED, {"8 rows of 128, 16-bit": tile})
        verdicts.save(device, "triton", verdicts.WRONG, {})


def main():
    parser = argparse.ArgumentParser(description="Record what programs written against a release rely on.")
    parser.add_argument("tree", type=Path, help="the folder that holds the release's pyproject.toml")
    tree = parser.parse_args().tree
    project = tomllib.loads((tree / "pyproject.toml").read_text())
    pins = PINS / project["project"]["version"]
    if pins.exists():
        parser.error(f"{pins} exists; a release is pinned once")
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "pins")
        install(tree, project, Path(scratch, "site"))
        entries = names.public_entries()
        store(out / "names.txt", "".join(f"{entry}\n" for entry in entries))
        record_flags(out)
        record_examples(tree, out)
        record_doctests(entries, out)
        record_tune_file(out)
        shutil.copytree(out, pins)


if __name__ == "__main__":
    main()
