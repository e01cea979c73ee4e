"""The command keeps its compiled programs, and they serve other prompts."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from jaxattn.backends import verdicts
from jaxattn.cli import main

pytestmark = pytest.mark.long

# In a new process, as users run it. The last line counts the programs that JAX looked for, and those that it found.
COMMAND = """
import collections, pathlib, sys, jax
from jaxattn.backends import verdicts
from jaxattn.cli import main
verdicts.folder = lambda: pathlib.Path(sys.argv[1])
events = collections.Counter()
jax.monitoring.register_event_listener(lambda event, **_: events.update([event.rpartition("/")[2]]))
jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: events.update([event.rpartition("/")[2]]))
assert main(sys.argv[2:]) == 0
print(events["backend_compile_duration"], events["cache_hits"])
"""


def generate(folder, *arguments, **variables):
    """The answers, and how many programs were compiled."""
    command = [sys.executable, "-c", COMMAND, folder, "generate", "--json", *arguments]
    root = Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, env=os.environ | variables, capture_output=True, text=True, check=True)
    *answers, counts = done.stdout.splitlines()
    needed, found = map(int, counts.split())
    return answers, needed - found


def test_a_second_run_with_other_prompts_compiles_nothing(counting_model, tmp_path):
    model = "--model", counting_model, "--max-requests", "8"
    assert generate(tmp_path, *model, "1 2 3", "--max-new-tokens", "2")[1] > 0
    others = *model, "4 5 " * 300, "6", "7 8", "9 " * 20, "10 11", "--max-new-tokens", "9"
    answers, compiled = generate(tmp_path, *others)
    assert compiled == 0
    unpadded, compiled = generate(tmp_path, *others, JAX_ENABLE_COMPILATION_CACHE="false")
    assert compiled > 0 and len(answers) == 5 and answers == unpadded


def test_a_folder_that_cannot_be_written_costs_only_a_warning(counting_model, tmp_path, monkeypatch, capsys):
    (tmp_path / "programs").write_text("a file is in the folder's way")
    monkeypatch.setattr(verdicts, "folder", lambda: tmp_path)
    assert main(["generate", "--model", counting_model, "1 2 3", "--max-new-tokens", "2"]) == 0
    out, err = capsys.readouterr()
    assert len(out.split()) == 6 and f"compiled programs are not kept, because {tmp_path / 'programs'}" in err


def test_the_folder_that_jax_was_given_is_used_and_its_settings_are_restored(counting_model, tmp_path):
    jax.clear_caches()
    jax.config.update("jax_compilation_cache_dir", str(tmp_path))
    try:
        before = dict(jax.config.values)
        assert main(["generate", "--model", counting_model, "1", "--max-new-tokens=1", "--chunk-size=1"]) == 0
        assert jax.config.values == before and list(tmp_path.iterdir())
    finally:
        jax.config.update("jax_compilation_cache_dir", None)
