"""Text to tokens and back, with the checkpoint's chat template."""

import functools
from collections.abc import Sequence
from typing import Any

from jaxattn.models.checkpoint import Checkpoint


class Tokenizer:
    """The tokens are those of `tokenizer.json` alone. The checkpoint's other files only shape a chat's text.

    `AutoTokenizer` would pick a class by the model's type, which may rebuild the pipeline or add special tokens, and
    can run a checkpoint's own code. `PreTrainedTokenizerFast` does neither.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        import transformers  # late, because it reads its logging settings as it is imported

        self._checkpoint = checkpoint
        path = checkpoint.require("tokenizer.json")
        try:
            # Without `pad_token=None`, a file that asks for padding would gain a special token.
            self._tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(path), pad_token=None)
        except Exception as error:  # the library raises nothing narrower
            raise ValueError(f"{path} is damaged: {error}") from None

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
        return self._tokenizer.encode(text, add_special_tokens=not chat)

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(list(tokens), skip_special_tokens=True)

    def _render(self, prompt: str) -> str:
        renderer, messages = self._chat_renderer, [{"role": "user", "content": prompt}]
        try:
            return renderer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        except Exception as error:  # a template is a program, in a sandbox, and may raise anything
            raise ValueError(f"the chat template of {self._checkpoint.name!r} failed: {error}") from None

    @functools.cached_property
    def _chat_renderer(self) -> Any:
        """The tokenizer again, with its template and the names of its special tokens."""
        import transformers

        checkpoint = self._checkpoint
        # For a model on the Hub, these calls fetch the files into the folder of tokenizer.json.
        checkpoint.json("tokenizer_config.json", optional=True)
        checkpoint.json("special_tokens_map.json", optional=True)
        checkpoint.find("chat_template.jinja")
        folder = checkpoint.require("tokenizer.json").parent
        try:
            renderer = transformers.PreTrainedTokenizerFast.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:
            raise ValueError(f"the tokenizer's settings in {folder} are damaged: {error}") from None
        template = renderer.chat_template
        if isinstance(template, dict):  # several, by name
            template = template.get("default")
        if not template:
            raise ValueError(f"model {checkpoint.name!r} has no chat template; leave out --chat")
        return renderer
