"""A model's tokenizer and chat template: from a request body to the engine's token ids."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
from numpy.typing import NDArray

from kvevents.errors import KVEventsError, first_line
from kvevents.messages import PromptError

__all__ = ["ChatTokenizer", "PromptError", "TokenIds", "TokenizerError"]

TokenIds = NDArray[np.int64]

_FILES = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.*"]


class TokenizerError(KVEventsError):
    """The tokenizer cannot be loaded."""


class ChatTokenizer:
    """Thread-safe. Encoding releases the GIL, so long prompts can go to a thread."""

    def __init__(self, folder: Path) -> None:
        from tokenizers import Tokenizer

        from kvevents.chat_template import ChatTemplate

        config = _read_json(folder / "special_tokens_map.json")
        config |= _read_json(folder / "tokenizer_config.json")
        special_tokens = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in config.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        self._templates = {
            name: ChatTemplate(source, special_tokens)
            for name, source in _template_sources(folder, config).items()
        }
        tokenizer: Any = Tokenizer.from_str(_read_text(folder / "tokenizer.json"))
        self._is_compiled = hasattr(tokenizer, "compile")  # tokenizers 1.0 and later
        # Some files ask for padding or truncation, which engines turn off.
        if self._is_compiled:
            tokenizer.padding = tokenizer.truncation = None
            tokenizer = tokenizer.compile()
        else:
            tokenizer.no_padding()
            tokenizer.no_truncation()
        self._tokenizer = tokenizer
        # Text of this size encodes in under a millisecond: not worth a thread.
        self.quick_bytes = 64_000 if self._is_compiled else 1_000
        self.vocab_size: int = tokenizer.get_vocab_size()
        self.eos_token_id: int | None = tokenizer.token_to_id(special_tokens.get("eos_token", ""))

    @classmethod
    def load(cls, name: str | Path, *, download: bool = True) -> Self:
        """`name` is a folder or a Hugging Face model. Raises TokenizerError."""
        if str(name).startswith((".", "/")) and not Path(name).is_dir():
            raise TokenizerError(f"cannot load the tokenizer of {name}: there is no such folder")
        try:
            return cls(Path(name) if Path(name).is_dir() else _from_hub(str(name), download))
        except ImportError as error:
            raise TokenizerError(f"{error}: pip install 'kvevents[chat]'") from error
        except Exception as error:  # tokenizers raises plain Exception
            cause = first_line(error)
            raise TokenizerError(f"cannot load the tokenizer of {name}: {cause}") from error

    def encode(self, text: str, add_special_tokens: bool = True) -> TokenIds:
        try:
            if self._is_compiled:
                encoding = self._tokenizer.encode(text, add_special_tokens=add_special_tokens)
                return cast(TokenIds, np.from_dlpack(encoding.ids_dlpack))
            # Before 1.0, only the batch calls release the GIL.
            [encoding] = self._tokenizer.encode_batch_fast(
                [text], add_special_tokens=add_special_tokens
            )
        except (TypeError, UnicodeError) as error:
            raise PromptError("invalid", "the prompt is not valid Unicode text") from error
        return np.array(encoding.ids, dtype=np.int64)

    def render_chat(self, body: Mapping[str, Any]) -> str:
        """The prompt of a `/v1/chat/completions` body, as text. Raises PromptError."""
        if body.get("chat_template") is not None:
            raise PromptError("own_template", "a request may not bring its own chat template")
        template = self._templates.get("default")
        if body.get("tools") is not None:
            template = self._templates.get("tool_use", template)
        if template is None:
            raise PromptError("no_template", "this model has no chat template")
        return template.render(body)

    def encode_chat(self, body: Mapping[str, Any]) -> TokenIds:
        """The prompt of a `/v1/chat/completions` body. Raises PromptError."""
        return self.encode(self.render_chat(body), bool(body.get("add_special_tokens", False)))

    def encode_completion(self, body: Mapping[str, Any]) -> TokenIds:
        """The prompt of a `/v1/completions` body whose `prompt` is one string."""
        if not isinstance(body.get("prompt"), str):
            raise PromptError("invalid", "`prompt` must be a string")
        return self.encode(body["prompt"], bool(body.get("add_special_tokens", True)))

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        text: str = self._tokenizer.decode(token_ids, skip_special_tokens=skip_special_tokens)
        return text

    def decode_stream(self, skip_special_tokens: bool = True) -> Callable[[int], str]:
        """A function from each next token to the text it completes: "" inside a character."""
        if self._is_compiled:
            stream = self._tokenizer.decode_stream(skip_special_tokens=skip_special_tokens)
            return lambda token_id: stream.step(token_id) or ""
        from tokenizers import decoders

        stream = cast(Any, decoders).DecodeStream(skip_special_tokens=skip_special_tokens)
        return lambda token_id: stream.step(self._tokenizer, token_id) or ""


def _from_hub(name: str, download: bool) -> Path:
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(name, allow_patterns=_FILES, local_files_only=not download))


def _template_sources(folder: Path, config: dict[str, Any]) -> dict[str, str]:
    if (path := folder / "chat_template.jinja").exists():
        return {"default": _read_text(path)}
    source = (config | _read_json(folder / "chat_template.json")).get("chat_template") or []
    if isinstance(source, str):
        return {"default": source}
    return {named["name"]: named["template"] for named in source}


def _read_text(path: Path) -> str:
    return path.read_text(encoding="utf-8-sig")


def _read_json(path: Path) -> dict[str, Any]:
    return dict(json.loads(_read_text(path))) if path.exists() else {}
