"""A MkDocs hook that lays the source out as it is installed, with the Torch folders inside `jaxattn`.

mkdocstrings reads the files without importing them, so it would not find those folders in a checkout.
"""

import shutil
import tomllib
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.plugins import event_priority

ROOT = Path(__file__).parents[1]
INSTALLED = ROOT / "build" / "installed"


@event_priority(100)  # before mkdocstrings looks for the folder
def on_config(config: MkDocsConfig) -> None:
    folders = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-dir"]
    shutil.rmtree(INSTALLED, ignore_errors=True)
    for package, folder in folders.items():
        shutil.copytree(ROOT / folder, INSTALLED.joinpath(*package.split(".")))
