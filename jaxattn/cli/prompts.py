"""Read a file of prompts: one to a line, or JSON."""

import bisect
import json
import re
import sys
from pathlib import Path
from typing import Any, NamedTuple

_LINE_END = re.compile(r"\r\n|\r|\n")  # not str.splitlines, which also breaks at characters that a prompt may hold
_SPACE = re.compile(r"[\s\ufeff]*")  # joined files have byte order marks inside
_END_OF_LINE = re.compile(r"[^\S\n]*(\n|\Z)")
_RECORD = re.compile(r"""\s*\{\s*["'“]prompt["'”]\s*:""")
_PIECE_OF_JSON = re.compile(r'[\[{]|"prompt"\s*:.*|\[\s*["{].*[\],]')
# What is meant as JSON even if it is broken, and so must not be sent as prompts. "[INST] Hello" is none of these.
_LIKE_JSON = re.compile(
    rf"""\s*+(
        \[?{_RECORD.pattern}          # a record, or an array of them
        | [\[{{][ \t]*\n              # a bracket on a line of its own
        | \[[ \t]*["{{].*,[ \t]*\n    # an array that goes on in the next line
        | \[[ \t]*".*",[ \t]*\]\s*\Z  # an array with a comma too many
    )""",
    re.VERBOSE,
)


class Prompt(NamedTuple):
    text: str
    where: str | None = None  # its file and line

    def located(self, message: str) -> str:
        return f"{message} ({self.where})" if self.where else message


def read_prompts(path: str) -> tuple[list[Prompt], list[str]]:
    """The prompts, and any warnings. "-" is standard input. Blank lines are skipped."""
    if path == "-" and sys.stdin is None:
        raise ValueError("--prompts is -, but standard input is closed")
    name, suffix = "standard input" if path == "-" else path, Path(path).suffix.lower()
    decoded = _decode(name, sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes())
    unmarked = (line.lstrip("\ufeff") for line in _LINE_END.split(decoded))
    lines = [line if line.strip() else "" for line in unmarked]
    text = "\n".join(lines)
    if suffix in (".jsonl", ".ndjson", ".json") or _is_json(text):
        prompts, warnings = _JsonFile(name, text).prompts()
    else:
        prompts = [Prompt(line, f"{name}, line {number}") for number, line in enumerate(lines, start=1) if line]
        warnings = _doubts(name, suffix, prompts)
    if not prompts:
        raise ValueError(f"{name} has no prompts")
    return prompts, warnings


def _decode(path: str, data: bytes) -> str:
    """UTF-8, unless a byte order mark says UTF-16 or UTF-32."""
    unmarked = f"{path} is not text, or is UTF-16 without a byte order mark; save it as UTF-8"
    encoding = json.detect_encoding(data)
    if encoding.endswith(("-le", "-be")):  # no mark: the order was taken from zero bytes, which is right only for ASCII
        raise ValueError(unmarked)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = len(_LINE_END.split(error.object[: error.start].decode(error.encoding)))
        cause = f"is not valid {error.encoding.upper()} ({error.reason})"
        raise ValueError(f"{path}, line {line}, {cause}; save the file as UTF-8") from None
    if "\0" in text:
        line = len(_LINE_END.split(text.partition("\0")[0]))
        raise ValueError(f"{unmarked} (line {line} has a zero byte)")
    return text


def _is_json(text: str) -> bool:
    """Whether it opens with an object that ends a line, or is one array of prompts, or is meant to."""
    if _LIKE_JSON.match(text):
        return True
    text = text.strip()
    try:
        first, end = json.JSONDecoder().raw_decode(text)
    except (ValueError, RecursionError):
        return False
    if isinstance(first, list):
        return end == len(text) and (not first or any(isinstance(item, str | dict) for item in first))
    return isinstance(first, dict) and _END_OF_LINE.match(text, end) is not None


def _doubts(name: str, suffix: str, prompts: list[Prompt]) -> list[str]:
    """Signs that a file was not meant to be read a line at a time."""
    if suffix in (".csv", ".tsv"):
        return [f"{name} is not read as a table: each line is a prompt, with any header, quotes and other columns"]
    for prompt in prompts:
        if _RECORD.match(prompt.text) or _PIECE_OF_JSON.fullmatch(prompt.text.strip()):
            return [f"{prompt.where}, looks like JSON, but the file does not start as JSON, so each line is a prompt"]
    return []


class _JsonFile:
    """Entries one after another, each on any number of lines; or one array of them."""

    def __init__(self, name: str, text: str) -> None:
        self._name, self._text = name, text
        self._newlines = [match.start() for match in re.finditer("\n", text)]

    def prompts(self) -> tuple[list[Prompt], list[str]]:
        entries = self._values()
        if len(entries) == 1 and isinstance(entries[0][1], list):
            entries = self._items(*entries[0])
        prompts, fields = [], set[str]()
        for start, entry in entries:
            record = entry if isinstance(entry, dict) else {"prompt": entry}
            if not isinstance(record.get("prompt"), str):
                wanted = 'each entry must be a JSON string, or an object with a string "prompt"'
                raise ValueError(f"{self._where(start)}: {wanted}; got {json.dumps(entry, ensure_ascii=False):.60}")
            prompts.append(Prompt(record["prompt"], self._where(start)))
            fields.update(record)
        unused = ", ".join(sorted(fields - {"prompt"}))
        return prompts, [f"these fields of {self._name} are not used: {unused}"] if unused else []

    def _values(self) -> list[tuple[int, Any]]:
        """Each with the place where it starts."""
        values, start = [], self._skip_space(0)
        while start < len(self._text):
            value, end = self._value_at(start)
            if isinstance(value, str) and not _END_OF_LINE.match(self._text, end):  # "a ""b"" c" is not three prompts
                raise ValueError(f"{self._where(end)}, is not valid JSON: there is more after the closing quote")
            values.append((start, value))
            start = self._skip_space(end)
        return values

    def _items(self, start: int, array: list[Any]) -> list[tuple[int, Any]]:
        items, separator = [], start
        for item in array:
            start = self._skip_space(separator + 1)
            items.append((start, item))
            separator = self._skip_space(self._value_at(start)[1])
        return items

    def _value_at(self, start: int) -> tuple[Any, int]:
        try:
            return json.JSONDecoder().raw_decode(self._text, start)
        except json.JSONDecodeError as error:
            line = f"line {error.lineno}, " if self._where(error.pos) != self._where(start) else ""
            near = " ".join(self._text[max(error.pos - 20, start) : error.pos + 20].split())
            cause = f"{error.msg.removesuffix(' at')} at {line}character {error.colno}, near {near!r}"
        except (ValueError, RecursionError) as error:  # thousands of digits, or of brackets
            cause = str(error)
        raise ValueError(f"{self._where(start)}, is not valid JSON: {cause}")

    def _skip_space(self, position: int) -> int:
        match = _SPACE.match(self._text, position)
        assert match
        return match.end()

    def _where(self, position: int) -> str:
        return f"{self._name}, line {bisect.bisect_left(self._newlines, position) + 1}"
