"""OpenAI messages and tools, in the shape in which vLLM hands them to a chat template."""

import json
from collections.abc import Mapping
from typing import Any

from kvevents.errors import KVEventsError

Message = dict[str, Any]

# The key that holds the text, for each type of content part that has only text.
_TEXT_KEYS = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
    "thinking": "thinking",
}
# This line of a system message changes on every request, so vLLM drops it.
_BILLING_LINE = "x-anthropic-billing-header"


class PromptError(KVEventsError, ValueError):
    """A request whose tokens cannot be worked out. `reason` is one word, fit for a metric."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


def conversation_of(
    body: Mapping[str, Any], as_parts: bool = False, knows_developer: bool = True
) -> list[Message]:
    if not isinstance(body.get("messages"), list) or not body["messages"]:
        raise PromptError("invalid", "`messages` must be a list of at least one message")
    messages = [_message(message, as_parts) for message in body["messages"]]
    if knows_developer or all(message["role"] != "developer" for message in messages):
        return messages
    return _developer_as_system(messages)


def tools_of(body: Mapping[str, Any]) -> list[dict[str, Any]] | None:
    """Templates print tools as JSON, so the keys and their order must be vLLM's."""
    if body.get("tools") is None:
        return None
    tools = []
    for tool in body["tools"]:
        given = tool["function"]
        function = {key: given.get(key) for key in ("name", "description", "parameters")}
        if given.get("strict") is not None:
            function["strict"] = given["strict"]
        tools.append({"type": "function", "function": function})
    return tools


def template_kwargs_of(body: Mapping[str, Any]) -> dict[str, Any]:
    """`chat_template_kwargs`, with the request's own fields that reach the template."""
    kwargs = dict(body.get("chat_template_kwargs") or {})
    if body.get("documents") is not None:
        kwargs["documents"] = body["documents"]
    if (effort := body.get("reasoning_effort")) is not None:
        kwargs["reasoning_effort"] = effort
        kwargs.setdefault("enable_thinking", effort != "none")
    return kwargs


def texts_of(content: str | list[Any] | None) -> list[str]:
    """The text of each part. Raises PromptError for an image or other media."""
    if isinstance(content, str):
        return [content]
    texts = []
    for part in content or ():
        if isinstance(part, str):
            texts.append(part)
        elif (key := _TEXT_KEYS.get(part.get("type"))) is None:
            raise PromptError("multimodal", "only text content is supported")
        elif part.get(key) is not None:
            texts.append(part[key])
    return texts


def _message(given: Message, as_parts: bool) -> Message:
    role = given["role"]
    texts = texts_of(given.get("content"))
    if role == "system":
        texts = [_without_billing_line(text) for text in texts]
    if as_parts and role != "tool":
        message: Message = {"role": role, "content": [{"type": "text", "text": t} for t in texts]}
    else:
        message = {"role": role, "content": "\n".join(filter(None, texts))}

    if role == "assistant":
        if given.get("tool_calls"):
            message["tool_calls"] = [_tool_call(call) for call in given["tool_calls"]]
        if (reasoning := given.get("reasoning") or given.get("reasoning_content")) is not None:
            message["reasoning"] = message["reasoning_content"] = reasoning
    elif role == "tool" and "tool_call_id" in given:
        message["tool_call_id"] = given["tool_call_id"]
    if isinstance(given.get("name"), str):
        message["name"] = given["name"]
    return message


def _without_billing_line(text: str) -> str:
    return text.partition("\n")[2] if text.startswith(_BILLING_LINE) else text


def _tool_call(call: Message) -> Message:
    """Templates expect the arguments as an object. Anything else counts as an empty one."""
    arguments = call["function"].get("arguments")
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except ValueError:
            arguments = None
    function = call["function"] | {"arguments": arguments if isinstance(arguments, dict) else {}}
    return call | {"function": function}


def _developer_as_system(messages: list[Message]) -> list[Message]:
    """All instructions become one system message, at the start."""
    instructions = [m for m in messages if m["role"] in ("system", "developer")]
    others = [m for m in messages if m["role"] not in ("system", "developer")]
    if len(instructions) == 1 and instructions[0] is messages[0]:
        return [messages[0] | {"role": "system"}, *others]
    texts = ("\n".join(texts_of(message["content"])) for message in instructions)
    return [{"role": "system", "content": "\n\n".join(filter(None, texts))}, *others]
