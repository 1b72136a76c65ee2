"""The `json` verifier: the answer is JSON that fits a schema, and equals the task's answer if it has one."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jsonschema import Draft202012Validator, SchemaError, validators
from jsonschema.exceptions import best_match
from referencing import Registry

from verigrad.errors import InputError
from verigrad.text_file import read_text
from verigrad.verifiers.stated import stated_answer
from verigrad.verifiers.verdict import Verdict, malformed, right, wrong

MAX_SCHEMA_BYTES = 2**20


def prepare(schema: Any = None) -> dict[str, Any]:
    """`schema` is the schema itself, or its file."""
    name = schema if isinstance(schema, str) else "The json verifier's schema"
    try:
        schema = json.loads(read_text(Path(schema), MAX_SCHEMA_BYTES)) if isinstance(schema, str) else schema
        return {"schema": None if schema is None else _validator(schema)}
    except (ValueError, TypeError, RecursionError, SchemaError) as error:
        raise InputError(f"{name}: is not a valid JSON Schema: {getattr(error, 'message', error)}.") from error


def _validator(schema: Any) -> Any:
    kind = validators.validator_for(schema, Draft202012Validator)
    kind.check_schema(schema)
    # With an empty registry, a $ref is never fetched from the network.
    return kind(schema, registry=Registry())


def _refuse(word: str) -> None:
    raise ValueError(f"{word} is not a JSON value")


def _number(text: str) -> float:
    return int(value) if (value := float(text)).is_integer() else value


_DECODER = json.JSONDecoder(parse_constant=_refuse, parse_float=_number)


def verify(task: Mapping[str, Any], completion: str, *, schema: Any = None) -> Verdict:
    if own := task.get("schema"):
        schema = _validator(json.loads(own) if isinstance(own, str) else own)
    expected = _spelled(_DECODER.decode(task["answer"])) if task.get("answer") else None
    if schema is None and expected is None:
        raise ValueError("there is no schema, and the task has no answer")

    text = stated_answer(completion)
    if "```" in text and not text.startswith(("{", "[", '"')):
        text = text.partition("```")[2].removeprefix("json").lstrip()
    try:
        value, end = _DECODER.raw_decode(text)
        if not isinstance(value, dict | list) and text[end:].partition("\n")[0].strip(" .`"):
            raise ValueError("more text follows on the value's line")
        given = _spelled(value)
    except (ValueError, RecursionError) as error:
        return malformed(f"The answer is not valid JSON: {error}.")
    if schema is not None and (fault := best_match(schema.iter_errors(value))):
        return wrong(f"The answer does not fit the schema at {fault.json_path}: {fault.message[:200]}.", given)
    if expected not in (None, given):
        return wrong("The answer is valid, but its values are not the right ones.", given)
    return right("The answer is valid.", given)


def _spelled(value: Any) -> str:
    """Compared as text, since in Python True equals 1."""
    return json.dumps(value, sort_keys=True)
