import io
import json
import sys

import pytest

from jaxattn.cli.prompts import read_prompts

WANT = ["Grüße\u2028aus Köln", '  "quoted" {x}']
LINES = {"txt": WANT, "jsonl": ['{"prompt": "Grüße\u2028aus Köln"}', '"  \\"quoted\\" {x}"']}


def read(path):
    prompts, warnings = read_prompts(str(path))
    return [prompt.text for prompt in prompts], warnings


@pytest.fixture
def pipe(monkeypatch):
    return lambda text: monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))


@pytest.mark.parametrize("kind", LINES)
@pytest.mark.parametrize(
    ("encoding", "newline", "end"),
    [("utf-8", "\n", ""), ("utf-8-sig", "\r\n", "\r\n \r\n"), ("utf-16", "\r\n\r\n", "\r\n"), ("utf-8", "\r", "\r")],
)
def test_files_as_editors_save_them(tmp_path, kind, encoding, newline, end):
    for name in kind, "unknown":
        (path := tmp_path / f"prompts.{name}").write_bytes((newline.join(LINES[kind]) + end).encode(encoding))
        assert read(path) == (WANT, [])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_byte_order_mark_names_the_encoding(tmp_path, encoding):
    (tmp_path / "a.txt").write_bytes("\ufeff一二\nthree 🙂".encode(encoding))
    assert read(tmp_path / "a.txt") == (["一二", "three 🙂"], [])


def test_a_json_array_and_its_other_fields(tmp_path):
    (tmp_path / "a.json").write_text('[\n  "one",\n  {"prompt": "two", "id": 2}\n]')
    assert read(tmp_path / "a.json") == (["one", "two"], [f"these fields of {tmp_path}/a.json are not used: id"])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"one\ncaf\xe9\n", "line 2, is not valid UTF-8"),
        ("a.txt", "one".encode("utf-16-le"), "without a byte order mark"),
        ("a.txt", "一二三".encode("utf-16-le"), "without a byte order mark"),  # its first byte is 0, as if big-endian
        ("a.txt", "Да, да".encode("utf-16-le"), "without a byte order mark"),  # valid UTF-8, with NULs
        ("a.txt", "one".encode("utf-32-be"), "without a byte order mark"),
        ("a.txt", b"\xef\xbb\xbfone\n\xe9", r"a\.txt, line 2, is not valid UTF-8 \(.*\); save the file as UTF-8"),
        ("a.txt", "\u010a\ntwo".encode("utf-16")[:-1], r"line 2, is not valid UTF-16.* \(truncated data\)"),
        ("a.txt", b" \n", "has no prompts"),
        ("a.txt", b'{"prompt": "one",}', "line 1, is not valid JSON"),
        ("a.jsonl", b'"one"\n{"text": "two"}', 'line 2: each entry must be .* "prompt"; got {"text": "two"}'),
        ("a.txt", b"one\rtwo\rcaf\xe9", "line 3, is not valid UTF-8"),
        ("a.txt", b"one\ntwo\0", "line 2 has a zero byte"),
        ("a.txt", b"[]", "has no prompts"),
        ("a.txt", b'\n[\n"one",\n"two"\n"three"]', "line 2, is not valid JSON: .* at line 5, character 1"),
        ("a.txt", b'["one",\n"two"', "line 1, is not valid JSON"),
        ("a.txt", b'["one", "two",]', 'line 1, is not valid JSON: .* near .*"two",]'),
        ("a.json", b'```json\n["one"]\n```', "line 1, is not valid JSON: .* near '```json"),
        ("a.txt", b"{'prompt': 'one'}", "line 1, is not valid JSON: .* double quotes"),
        ("a.txt", b'[\n"one",\n\n2]', "line 4: each entry must be .* got 2"),
        ("a.txt", b'{\n"prompts": ["one"]\n}', 'line 1: each entry must be .* got {"prompts"'),
        ("a.jsonl", b'"one"\n{"prompt": "two"\n"three"', "line 2, is not valid JSON"),
        ("a.jsonl", b'"one"\n"a ""b"" c"', "line 2, is not valid JSON: there is more after the closing quote"),
        ("a.jsonl", b'["one"]\n["two"]', "line 1: each entry must be"),
        pytest.param("a.json", b"[" * 200_000, "line 1, is not valid JSON", id="too deep"),
    ],
)
def test_bad_files(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_prompts(str(tmp_path / name))


RECORDS = [{"prompt": text} for text in WANT]
FORMS = {
    "an array on one line": json.dumps(WANT),
    "an indented array": json.dumps(WANT, indent=2),
    "an array of objects": json.dumps(RECORDS),
    "an indented array of objects": json.dumps(RECORDS, indent="\t", ensure_ascii=False),
    "an array with an item to a line": "[" + ",\n ".join(map(json.dumps, RECORDS)) + "]",
    "indented objects, as from jq": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "files joined without a line end": "\ufeff".join(map(json.dumps, RECORDS)),
}


@pytest.mark.parametrize("form", FORMS)
def test_json_in_any_layout_under_any_name_and_on_standard_input(tmp_path, pipe, form):
    for text in FORMS[form], "\ufeff\r\n" + FORMS[form].replace("\n", " \r\n") + "\r\n":
        pipe(text)
        assert read("-") == (WANT, [])
        for name in "a.json", "a.JSONL", "a.txt":
            (tmp_path / name).write_bytes(text.encode())
            assert read(tmp_path / name) == (WANT, [])


def test_one_indented_object(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps(RECORDS[0], indent=4))
    assert read(tmp_path / "a.json") == (WANT[:1], [])


@pytest.mark.parametrize(
    "first",
    [
        "[INST] Hi [/INST]",
        "[1, 2, 3]",
        '["b", "a"] sorted is',
        '["b", "a"]',
        '{"a": 1} in YAML is',
        "{name}, hi",
        '"Hi"',
    ],
)
def test_text_that_only_starts_like_json_stays_text(pipe, first):
    pipe(f"{first}\ntwo\n")
    assert read("-")[0] == [first, "two"]


@pytest.mark.parametrize("text", ["\na\n\nb", '\n"a"\n\n"b"', '[\n"a"\n,\n{\n"prompt": "b"}]'])
def test_a_prompt_knows_its_line(tmp_path, text):
    (path := tmp_path / ("a.json" if '"' in text else "a.txt")).write_text(text)
    assert read_prompts(str(path))[0] == [("a", f"{path}, line 2"), ("b", f"{path}, line 4")]


@pytest.mark.parametrize(
    ("name", "text", "warning"),
    [
        ("a.csv", 'prompt\n"a, b"', "is not read as a table"),
        ("a.txt", 'Title\n{"prompt": "a"}', "line 2, looks like JSON"),
        ("a.txt", '```json\n[\n"a"\n]\n```', "line 2, looks like JSON"),
        ("a.txt", '// exported\n["a", "b"]', "line 2, looks like JSON"),
    ],
)
def test_lines_that_may_not_be_meant_as_prompts_get_a_warning(tmp_path, name, text, warning):
    (tmp_path / name).write_text(text)
    prompts, (said,) = read(tmp_path / name)
    assert prompts == text.split("\n") and warning in said
