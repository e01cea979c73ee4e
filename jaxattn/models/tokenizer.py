"""Text to tokens and back, with the checkpoint's chat template."""

from collections.abc import Sequence
from typing import Any

import tokenizers

from jaxattn.models.caveats import warn
from jaxattn.models.checkpoint import Checkpoint

_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_TEMPLATES = ("chat_template.jinja", "additional_chat_templates/default.jinja")


class Tokenizer:
    """The checkpoint's tokenizer as `AutoTokenizer` builds it, without running any code of the checkpoint's."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        import transformers  # late, because it reads its logging settings as it is imported

        self._checkpoint = checkpoint
        path = checkpoint.require("tokenizer.json")
        try:
            stored = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises nothing narrower
            raise ValueError(f"{path} is damaged: {error}") from None
        self.vocabulary: dict[str, int] = stored.get_vocab()
        self._damage: str | None = None
        try:
            # For a model on the Hub, these calls fetch the files into the folder of tokenizer.json.
            settings = [checkpoint.json(file, optional=True) for file in _SETTINGS]
            for file in _TEMPLATES:
                checkpoint.find(file)
            self._tokenizer = _load(checkpoint, stored)
        except OSError:  # a file that could not be fetched is not damaged
            raise
        except Exception as error:  # the classes of transformers may raise anything
            self._damage = f"the tokenizer's settings in {path.parent} are damaged: {error}"
            warn(f"{self._damage}; tokenizer.json is used alone")
            settings = [{}]
            # Without `pad_token=None`, a file that asks for padding would gain a special token.
            self._tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=stored, pad_token=None)
        self._names_its_end = any(each.get("eos_token") for each in settings)
        if settings[0].get("auto_map"):
            warn("the code that auto_map in tokenizer_config.json names is not run; the tokens are tokenizer.json's")

    @property
    def stop_tokens(self) -> frozenset[int]:
        """The model's end tokens and the tokenizer's, as in vLLM."""
        # Where no file names one, a class has its own, and adds it to a vocabulary that lacks it.
        is_real = self._names_its_end or self._tokenizer.eos_token in self.vocabulary
        own = self._tokenizer.eos_token_id if is_real else None
        return self._checkpoint.stop_tokens() | (set() if own is None else {own})

    def encode(self, prompt: str, *, chat: bool = False) -> list[int]:
        """With `chat`, the prompt is a user's message, and the template supplies the special tokens."""
        try:
            prompt.encode()
        except UnicodeEncodeError:
            raise ValueError(f"a prompt is not valid UTF-8: {prompt[:40]!r}") from None
        text = self._render(prompt) if chat else prompt
        try:
            return self._tokenizer.encode(text, add_special_tokens=not chat)
        except Exception as error:  # the library raises nothing narrower
            raise ValueError(f"the tokenizer of {self._checkpoint.name!r} failed on {prompt[:40]!r}: {error}") from None

    def decode(self, tokens: Sequence[int], after: Sequence[int] = ()) -> str:
        """The text that `tokens` add to that of `after`. Alone, they may lose the space that they begin with."""
        before, whole = self._text(after), self._text([*after, *tokens])
        return whole.removeprefix(before) if whole.startswith(before) else self._text(tokens)

    def _text(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(list(tokens), skip_special_tokens=True)

    def _render(self, prompt: str) -> str:
        if self._damage:
            raise ValueError(self._damage)
        template = self._tokenizer.chat_template
        if isinstance(template, dict):  # several, by name
            template = template.get("default")
        # A processor's file, which vLLM reads too.
        template = template or self._checkpoint.json("chat_template.json", optional=True).get("chat_template")
        if not template:
            raise ValueError(f"model {self._checkpoint.name!r} has no chat template; leave out --chat")
        messages = [{"role": "user", "content": prompt}]
        try:
            return self._tokenizer.apply_chat_template(
                messages, chat_template=template, add_generation_prompt=True, tokenize=False
            )
        except Exception as error:  # a template is a program, in a sandbox, and may raise anything
            raise ValueError(f"the chat template of {self._checkpoint.name!r} failed: {error}") from None


def _load(checkpoint: Checkpoint, stored: tokenizers.Tokenizer) -> Any:
    """What `AutoTokenizer` builds, unless that needs the checkpoint's code or is another kind than the stored one."""
    import transformers

    folder = checkpoint.require("tokenizer.json").parent
    model = checkpoint.json("config.json", optional=True)
    if model and not checkpoint.json("tokenizer_config.json", optional=True).get("auto_map"):
        # Only the fields that choose the class, so that an odd setting for training does not stop it.
        choice = {"tokenizer_class": model.get("tokenizer_class"), "name_or_path": checkpoint.name}
        config = transformers.AutoConfig.for_model(model["model_type"], **choice)
        chosen = transformers.AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
        # A class builds its own kind of pipeline around any vocabulary. Around another kind's, that loses text.
        if hasattr(chosen, "backend_tokenizer") and _kind(chosen.backend_tokenizer) == _kind(stored):
            return chosen
    return transformers.PreTrainedTokenizerFast.from_pretrained(folder, trust_remote_code=False)


def _kind(tokenizer: tokenizers.Tokenizer) -> tuple[type, bool]:
    return type(tokenizer.model), isinstance(tokenizer.decoder, tokenizers.decoders.ByteLevel)
