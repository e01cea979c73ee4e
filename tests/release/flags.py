"""The command's subcommands and arguments as data, and the changes to them that would break a command line."""

import argparse
import importlib
import json
from unittest import mock


class _ParsingBeganError(Exception):
    """Carries the parser out of `main`."""


def command_parser():
    """The parser that the `jaxattn` command builds, wherever it does so."""

    def stop(parser, *_):
        raise _ParsingBeganError(parser)

    with mock.patch.object(argparse.ArgumentParser, "parse_known_args", stop):
        try:
            importlib.import_module("jaxattn.cli").main([])
        except _ParsingBeganError as began:
            return began.args[0]
    raise AssertionError("the command parsed nothing")


def describe(parser, command="jaxattn"):
    """For each name, such as `jaxattn tune --backend`, its settings that are not `None` or `False`, as JSON has them.

    A positional argument is named by its number. argparse has no public way to list a parser's arguments.
    """
    found, position = {command: {}}, 0
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, subparser in action.choices.items():
                found |= describe(subparser, f"{command} {name}")
        elif action.option_strings:
            found |= {f"{command} {flag}": _settings(action) for flag in action.option_strings}
        else:
            position += 1
            found[f"{command} argument {position}"] = _settings(action)
    return json.loads(json.dumps(found))


def _settings(action):
    settings = {
        "nargs": action.nargs,
        "default": None if action.default == argparse.SUPPRESS else action.default,
        "choices": None if action.choices is None else list(action.choices),
        "repeats": isinstance(action, argparse._AppendAction),
        "required": action.required and action.nargs != "*",
    }
    return {key: value for key, value in settings.items() if value is not None and value is not False}


def breaks(released, current):
    """How a command line that worked on `released` could fail, or mean something else, on `current`."""
    found = []
    for name, was in released.items():
        if name not in current:
            found.append(f"{name} is gone")
            continue
        now = current[name]
        for key in "nargs", "default", "repeats":
            if now.get(key) != was.get(key):
                found.append(f"{name} had {key} {was.get(key)}, and has {now.get(key)}")
        if "choices" in now and not ("choices" in was and set(was["choices"]) <= set(now["choices"])):
            found.append(f"{name} takes fewer values")
    for name, now in current.items():
        subcommand = " ".join(name.split()[:2])
        is_reached = subcommand in released or name.split()[1].startswith("-")
        if is_reached and now.get("required") and not released.get(name, {}).get("required"):
            found.append(f"{name} has become required")
    return found
