"""Make a body of the wrong shape cheap to refuse, with a short error that does not repeat it.

With the request models of vLLM 0.32 to 0.36, pydantic describes every wrong item in a list, at
0.1 ms and a kilobyte for each two bytes. Only a model's own schema can make it stop early.
"""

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
    for route in app.routes:
        if adapter := getattr(getattr(route, "body_field", None), "_type_adapter", None):
            schema = _failing_fast(adapter.core_schema)
            if getattr(route, "path", None) == "/v1/responses":
                schema = core_schema.no_info_before_validator_function(_without_nulls, schema)
            schema = core_schema.no_info_wrap_validator_function(_checked, schema)
            adapter.validator = SchemaValidator(schema, _use_prebuilt=False)
    app.exception_handler(RequestValidationError)(_refuse)


def _failing_fast(schema: Any) -> Any:
    """A copy of a core schema, or of a part of one, whose collections stop at a wrong item."""
    if type(schema) in (list, tuple):
        return type(schema)(map(_failing_fast, schema))
    if not isinstance(schema, dict):
        return schema
    copy = {k: v if k in _NOT_SCHEMAS else _failing_fast(v) for k, v in schema.items()}
    return copy | {"fail_fast": True} if copy.get("type") in _COLLECTIONS else copy


def _checked(body: object, validate: Callable[[object], object]) -> object:
    """Some of vLLM's checks run before the types are known, and raise on a wrong type."""
    try:
        request = validate(body)
    except (AttributeError, LookupError) as error:
        raise ValueError("a field has the wrong type. /openapi.json lists the types.") from error
    template = getattr(request, "chat_template_kwargs", None)  # Any type on some routes.
    if isinstance(template, dict) and template.get("tokenize"):
        # The template would then tokenize, before `limit_prompt_size` sees the text.
        raise ValueError("chat_template_kwargs.tokenize is the server's to set. Remove it.")
    return request


def _without_nulls(body: object) -> object:
    """In the Responses API null means the default, but vLLM fails on `"background": null`."""
    return {k: v for k, v in body.items() if v is not None} if isinstance(body, dict) else body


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


def _place(location: tuple[int | str, ...]) -> str:
    return str(clean_loc_for_param(location)).removeprefix("body").lstrip(".")
