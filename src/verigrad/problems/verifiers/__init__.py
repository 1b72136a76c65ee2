"""Verdicts, and the verifiers that belong to no task family."""

# The name in `pipelines.yaml`, and the module, which is imported only when it is asked for.
BUILT_IN = {
    "exact": "exact",
    "math": "maths",
    "choice": "choice",
    "regex": "pattern",
    "json": "json_schema",
    "format": "tags",
}
NEED_AN_ANSWER = ("auto", "exact", "choice", "math")
