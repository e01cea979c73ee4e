"""The command, on a real model. The first run downloads it."""

import json
import re
import shutil

import pytest
import torch
import transformers

from jaxattn.cli.commands import DEFAULT_MODEL, main
from jaxattn.models.checkpoint import Checkpoint
from tests.models.tiny import save_tiny

PROMPTS = [
    "Hi",
    "The capital of France is",
    "def fibonacci(n):\n    ",
    "Übersetze ins Englische: „Grüße aus Köln“ 🙂",
    "Count on: " + ", ".join(map(str, range(1, 45))) + ",",
    "A paged cache stores keys and values in blocks, so that requests of any length can share one pool. " * 14,
    "Q: What is 12 times 12?\nA:",
    "<|im_start|>user\nSay yes.<|im_end|>\n<|im_start|>assistant\n",
]


@pytest.fixture(scope="module")
def greedy():
    tokenizer = transformers.AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)

    def generate(prompt, count, chat=False):
        if chat:
            message = [{"role": "user", "content": prompt}]
            inputs = tokenizer.apply_chat_template(message, add_generation_prompt=True, return_tensors="pt")
        else:
            inputs = tokenizer(prompt, return_tensors="pt")
        ids = model.generate(**inputs, do_sample=False, max_new_tokens=count)[0, inputs["input_ids"].shape[1] :]
        return {"prompt": prompt, "token_ids": ids.tolist(), "text": tokenizer.decode(ids, skip_special_tokens=True)}

    return generate


@pytest.mark.model
@pytest.mark.parametrize(
    ("name", "prompts", "count", "more", "events"),
    [
        ("cpu", PROMPTS, 16, "", ""),
        ("xla", PROMPTS, 16, "", ""),
        (
            "cpu",
            [*PROMPTS[1:5], PROMPTS[4]],
            16,
            "--speculate 3 --chunk-size 37 --num-pages 12",
            "cached preemptions accepted",
        ),
        ("cpu", ["Name a planet."], 8, f"--chat --draft-model {DEFAULT_MODEL} --chunk-size 5", "accepted"),
        ("cpu", PROMPTS[1:3], 6, "--tensor-parallel 3 --chunk-size 2", ""),
        ("triton-interpret", PROMPTS[1:2], 3, "", ""),
    ],
    ids=["cpu", "xla", "lookup, prefix hits, preemption", "chat and a draft model", "3 devices", "triton-interpret"],
)
def test_float32_tokens_equal_those_of_transformers(greedy, capsys, name, prompts, count, more, events):
    flags = ["--json", "--dtype", "float32", "--backend", name, "--max-new-tokens", str(count), *more.split()]
    chat = "--chat" in flags
    assert main(["generate", *flags, *prompts]) == 0
    out, err = capsys.readouterr()
    assert [json.loads(line) for line in out.splitlines()] == [greedy(prompt, count, chat) for prompt in prompts]
    assert all(event in err.lower() for event in events.split())
    assert re.fullmatch(rf"Backend {name} on cpu: \d+ new tokens in .* tokens/s", err.splitlines()[-1])


@pytest.mark.model
def test_the_mosaic_kernels_run_the_real_model(greedy, capsys):
    flags = ["--json", "--dtype", "bfloat16", "--backend", "mosaic-interpret", "--max-new-tokens", "2"]
    assert main(["generate", *flags, PROMPTS[1]]) == 0
    assert json.loads(capsys.readouterr().out) == greedy(PROMPTS[1], 2)


@pytest.fixture
def folder(tmp_path):
    save_tiny(tmp_path, vocab_size=49152, hidden_size=16)
    shutil.copy(Checkpoint(DEFAULT_MODEL).require("tokenizer.json"), tmp_path)
    return tmp_path


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


