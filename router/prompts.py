"""The part of an OpenAI request that decides its tokens, as a body for `/tokenize`."""

from collections.abc import Mapping
from typing import Any, Literal

from kvevents.messages import PromptError, template_kwargs_of, texts_of

Prompt = dict[str, Any]
# A tokenizer can be right about one kind and wrong about another.
Kind = Literal["text", "chat", "tools"]

_CHAT_FIELDS = ("tools", "add_generation_prompt", "continue_final_message", "add_special_tokens")
# With any of these, the engine caches other tokens than the body shows.
_HIDDEN_TOKENS = {
    "prompt_embeds": "embeddings",
    "truncate_prompt_tokens": "truncated",
    "previous_response_id": "stored_conversation",
    "chat_template": "own_template",
    "input_ids": "own_tokens",  # SGLang takes them in place of the messages
}


def prompt_of(body: Mapping[str, Any]) -> Prompt:
    """For a completion, chat or responses body. Its `prompt` may be a list of token ids.

    Raises PromptError if no tokenizer could work out the tokens.
    """
    for field, reason in _HIDDEN_TOKENS.items():
        if body.get(field) is not None:
            raise PromptError(reason, f"`{field}` hides the prompt's tokens")
    try:
        if "messages" in body:
            return _chat(body)
        if "input" in body:
            return _chat(_responses_as_chat(body))
        return _completion(body)
    except PromptError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise PromptError("invalid", f"the body is malformed: {error!r}") from error


def kind_of(prompt: Prompt) -> Kind:
    return "text" if "prompt" in prompt else "tools" if "tools" in prompt else "chat"


def _completion(body: Mapping[str, Any]) -> Prompt:
    prompt = body["prompt"]
    if isinstance(prompt, list) and not isinstance(prompt[0], int):
        if len(prompt) > 1:
            raise PromptError("batch", "the request holds several prompts")
        [prompt] = prompt
    return {"prompt": prompt, "add_special_tokens": body.get("add_special_tokens", True)}


def _chat(body: Mapping[str, Any]) -> Prompt:
    prompt = {field: body[field] for field in _CHAT_FIELDS if body.get(field) is not None}
    if kwargs := template_kwargs_of(body):
        prompt["chat_template_kwargs"] = kwargs
    return prompt | {"messages": [_message(message) for message in body["messages"]]}


def _message(message: dict[str, Any]) -> dict[str, Any]:
    """`/tokenize` knows fewer spellings than the paths that generate."""
    if not isinstance(content := message.get("content"), str | None):
        # This raises for media, which `/tokenize` would download.
        parts = [{"type": "text", "text": text} for text in texts_of(content)]
        message = message | {"content": parts}
    if "reasoning_content" in message and message.get("reasoning") is None:
        message = message | {"reasoning": message["reasoning_content"]}
    return message


def _responses_as_chat(body: Mapping[str, Any]) -> dict[str, Any]:
    messages = []
    if body.get("instructions"):
        messages.append({"role": "system", "content": body["instructions"]})
    items = body["input"]
    for item in [{"role": "user", "content": items}] if isinstance(items, str) else items:
        _add_item(messages, item)
    functions = [tool for tool in body.get("tools") or () if tool["type"] == "function"]
    return {
        "messages": messages,
        "tools": [{"type": "function", "function": tool} for tool in functions] or None,
        "chat_template_kwargs": body.get("chat_template_kwargs"),
        "reasoning_effort": (body.get("reasoning") or {}).get("effort"),
    }


def _add_item(messages: list[dict[str, Any]], item: dict[str, Any]) -> None:
    match item:
        case {"type": "function_call", "call_id": call_id, "name": name, "arguments": arguments}:
            call = {"name": name, "arguments": arguments}
            calls = _assistant_turn(messages).setdefault("tool_calls", [])
            calls.append({"id": call_id, "function": call, "type": "function"})
        case {"type": "function_call_output", "call_id": call_id, "output": output}:
            messages.append({"role": "tool", "content": output, "tool_call_id": call_id})
        case {"type": "reasoning"}:
            text = (item.get("content") or item.get("summary") or [{"text": ""}])[0]["text"]
            _assistant_turn(messages, lacking="reasoning")["reasoning"] = text
        case {"role": "assistant", "content": content}:
            _assistant_turn(messages, lacking="content")["content"] = texts_of(content)[0]
        case {"role": role, "content": content}:
            messages.append({"role": role, "content": content})
        case _:
            raise PromptError("unknown_item", "`input` holds an item of an unknown type")


def _assistant_turn(messages: list[dict[str, Any]], lacking: str = "") -> dict[str, Any]:
    """Reasoning, text and calls that follow one another make up one message."""
    if not messages or messages[-1]["role"] != "assistant" or lacking in messages[-1]:
        messages.append({"role": "assistant"})
    return messages[-1]
