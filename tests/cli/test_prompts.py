import pytest

from jaxattn.cli.prompts import read_prompts

WANT = ["Grüße\u2028aus Köln", '  "quoted" {x}']
LINES = {"txt": WANT, "jsonl": ['{"prompt": "Grüße\u2028aus Köln"}', '"  \\"quoted\\" {x}"']}


@pytest.mark.parametrize("kind", LINES)
@pytest.mark.parametrize(
    ("encoding", "newline", "end"),
    [("utf-8", "\n", ""), ("utf-8-sig", "\r\n", "\r\n \r\n"), ("utf-16", "\r\n\r\n", "\r\n"), ("utf-8", "\r", "\r")],
)
def test_files_as_editors_save_them(tmp_path, kind, encoding, newline, end):
    for name in kind, "unknown":
        (path := tmp_path / f"prompts.{name}").write_bytes((newline.join(LINES[kind]) + end).encode(encoding))
        assert read_prompts(str(path)) == (WANT, set())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_byte_order_mark_names_the_encoding(tmp_path, encoding):
    (tmp_path / "a.txt").write_bytes("\ufeff一二\nthree 🙂".encode(encoding))
    assert read_prompts(str(tmp_path / "a.txt")) == (["一二", "three 🙂"], set())


def test_a_json_array_and_its_other_fields(tmp_path):
    (tmp_path / "a.json").write_text('[\n  "one",\n  {"prompt": "two", "id": 2}\n]')
    assert read_prompts(str(tmp_path / "a.json")) == (["one", "two"], {"id"})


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
        ("a.jsonl", b'"one"\n{"text": "two"}', 'line 2: each line must be .* "prompt"'),
    ],
)
def test_bad_files(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_prompts(str(tmp_path / name))
