"""A file that a release's `jaxattn tune` stored is still found, understood and kept."""

import json
import shutil

import pytest

from jaxattn.backends import verdicts
from jaxattn.backends.target import Gpu, Target
from tests.release.record import CAPABILITY, GPU_NAME, NUM_SMS

TARGET = Target("gpu", GPU_NAME, Gpu(CAPABILITY, NUM_SMS))


@pytest.fixture
def stored(release, tmp_path, monkeypatch):
    """A copy of the release's file, where today's code looks for it."""
    folder = shutil.copytree(release / "tune", tmp_path / "tune")
    monkeypatch.setattr(verdicts, "folder", lambda: folder)
    (path,) = folder.iterdir()
    return path


def entries(path):
    return json.loads(path.read_bytes())["entries"]


def test_its_findings_are_read_under_the_versions_that_made_them(stored, monkeypatch):
    (entry,) = entries(stored)
    monkeypatch.setattr(verdicts, "versions", lambda: entry["versions"])
    found = verdicts.load(TARGET)
    assert found.verdicts == {"mosaic": verdicts.PASSED, "triton": verdicts.WRONG}
    assert found.tiles == entry["tiles"] and found.tiles["mosaic"]


def test_other_versions_do_not_use_its_findings_and_keep_them_whole(stored, monkeypatch):
    (entry,) = entries(stored)
    later = verdicts.versions() | {"kernels": "later"}
    monkeypatch.setattr(verdicts, "versions", lambda: later)
    with pytest.warns(RuntimeWarning, match="it was made with other versions"):
        assert verdicts.load(TARGET).verdicts == {}

    assert verdicts.save(verdicts.device_key(TARGET), "triton", verdicts.PASSED, {}) == stored
    assert verdicts.load(TARGET).verdicts == {"triton": verdicts.PASSED}
    assert entry in entries(stored)