@pytest.mark.long
def test_sampling_from_a_file_of_prompts_one_of_which_can_never_fit(folder, capsys):
    prompts = [{"prompt": text, "id": 1} for text in ("word " * 40, "one", "one")]
    (folder / "prompts.jsonl").write_text("\r\n".join(map(json.dumps, prompts)), "utf-8-sig")
    flags = f"--model {folder} --prompts {folder}/prompts.jsonl --dtype bfloat16 --kv-dtype fp8 --num-pages 2 "
    flags += "--max-new-tokens 3 --chunk-size 3 --temperature 5 --top-p 0.9 --seed"
    answers = []
    for seed in "1", "1", "2":
        assert main(["generate", *flags.split(), seed]) == 1
        out, err = capsys.readouterr()
        answers.append(out.split("> one\n")[1:])
    assert answers[0] == answers[1] != answers[2] and len(set(answers[0])) == 2
    assert "prompt 1 is refused: it needs 3 pages" in err and "not used: id" in err and "6 new tokens" in err


@pytest.mark.long
def test_prompts_come_from_every_place_and_a_refused_one_stops_no_other(folder, capsys):
    (folder / "a").write_text("three\n" + "word " * 600)
    (folder / "b").write_text("four")
    flags = f"--model {folder} --prompts {folder}/a --prompts {folder}/b --json --max-new-tokens 1 --speculate {10**11}"
    assert main(["generate", "one", *flags.split(), "", "two"]) == 1
    out, err = capsys.readouterr()
    assert [json.loads(line)["prompt"] for line in out.splitlines()] == ["one", "two", "three", "four"]
    assert "prompt 2 is empty" in err and "prompt 5 does not fit" in err
    for mistake in ["--sed", "1"], ["--model", ""], ["--prompts", ""]:
        with pytest.raises(SystemExit, match="2"):
            main(["generate", "one", *mistake])


@pytest.mark.parametrize(
    ("damage", "arguments", "message"),
    [
        (shutil.rmtree, ["hi"], "is not a folder"),
        (lambda f: (f / "config.json").unlink(), ["hi"], "has no config.json"),
        (lambda f: (f / "config.json").write_text("{"), ["hi"], "is not valid JSON"),
        (lambda f: edit_config(f, model_type="t5"), ["hi"], "unsupported architecture 't5'"),
        (lambda f: edit_config(f, num_hidden_layers=3), ["hi"], "has no tensor model.layers.2"),
        (lambda f: edit_config(f, intermediate_size=8), ["hi"], "but config.json implies"),
        (lambda f: min(f.glob("*.safetensors")).write_bytes(b"cut short"), ["hi"], "is damaged"),
        (lambda f: (f / "tokenizer.json").write_text("[]"), ["hi"], "is damaged"),
        (None, ["word " * 500], "prompt 1 does not fit: it has 501 tokens and may get 64 more"),
        (None, [""], "prompt 1 is empty"),
        (None, ["--draft-model", DEFAULT_MODEL, "--speculate", "0", "hi"], "a --speculate of at least 1"),
        (None, ["caf\udce9"], "not valid UTF-8"),
        (None, ["--temperature", "nan", "hi"], "temperature must be"),
        (None, ["--tensor-parallel", "3", "hi"], "cannot be divided among 3 devices"),
        (None, ["--top-p", "0.5", "hi"], "needs a --temperature"),
        (None, ["--prompts", "missing.txt"], "No such file"),
        (lambda f: edit_config(f, vocab_size=49153), ["--draft-model", DEFAULT_MODEL, "hi"], "the vocabulary of"),
        (None, ["--chat", "hi"], "has no chat template"),
        (None, ["--backend", "triton", "hi"], "needs an NVIDIA GPU"),
        (None, ["--backend", "mosaic-interpret", "--dtype", "float32", "hi"], "multiplies in bfloat16 or float16"),
    ],
)
def test_errors_are_one_line(folder, capsys, damage, arguments, message):
    if damage:
        damage(folder)
    capsys.readouterr()
    assert main(["generate", "--model", str(folder), *arguments]) == 1
    out, err = capsys.readouterr()
    assert not out and err.count("\n") == 1 and message in err


@pytest.mark.machine_code
def test_report(capsys):
    assert main(["report", "--workload", "long", "--backend", "triton", "mosaic"]) == 0
    out = capsys.readouterr().out
    assert "536,870,920 updated in place, all in CUDA graphs" in out
    triton, mosaic = ["write", "schedule", "attention", "merge"], ["schedule", "write", "merge", "mosaic_decode"]
    assert re.findall(r"^  (\w+?)(?:_kernel)? +\d+ +\d+ +0 ", out, re.MULTILINE) == [*triton, *mosaic]
