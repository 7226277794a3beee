"""The rewards `json_schema` and `json_match`: the completion's JSON is valid under a schema, or equals the answer."""

import json
import math
import re
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from functools import lru_cache
from typing import Any

from plain_grpo.config import Config
from plain_grpo.errors import UserError
from plain_grpo.tasks.graders.code_text import blocks, reply_in
from plain_grpo.tasks.prompts import without_nulls
from plain_grpo.tasks.rows import Padded, cell_at, place_of, rows_in
from rewards import Text, text_of
from rollout import Row

NO_JSON = object()  # None would be JSON's null
MAX_SECONDS = 1.0  # of CPU time for one validation. A pattern may take for ever on a text that nearly matches
_ENVELOPES = ("json_schema", "function", "schema", "parameters", "input_schema")  # as chat APIs wrap a schema
_ANYTHING: list = [None, True, 7, -0.5, "", "Some text.", [], [7], {}, {"a": 7}]
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\\n]|\\.)*+"?|[][{}]')


def json_match(completions: list[Text], rendered_prompts: list[str], answer: list | None = None) -> list[float | None]:
    """1 if the JSON equals the row's `answer`, which may be stored as JSON text."""
    rewards: list[float | None] = []
    for completion, prompt, gold in zip(completions, rendered_prompts, answer or [None] * len(completions)):
        value = json_in(reply_in(text_of(completion), prompt))
        readings = [gold, _parse(gold)] if isinstance(gold, str) else [gold]
        rewards.append(None if gold is None else float(value is not NO_JSON and any(same(value, r) for r in readings)))
    return rewards


def json_schema(completions: list[Text], rendered_prompts: list[str], **columns: Any) -> list[float | None]:
    """1 if the JSON is valid under the row's `schema`."""
    rewards: list[float | None] = []
    for completion, prompt, row in zip(completions, rendered_prompts, rows_in(columns, len(completions))):
        if not (schema := schema_of(row)):
            rewards.append(None)
            continue
        value, validator = json_in(reply_in(text_of(completion), prompt)), _validator(schema)
        try:
            with _time_limit():
                valid = value is not NO_JSON and validator.is_valid(value)
        except (RecursionError, OverflowError, TimeoutError):  # too deep, too large or too slow to be checked
            valid = False
        rewards.append(float(valid))
    return rewards


def schema_of(row: Row) -> str:
    """As JSON text, or "" if the row has none."""
    if isinstance(schema := cell_at(row, "schema"), Padded):
        schema = without_nulls(schema)
    return "" if schema is None else schema if isinstance(schema, str) else json.dumps(schema)


@contextmanager
def _time_limit() -> Iterator[None]:
    """Only a signal can stop Python's regular expressions."""

    def give_up(*_: object) -> None:
        raise TimeoutError

    previous = signal.signal(signal.SIGVTALRM, give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, MAX_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)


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
    filled = {path for row in rows for path, value in _padded_cells(row.get("answer")) if value is not None}
    for number, row in enumerate(rows, 1):
        answer, place = row.get("answer"), place_of(row, number)
        if isinstance(answer, str) and answer.lstrip().startswith(("{", "[")) and not is_json(answer):
            raise UserError(f"{place}: the answer {answer!r:.100} is not valid JSON, which `json_match` needs.")
        if unsure := [path for path, value in _padded_cells(answer) if value is None and path in filled]:
            raise UserError(
                f"{place}: answer{unsure[0]} is null, which may be meant or may be padding: Parquet and data sets pad "
                "each object with the other rows' keys. Store each answer as JSON text, or use a JSONL file."
            )
    return json_match


def _padded_cells(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    for item in value if isinstance(value, list) else ():
        yield from _padded_cells(item, path)
    for key, item in value.items() if isinstance(value, Padded) else ():
        yield f"{path}.{key}", item
        yield from _padded_cells(item, f"{path}.{key}")


def is_json(answer: Any) -> bool:
    """Whether it is an object or an array, as it is or as text."""
    return isinstance(_parse(answer) if isinstance(answer, str) else answer, dict | list)


def load_schema(cfg: Config, rows: list[Row]) -> Callable:
    try:
        from jsonschema import SchemaError
        from referencing.exceptions import Unresolvable
    except ImportError:
        raise UserError("the reward `json_schema` needs a library. Run `pip install jsonschema`.") from None
    for number, row in enumerate(rows, 1):
        place = place_of(row, number)
        try:
            if (schema := schema_of(row)) and all(map(_validator(schema).is_valid, _ANYTHING)):
                raise UserError(
                    f"{place}: any JSON is valid under the schema {schema:.100}. Write it as a JSON Schema, such as "
                    '{"type": "object", "properties": {"age": {"type": "integer"}}, "required": ["age"]}.'
                )
        except SchemaError as error:
            raise UserError(f"{place}: the schema is not valid at {error.json_path}: {error.message:.200}.") from None
        except Unresolvable as error:
            raise UserError(
                f"{place}: the schema refers to {error.ref}, which is not in it. Nothing is fetched: put it in `$defs`."
            ) from None
        except (ValueError, TypeError) as error:
            raise UserError(f"{place}: the schema is not a JSON object ({error}).") from None
    return json_schema


def _unwrapped(schema: Any) -> Any:
    """Out of its envelope, and with the type that its author took for granted: `required` alone lets 7 pass."""
    if not isinstance(schema, dict):
        return schema
    inner = next((schema[key] for key in _ENVELOPES if isinstance(schema.get(key), dict)), None)
    if inner is not None and schema.get("type") in (None, "json_schema", "function") and "properties" not in schema:
        return _unwrapped(inner)
    implied = "object" if schema.keys() & {"properties", "required"} else "array" if "items" in schema else None
    return {"type": implied} | schema if implied else schema


@lru_cache(maxsize=4096)
def _validator(text: str) -> Any:
    from jsonschema import Draft202012Validator, ValidationError, validators
    from jsonschema_specifications import REGISTRY  # the drafts' own schemas. It cannot fetch others
    from referencing import Resource
    from referencing.jsonschema import DRAFT202012

    def follow_references(resource: Resource, resolver: Any) -> None:
        for keyword in ("$ref", "$dynamicRef"):
            if isinstance(resource.contents, dict) and keyword in resource.contents:
                resolver.lookup(resource.contents[keyword])
        for part in resource.subresources():
            follow_references(part, resolver.in_subresource(part))

    def multiple_of(validator: Any, unit: float, value: Any, schema: dict) -> Iterator[Exception]:
        """In decimals, as both are written. In binary, 19.99 is no multiple of 0.01."""
        if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(unit)):
            yield ValidationError(f"{value} is not a multiple of {unit}")

    schema = _unwrapped(json.loads(text))
    if not isinstance(schema, dict | bool):
        raise ValueError(f"it is {text:.60}")
    draft = validators.validator_for(schema, default=Draft202012Validator)
    draft.check_schema(schema)
    root = Resource.from_contents(schema, default_specification=DRAFT202012)
    follow_references(root, REGISTRY.resolver_with_root(root))
    if isinstance(schema, dict):
        schema.pop("$schema", None)  # a reference to the root would go back to the draft's own validator
    return validators.extend(draft, {"multipleOf": multiple_of})(schema, registry=REGISTRY)
