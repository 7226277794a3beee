"""The rewards `json_schema` and `json_match`: the completion's JSON is valid under a schema, or equals the answer."""

import json
import math
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from plain_grpo.config import Config
from plain_grpo.errors import UserError
from plain_grpo.tasks.code_text import after_thinking, blocks
from rewards import Text, text_of
from rollout import Row

NO_JSON = object()  # None would be JSON's null
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\\n]|\\.)*+"?|[][{}]')


def json_match(completions: list[Text], rendered_prompts: list[str], answer: list | None = None) -> list[float | None]:
    """1 if the JSON equals the row's `answer`, which may be stored as JSON text."""
    rewards: list[float | None] = []
    for completion, prompt, gold in zip(completions, rendered_prompts, answer or [None] * len(completions)):
        value = json_in(after_thinking(text_of(completion), prompt))
        readings = [gold, _parse(gold)] if isinstance(gold, str) else [gold]
        rewards.append(None if gold is None else float(value is not NO_JSON and any(same(value, r) for r in readings)))
    return rewards


def json_schema(completions: list[Text], rendered_prompts: list[str], schema: list | None = None) -> list[float | None]:
    """1 if the JSON is valid under the row's `schema`."""
    rewards: list[float | None] = []
    for completion, prompt, cell in zip(completions, rendered_prompts, schema or [None] * len(completions)):
        if cell in (None, ""):
            rewards.append(None)
            continue
        value = json_in(after_thinking(text_of(completion), prompt))
        try:
            rewards.append(float(value is not NO_JSON and _validator(_as_text(cell)).is_valid(value)))
        except (RecursionError, OverflowError):  # nested too deeply, or a number too large, to be checked
            rewards.append(0.0)
    return rewards


def same(a: Any, b: Any) -> bool:
    """As JSON values: the order of keys does not matter and 1 is 1.0, but true is not 1."""
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(same(a[key], b[key]) for key in a)
    if isinstance(a, list) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(same, a, b))
    return a == b and isinstance(a, bool) == isinstance(b, bool)


def json_in(reply: str) -> Any:
    """The whole reply, or else its last block of JSON, or else the longest object or array in its prose."""
    if (value := _parse(reply)) is not NO_JSON:
        return value
    parts = blocks(reply)
    for language in ("json", ""):
        values = [_parse(block.text) for block in parts if block.language == language]
        if values and (language or values[-1] is not NO_JSON):
            return values[-1]
    prose = "".join(block.text for block in parts if block.language is None)
    spans, depth, start, at = [], 0, 0, 0  # only outermost ones: a part of a broken object is not an answer
    while token := (_STRING_OR_BRACKET if depth else re.compile(r"[{[]")).search(prose, at):
        start, at = start if depth else token.start(), token.end()
        depth += (token[0] in "{[") - (token[0] in "}]")
        if not depth and _parse(prose[start:at]) is not NO_JSON:
            spans.append(prose[start:at])
    return _parse(max(reversed(spans), key=len, default=""))


def _parse(text: str) -> Any:
    def finite(number: str) -> float:
        if not math.isfinite(value := float(number)):
            raise ValueError(number)
        return value

    try:
        return json.loads(text, parse_float=finite, parse_constant=finite)
    except (ValueError, RecursionError):
        return NO_JSON


def load_match(cfg: Config, rows: list[Row]) -> Callable:
    if rows and all(row.get("answer") is None for row in rows):
        raise UserError("the reward `json_match` needs `answer`, and no row has it. --answer_column names its column.")
    for number, row in enumerate(rows, 1):
        answer = row.get("answer")
        if isinstance(answer, str) and answer.lstrip().startswith(("{", "[")) and _parse(answer) is NO_JSON:
            place = getattr(row, "place", f"row {number}")
            raise UserError(f"{place}: the answer {answer!r:.100} is not valid JSON, which `json_match` needs.")
    return json_match


def load_schema(cfg: Config, rows: list[Row]) -> Callable:
    try:
        from jsonschema import SchemaError
        from referencing.exceptions import Unresolvable
    except ImportError:
        raise UserError("the reward `json_schema` needs a library. Run `pip install jsonschema`.") from None
    if rows and all(row.get("schema") in (None, "") for row in rows):
        raise UserError("the reward `json_schema` needs the column `schema`, and no row has it.")
    for number, row in enumerate(rows, 1):
        place = getattr(row, "place", f"row {number}")
        try:
            if row.get("schema") not in (None, ""):
                _validator(_as_text(row["schema"]))
        except SchemaError as error:
            raise UserError(f"{place}: the schema is not valid at {error.json_path}: {error.message:.200}.") from None
        except Unresolvable as error:
            raise UserError(
                f"{place}: the schema refers to {error.ref}, which is not in it. Nothing is fetched: put it in `$defs`."
            ) from None
        except (ValueError, TypeError) as error:
            raise UserError(f"{place}: the schema is not a JSON object ({error}).") from None
    return json_schema


def _as_text(schema: Any) -> str:
    return schema if isinstance(schema, str) else json.dumps(schema)


@lru_cache(maxsize=4096)
def _validator(text: str) -> Any:
    from jsonschema import Draft202012Validator, validators
    from jsonschema_specifications import REGISTRY  # the drafts' own schemas. It cannot fetch others
    from referencing import Resource
    from referencing.jsonschema import DRAFT202012

    def follow_references(resource: Resource, resolver: Any) -> None:
        for keyword in ("$ref", "$dynamicRef"):
            if isinstance(resource.contents, dict) and keyword in resource.contents:
                resolver.lookup(resource.contents[keyword])
        for part in resource.subresources():
            follow_references(part, resolver.in_subresource(part))

    schema = json.loads(text)
    if not isinstance(schema, dict | bool):
        raise ValueError(f"it is {text:.60}")
    draft = validators.validator_for(schema, default=Draft202012Validator)
    draft.check_schema(schema)
    root = Resource.from_contents(schema, default_specification=DRAFT202012)
    follow_references(root, REGISTRY.resolver_with_root(root))
    return draft(schema, registry=REGISTRY)
