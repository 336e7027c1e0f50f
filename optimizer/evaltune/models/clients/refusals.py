"""What to send in place of a request that a provider has refused for something that the user did not ask for.

A *lesson* is plain JSON: what a refusal showed about the model. It changes requests on their way out, never payloads,
so a call's key in the ledger does not depend on what was learned.
"""

import re
from collections.abc import Mapping
from typing import Any

from evaltune.models.calls import CallError, Fault
from evaltune.models.clients.client import Client, Request
from evaltune.models.schemas import is_closable, with_schema_shown
from evaltune.spec.identity import digest

Lessons = Mapping[str, Any]

_SAMPLING = {"temperature": re.compile("temperature", re.I), "top_p": re.compile("top[_ -]?p", re.I)}
_SCHEMA = re.compile(
    r"schema|response[_ ]?(format|mime)|output_?config|output.format|structured.output|json mode", re.I
)
_NO_SYSTEM = re.compile(r"support '?(system|developer)|(system|developer) (role|instruction)s? (is |are )?not", re.I)
_TOO_MANY_TOKENS = re.compile(r"max(imum)?[_ ]?(completion|output|new)?[_ ]?tokens", re.I)
_TOO_HIGH = re.compile(r"too large|exceed|at most|range|less than|greater than|must be <|> \d", re.I)
_ENCRYPTED = re.compile(r"encrypted.content|'include'", re.I)
_RESPONSES = re.compile("v1/responses|Responses API", re.I)
# Chat Completions has fields that Responses lacks, such as `seed`, and takes a lower limit.
_CHAT_ONLY = re.compile(r"not supported with the Responses API|Unknown parameter|integer_below_min_value", re.I)
_FEWEST_TOKENS = 256
_OPTIONS = ("flavor", "limit", "encrypted")


def adapted(payload: Mapping[str, Any], client: Client, lessons: Lessons) -> dict[str, Any]:
    """The request to send. Its `warnings` say what the user should know about the changes."""
    request = {**payload, **client.options(payload), "warnings": {}}
    name, droppable = payload["model"], payload.get("droppable", {})
    if lessons:
        request |= {option: lessons[option] for option in _OPTIONS if option in lessons}
        for setting in (setting for setting in _SAMPLING if setting in droppable and setting in lessons):
            del request[setting]
            if droppable[setting]:
                request["warnings"][setting] = f"{name} refuses {setting}, so it is not sent. Remove it."
        if "max_tokens" in droppable:
            request["max_tokens"] = min(payload["max_tokens"], lessons.get("max_tokens", payload["max_tokens"]))
    if "schema" in payload and (
        (client.closes_objects and not is_closable(payload["schema"])) or (lessons and _schema_name(payload) in lessons)
    ):
        request["system"] = with_schema_shown(payload.get("system", ""), request.pop("schema"))
        request["warnings"]["schema"] = (
            f"{name} cannot enforce a response schema of this run. It gets the schema in its instructions, "
            "and its answers are checked against it."
        )
    if "system" in lessons and "system" in request:
        first, *rest = request["messages"]
        request["messages"] = [first | {"content": f"{request.pop('system')}\n\n{first['content']}"}, *rest]
    return request


def lesson_from(error: CallError, request: Request, client: Client) -> Lessons:
    """A guess at what to change, which only an answer confirms: an error may quote a case."""
    message, droppable = error.message, request.get("droppable", {})
    if "limit" in request and not client.api.api and (flavor := _other_api(error, request)):
        return {"flavor": flavor}
    if error.fault != Fault.REJECTED:
        return {}
    if named := [name for name in _named_sampling(message, request) if name in droppable]:
        return dict.fromkeys(named, False)
    if request.get("encrypted") and _ENCRYPTED.search(message):
        return {"encrypted": False}
    if "max_tokens" in droppable and _TOO_MANY_TOKENS.search(message) and _TOO_HIGH.search(message):
        return _lower_limit(message, request["max_tokens"])
    if "max_completion_tokens" in message and request["flavor"] == "chat" and not _TOO_HIGH.search(message):
        return {"limit": "max_completion_tokens" if request["limit"] == "max_tokens" else "max_tokens"}
    if "system" in request and _NO_SYSTEM.search(message):
        return {"system": False}
    return {_schema_name(request): False} if "schema" in request and _SCHEMA.search(message) else {}


def may_teach(message: str) -> bool:
    """For a refusal whose request is not at hand."""
    patterns = (*_SAMPLING.values(), _SCHEMA, _NO_SYSTEM, _TOO_MANY_TOKENS, _ENCRYPTED, _RESPONSES, _CHAT_ONLY)
    return any(pattern.search(message) for pattern in patterns)


def with_advice(error: CallError, request: Request) -> CallError:
    """For a refusal of what the user wrote, which is never dropped."""
    if error.fault != Fault.REJECTED:
        return error
    if named := _named_sampling(error.message, request):
        advice = f"{request['model']} refuses this {named[0]}. Remove it, and set or tune model.effort instead."
    elif request["flavor"] == "chat" and _RESPONSES.search(error.message):
        advice = f"{request['model']} needs the Responses API. Set `api: responses` in its block."
    else:
        return error
    return CallError(error.fault, f"{advice} {error.message}")


def _named_sampling(message: str, request: Request) -> list[str]:
    return [name for name, pattern in _SAMPLING.items() if name in request and pattern.search(message)]


def _other_api(error: CallError, request: Request) -> str | None:
    missing = re.search(r"HTTP 40[45]:", error.message)
    if request["flavor"] == "responses":
        return "chat" if missing or _CHAT_ONLY.search(error.message) else None
    points_there = _RESPONSES.search(error.message)
    return "responses" if points_there and (missing or error.fault == Fault.REJECTED) else None


def _lower_limit(message: str, sent: int) -> Lessons:
    """The highest number below the one sent is the model's limit. A context's size is none, so that halves it."""
    numbers = [int(digits) for digits in re.findall(r"\b\d{4,7}\b", message) if int(digits) < sent]
    limit = max(numbers) if numbers and "context" not in message else sent // 2
    return {"max_tokens": limit} if limit >= _FEWEST_TOKENS else {}


def _schema_name(payload: Mapping[str, Any]) -> str:
    """Some models refuse only certain schemas, and some only a schema beside tools."""
    return f"schema/{digest(payload['schema'], 'tools' in payload)}"
