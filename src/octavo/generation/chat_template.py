"""Render a conversation with a model's chat template, in the dialect of `transformers`.

A template comes with a download, so it is data: it runs in Jinja's sandbox.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from octavo.errors import InvalidModelError, InvalidValueError


class _GenerationBlocks(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter would escape HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationBlocks]
        )
        environment.filters["tojson"] = _to_json
        functions = {
            "raise_exception": _refuse,
            "strftime_now": lambda pattern: datetime.now().strftime(pattern),
        }
        try:
            self._template = environment.from_string(source, {**special_tokens, **functions})
        except (TemplateError, RecursionError) as error:
            raise InvalidModelError(f"the model's chat template is malformed: {error}") from None

    def render(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
        """Return the text up to where the assistant's answer starts."""
        defaults = {"add_generation_prompt": True, "tools": None, "documents": None}
        try:
            return self._template.render({**defaults, **variables, "messages": messages})
        except Exception as error:  # A template's expressions may raise anything.
            raise InvalidValueError(
                f"the model's chat template cannot render these messages: {error}"
            ) from None
