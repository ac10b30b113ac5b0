"""A body of the wrong shape costs little, and its error is short and does not repeat it."""

from collections.abc import Callable
from typing import Any, NoReturn

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from pydantic_core import SchemaValidator, core_schema
from vllm.entrypoints.serve.exception_handling.handlers.validation import clean_loc_for_param

from ...errors import RequestError

_COLLECTIONS = ("list", "tuple", "set", "frozenset", "dict")
_NOT_SCHEMAS = ("metadata", "serialization", "default")
_SHOWN = 3


def shorten_validation(app: FastAPI) -> None:
    """pydantic describes every wrong item in a list: 0.1 ms and a kilobyte for each two bytes.

    pydantic can stop at the first wrong item only if the schema says so, and these are vLLM's.
    """
    for route in app.routes:
        if adapter := getattr(getattr(route, "body_field", None), "_type_adapter", None):
            schema = _rewritten(adapter.core_schema, _failing_fast)
            if getattr(route, "path", None) == "/v1/responses":
                schema = core_schema.no_info_before_validator_function(_without_nulls, schema)
            schema = core_schema.no_info_wrap_validator_function(_checked, schema)
            adapter.validator = SchemaValidator(schema, _use_prebuilt=False)
    app.exception_handler(RequestValidationError)(_refuse)


def _rewritten(schema: Any, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Any:
    """A copy of a core schema, with `change` applied to each of its parts."""
    if type(schema) in (list, tuple):
        return type(schema)(_rewritten(part, change) for part in schema)
    if not isinstance(schema, dict):
        return schema
    return change({k: v if k in _NOT_SCHEMAS else _rewritten(v, change) for k, v in schema.items()})


def _checked(body: Any, validate: Callable[[Any], Any]) -> Any:
    """Some of vLLM's checks run before the types are known, and raise on a wrong type."""
    try:
        request = validate(body)
    except (AttributeError, LookupError) as error:
        raise ValueError("a field has the wrong type. /openapi.json lists the types.") from error
    template = getattr(request, "chat_template_kwargs", None)  # Unchecked on other routes.
    if isinstance(template, dict) and template.get("tokenize"):
        # The template would then tokenize, before `prompt_limit` sees the text.
        raise ValueError("chat_template_kwargs.tokenize is the server's to set. Remove it.")
    return request


def _without_nulls(body: Any) -> Any:
    """In the Responses API, null means the default.

    vLLM accepts `"background": null`, and then cannot answer.
    """
    return {k: v for k, v in body.items() if v is not None} if isinstance(body, dict) else body


def _failing_fast(schema: dict[str, Any]) -> dict[str, Any]:
    return schema | {"fail_fast": True} if schema.get("type") in _COLLECTIONS else schema


async def _refuse(_: Request, failure: RequestValidationError) -> NoReturn:
    errors = failure.errors()
    if errors[0]["type"] == "json_invalid":
        problem, place = errors[0]["ctx"]["error"], errors[0]["loc"][-1]
        raise RequestError(400, f"The body is not valid JSON: {problem} (character {place}).")
    # Each member of a union reports its own error. The client probably meant the member
    # that has no missing field, so that error comes first.
    problems = dict.fromkeys(
        (_place(error["loc"]), error["msg"].removeprefix("Value error, "))
        for error in sorted(errors, key=lambda error: error["type"] == "missing")
    )
    shown = list(problems)[:_SHOWN]
    message = "; ".join(f"{place or 'body'}: {problem}" for place, problem in shown)
    raise RequestError(400, message, shown[0][0] or None)


def _place(location: tuple[Any, ...]) -> str:
    return str(clean_loc_for_param(location)).removeprefix("body").lstrip(".")
