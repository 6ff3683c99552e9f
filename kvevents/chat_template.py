"""From a chat request to the text that vLLM would tokenize for it."""

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, ClassVar

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from kvevents.errors import KVEventsError
from kvevents.messages import Message, PromptError, conversation_of, template_kwargs_of, tools_of

_CUT_MARK = "KVEVENTS_CONTINUE_HERE "


class ChatTemplate:
    """A model's Jinja template. It comes from a model hub, so it runs in a sandbox."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(
            special_tokens, raise_exception=_refuse, strftime_now=_strftime_now
        )
        try:
            tree = environment.parse(source)
            self._wants_parts = _loops_over_content(tree)
            self._template = environment.from_string(tree)
        except TemplateError as error:
            raise KVEventsError(f"the chat template does not compile: {error}") from error
        self._knows_developer = "'developer'" in source or '"developer"' in source

    def render(self, body: Mapping[str, Any]) -> str:
        """Raises PromptError if the body is malformed or the template refuses it."""
        try:
            messages = conversation_of(body, self._wants_parts, self._knows_developer)
            variables = template_kwargs_of(body) | {
                "messages": messages,
                "tools": tools_of(body),
                "add_generation_prompt": body.get("add_generation_prompt", True),
            }
            variables.setdefault("documents", None)
            if not body.get("continue_final_message"):
                return self._template.render(variables)
            _mark_end(messages[-1])
            return _cut_at_mark(self._template.render(variables))
        except PromptError:
            raise
        except Exception as error:  # A template is a program: it can raise anything.
            raise PromptError("invalid", f"the chat cannot be rendered: {error}") from error


class _GenerationTag(Extension):
    """`{% generation %}` marks text for training masks, and changes no output."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    # Jinja's own filter sorts keys and escapes HTML.
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _refuse(message: str) -> None:
    raise TemplateError(message)


def _strftime_now(layout: str) -> str:
    return datetime.now().strftime(layout)


def _loops_over_content(tree: nodes.Template) -> bool:
    """Such a template is given each message's content as a list of parts, others as a string."""
    given_content = {
        call.node.name
        for call in tree.find_all(nodes.Call)
        if isinstance(call.node, nodes.Name)
        and any(map(_is_content_field, [*call.args, *(named.value for named in call.kwargs)]))
    }
    loops = list(tree.find_all(nodes.For))
    in_macros = set()
    for macro in tree.find_all(nodes.Macro):
        parameters = {parameter.name for parameter in macro.args}
        for loop in macro.find_all(nodes.For):
            in_macros.add(id(loop))
            if macro.name in given_content and getattr(loop.iter, "name", None) in parameters:
                return True
    return any(
        _is_content_field(loop.iter)
        or (id(loop) not in in_macros and loop.iter == nodes.Name("content", "load"))
        for loop in loops
    )


def _is_content_field(node: nodes.Node | None) -> bool:
    match node:
        case nodes.Filter() | nodes.Test() | nodes.Getitem(arg=nodes.Slice()):
            return _is_content_field(node.node)
        case nodes.Getattr(node=nodes.Name(), attr="content"):
            return True
        case nodes.Getitem(node=nodes.Name(), arg=nodes.Const(value="content")):
            return True
    return False


def _mark_end(message: Message) -> None:
    if isinstance(message["content"], str):
        message["content"] += _CUT_MARK
    else:
        message["content"][-1]["text"] += _CUT_MARK


def _cut_at_mark(text: str) -> str:
    """A template that trimmed the mark's space would have trimmed the message's too."""
    end = text.rindex(_CUT_MARK.rstrip())
    return text[:end] if text.startswith(_CUT_MARK, end) else text[:end].rstrip()
