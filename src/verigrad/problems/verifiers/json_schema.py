"""The `json` verifier: the answer is JSON that fits a schema, and equals the task's answer if it has one."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jsonschema import Draft202012Validator, SchemaError, validators
from jsonschema.exceptions import best_match
from referencing import Registry

from verigrad.problems.verifiers.json_value import read_reference, stated_value
from verigrad.problems.verifiers.verdict import malformed, right, wrong
from verigrad.types import Verdict
from verigrad.util.errors import InputError
from verigrad.util.text_file import read_text

MAX_SCHEMA_BYTES = 2**20


def prepare(schema: Any = None) -> dict[str, Any]:
    """Load and check the verifier's option `schema`, which is the schema itself or its file."""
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


def verify(task: Mapping[str, Any], completion: str, *, schema: Any = None) -> Verdict:
    if own := task.get("schema"):
        schema = _validator(json.loads(own) if isinstance(own, str) else own)
    expected = _spelled(read_reference(task["answer"])) if task.get("answer") else None
    if schema is None and expected is None:
        raise ValueError("there is no schema, and the task has no answer")

    try:
        value = stated_value(completion)
        given = _spelled(value)
    except (ValueError, RecursionError) as error:
        return malformed(f"The answer is not one valid JSON value: {error}.")
    try:
        fault = best_match(schema.iter_errors(value)) if schema is not None else None
    except (RecursionError, OverflowError):
        return malformed("The answer is nested too deeply, or holds too large a number.")
    if fault:
        return wrong(f"The answer does not fit the schema at {fault.json_path}: {fault.message[:200]}.", given)
    if expected not in (None, given):
        return wrong("The answer is valid, but its values are not the right ones.", given)
    return right("The answer is valid.", given)


def _spelled(value: Any) -> str:
    """A value as text, which is how values are compared, since in Python True equals 1."""
    return json.dumps(value, sort_keys=True)
