"""Text to tokens and back, with the checkpoint's chat template."""

import datetime
import functools
import json
from collections.abc import Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.sandbox
import tokenizers

from jaxattn.models.checkpoint import Checkpoint


class Tokenizer:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        path = checkpoint.require("tokenizer.json")
        try:
            self._tokenizer = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises nothing narrower
            raise ValueError(f"{path} is damaged: {error}") from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

    @property
    def vocabulary(self) -> dict[str, int]:
        return self._tokenizer.get_vocab()

    def encode(self, prompt: str, *, chat: bool = False) -> list[int]:
        """With `chat`, the prompt is a user's message, and the template supplies the special tokens."""
        try:
            prompt.encode()
        except UnicodeEncodeError:
            raise ValueError(f"a prompt is not valid UTF-8: {prompt[:40]!r}") from None
        text = self._render(prompt) if chat else prompt
        return self._tokenizer.encode(text, add_special_tokens=not chat).ids

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(list(tokens), skip_special_tokens=True)

    def _render(self, prompt: str) -> str:
        try:
            return self._template.render(messages=[{"role": "user", "content": prompt}], add_generation_prompt=True)
        except jinja2.TemplateError as error:
            raise ValueError(f"the chat template of {self._checkpoint.name!r} failed: {error}") from None

    @functools.cached_property
    def _template(self) -> jinja2.Template:
        config = self._checkpoint.json("tokenizer_config.json", optional=True)
        file = self._checkpoint.find("chat_template.jinja")
        source = file.read_text(encoding="utf-8") if file else config.get("chat_template")
        if isinstance(source, list):
            source = {entry["name"]: entry["template"] for entry in source}.get("default")
        if not source:
            raise ValueError(f"model {self._checkpoint.name!r} has no chat template; leave out --chat")
        # A template comes with a download, so it runs in a sandbox.
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
        names: dict[str, Any] = {"raise_exception": _fail, "strftime_now": datetime.datetime.now().strftime}
        for key, token in config.items():
            if key.endswith("_token") and isinstance(token, str | dict):
                names[key] = token["content"] if isinstance(token, dict) else token
        return environment.from_string(source, globals=names)


def _fail(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
