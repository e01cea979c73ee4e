"""Read a file of prompts: one to a line, or JSON Lines."""

import json
import re
import sys
from pathlib import Path
from typing import Any


def read_prompts(path: str) -> tuple[list[str], set[str]]:
    """The prompts, and the names of any JSON fields that were not used. "-" is standard input.

    A file is JSON Lines if its name says so, or if its first line is a JSON object. Blank lines are skipped.
    """
    text = _decode(path, sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes())
    # Not str.splitlines, which also breaks at characters that a prompt may hold. Joined files have marks inside.
    numbered = enumerate((line.removeprefix("\ufeff") for line in re.split(r"\r\n|\r|\n", text)), start=1)
    lines = [(f"{path}, line {number}", line) for number, line in numbered if line.strip()]
    if Path(path).suffix.lower() == ".json" and text.lstrip().startswith("["):
        lines = [(f"{path}, item {i}", json.dumps(item)) for i, item in enumerate(_load(path, text), start=1)]
    if not lines:
        raise ValueError(f"{path} has no prompts")
    if Path(path).suffix.lower() not in (".jsonl", ".ndjson", ".json") and not _is_record(lines[0][1]):
        return [line for _, line in lines], set()
    records = [_parse(where, line) for where, line in lines]
    return [record["prompt"] for record in records], set().union(*records) - {"prompt"}


def _decode(path: str, data: bytes) -> str:
    """UTF-8, unless a byte order mark says UTF-16 or UTF-32."""
    unmarked = f"{path} is not text, or is UTF-16 without a byte order mark; save it as UTF-8"
    encoding = json.detect_encoding(data)
    if encoding.endswith(("-le", "-be")):  # no mark: the order was taken from zero bytes, which is right only for ASCII
        raise ValueError(unmarked)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding).count("\n") + 1
        cause = f"is not valid {error.encoding.upper()} ({error.reason})"
        raise ValueError(f"{path}, line {line}, {cause}; save the file as UTF-8") from None
    if "\0" in text:
        raise ValueError(unmarked)
    return text


def _is_record(line: str) -> bool:
    """A line that starts like a record counts even if it is broken, so that it is not sent as a prompt."""
    try:
        return isinstance(json.loads(line), dict)
    except ValueError:
        return re.match(r'\s*\{\s*"prompt"\s*:', line) is not None


def _load(where: str, text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"{where}, is not valid JSON: {error.msg} at character {error.pos + 1}") from None


def _parse(where: str, line: str) -> dict[str, Any]:
    record = _load(where, line)
    record = {"prompt": record} if isinstance(record, str) else record
    if not isinstance(record, dict) or not isinstance(record.get("prompt"), str):
        raise ValueError(f'{where}: each line must be a JSON string, or an object with a string "prompt"')
    return record
