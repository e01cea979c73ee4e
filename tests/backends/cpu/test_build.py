"""Building the kernel, keeping it, and doing without it."""

import os
import platform
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from jaxattn.backends.cpu import build

ROOT = Path(__file__).parents[3]

# It asks the real compiler for macros. A build is the real library, written in two halves with a pause between them.
STAND_IN = """#!/bin/sh
case "$*" in *-dM*) exec {compiler} "$@" $CPU ;; *" -c "*) exit ;; esac
for output; do :; done
echo >>{folder}/builds
head -c 5000 {library} >"$output"
sleep "${{PAUSE:-0}}"
tail -c +5001 {library} >>"$output"
"""
ATTEND = """
import numpy as np, jaxattn as ja
q, batch = np.ones((1, 1, 16), "f4"), ja.Batch([0, 1], [4], [[0]])
cache = ja.KVCache.wrap(np.full((1, 2, 4, 1, 16), 3, "f4"))
print(ja.explain(q, cache, batch))
assert (ja.paged_attention(q, cache, batch) == 3).all()
"""


@pytest.fixture
def builds(tmp_path, monkeypatch):
    """Gives an empty cache and a quick compiler. The result counts that compiler's builds."""
    script = tmp_path / "compiler"
    script.write_text(STAND_IN.format(compiler=build._command()[0], library=build.load()._name, folder=tmp_path))
    script.chmod(0o755)
    (tmp_path / "builds").touch()
    monkeypatch.setenv("CXX", str(script))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return lambda: len((tmp_path / "builds").read_text())


def kept(tmp_path):
    return sorted((tmp_path / "cache" / "jaxattn" / "cpu").iterdir())


def start(script):
    return subprocess.Popen([sys.executable, "-c", script], cwd=ROOT, stdout=subprocess.PIPE, text=True)


def output(process):
    text = process.communicate(timeout=300)[0]
    assert process.returncode == 0
    return text


def test_a_build_is_kept(builds, tmp_path):
    assert build.load()[build.TARGET] and build.load()[build.TARGET]
    assert builds() == len(kept(tmp_path)) == 1


def test_a_build_needs_no_cpp_library_from_the_process_if_the_compiler_has_a_static_one():
    static = Path(build._run([*build._command(), "-print-file-name=libstdc++.a"]).strip())
    assert (b"libstdc++.so" not in Path(build.load()._name).read_bytes()) == static.is_absolute()


def test_a_whole_build_that_will_not_load_is_not_made_again(builds, monkeypatch):
    monkeypatch.setattr(build.ctypes, "CDLL", mock.Mock(side_effect=OSError("failed to map segment")))
    for _ in range(2):
        assert build._register.__wrapped__() == "its kernel cannot be built or loaded (failed to map segment)"
    assert builds() == 1


def test_another_kind_of_cpu_gets_a_build_of_its_own(builds, tmp_path, monkeypatch):
    older, newer = ("haswell", "skylake-avx512") if platform.machine() == "x86_64" else ("armv8-a", "armv8.2-a+fp16")
    loaded = []
    for cpu in older, newer, older:  # the command stays the same, as on machines that share a home folder
        monkeypatch.setenv("CPU", f"-march={cpu}")
        loaded.append(build.load()._name)
    assert loaded[0] == loaded[2] != loaded[1] and builds() == 2


def test_changed_sources_are_built_anew(builds, tmp_path, monkeypatch):
    build.load()
    copy = tmp_path / "kernel"
    copy.mkdir()
    for source in build.SOURCES.iterdir():
        (copy / source.name).write_bytes(source.read_bytes())
    monkeypatch.setattr(build, "SOURCES", copy)
    build.load()
    assert builds() == 1
    (copy / "call.h").write_text("// changed")
    build.load()
    assert builds() == 2


@pytest.mark.parametrize("bytes_left", [0, 20, 5000])
def test_a_build_that_was_cut_short_is_replaced(builds, tmp_path, bytes_left):
    load = "from jaxattn.backends.cpu import build; build.load()[build.TARGET]"
    build.load()
    (path,) = kept(tmp_path)
    whole = path.read_bytes()
    path.unlink()  # this process has it mapped
    path.write_bytes(whole[:bytes_left])
    output(start(load))
    assert builds() == 2 and path.read_bytes() == whole


def test_without_a_cache_the_build_serves_one_process(builds, tmp_path):
    (tmp_path / "cache").write_text("a file is in the folder's way")
    assert build.load()[build.TARGET] and build.load()[build.TARGET]
    assert builds() == 2


@pytest.mark.long
def test_processes_that_start_together_all_get_the_kernel(builds, tmp_path, monkeypatch):
    monkeypatch.setenv("PAUSE", "3")
    processes = [start(ATTEND) for _ in range(3)]
    assert all(output(process).startswith("backend: cpu") for process in processes)
    assert builds() > 1 and len(kept(tmp_path)) == 1


@pytest.mark.long
def test_threads_that_start_together_build_once(builds, monkeypatch):
    monkeypatch.setenv("PAUSE", "0.5")
    script = """
from concurrent.futures import ThreadPoolExecutor
from jaxattn.backends.cpu import build
print(list(ThreadPoolExecutor(4).map(lambda _: build.failure(), range(4))))
"""
    assert output(start(script)) == "[None, None, None, None]\n" and builds() == 1


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("-missing", "it needs a C++ compiler, and '{compiler}-missing' was not found"),
        (" -include absent.h", "{compiler} could not build its kernel ("),
        (" '", "CXX cannot be read as a command"),
    ],
    ids=["no compiler", "a failed build", "an open quotation"],
)
def test_without_a_kernel_auto_takes_xla_and_says_why(tmp_path, monkeypatch, flags, reason):
    compiler = os.environ.get("CXX", "c++").split()[0]
    monkeypatch.setenv("CXX", compiler + flags)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    named = """
try:
    ja.paged_attention(q, cache, batch, backend="cpu")
except NotImplementedError as error:
    print(error)
"""
    said, reason = output(start(ATTEND + named)), reason.format(compiler=compiler)
    assert said.startswith("backend: xla (chosen automatically)")
    assert f"not cpu: {reason}" in said and f"asks for 'cpu', which cannot run: {reason}" in said
