"""Every command line that a release took still means the same."""

import argparse
import json

import pytest

from tests.release import flags


def test_every_released_command_line_is_accepted(release):
    released = json.loads((release / "flags.json").read_text())
    assert flags.breaks(released, flags.describe(flags.command_parser())) == []


def command(subcommand="tune", flag="--backend", extra=None, **changes):
    parser = argparse.ArgumentParser()
    subparser = parser.add_subparsers().add_parser(subcommand)
    subparser.add_argument(flag, **{"nargs": "+", "default": ["a"], "choices": "ab"} | changes)
    if extra is not None:
        subparser.add_argument("--new", **extra)
    return flags.describe(parser)


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ({"subcommand": "tweak"}, "jaxattn tune is gone"),
        ({"flag": "--kernels"}, "jaxattn tune --backend is gone"),
        ({"choices": "ac"}, "jaxattn tune --backend takes fewer values"),
        ({"default": ["b"]}, "jaxattn tune --backend had default ['a'], and has ['b']"),
        ({"nargs": None}, "jaxattn tune --backend had nargs +, and has None"),
        ({"action": "append"}, "jaxattn tune --backend had repeats None, and has True"),
        ({"required": True}, "jaxattn tune --backend has become required"),
        ({"extra": {"required": True}}, "jaxattn tune --new has become required"),
    ],
)
def test_a_break_is_found(changes, why):
    assert why in flags.breaks(command(), command(**changes))


def test_the_command_may_grow():
    assert flags.breaks(command(), command(choices="abc", extra={}) | command("serve", required=True)) == []
