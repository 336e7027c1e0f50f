"""Chat messages, as the providers' APIs, their fine-tuning files, ShareGPT and LangChain write them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from evaltune.spec.case_files.attachments import Attachments
from evaltune.spec.case_files.values import as_text, is_list, listed, looks_structured, plain, structure_in
from evaltune.spec.cases import Case, ExpectedTool, LoggedMessage, case_id
from evaltune.spec.media import Media

_ROLES: dict[str, Any] = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "ai", "gpt", "model", "bot"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_call_output", "reasoning"), None),
}
_CONTENT_KEYS = ("content", "value", "parts", "tool_calls")
# A part's `type`, or for Gemini and Bedrock its key.
_CALLS = {"tool_use", "toolUse", "functionCall", "function_call"}
_SKIPPED_PARTS = {
    *("tool_result", "toolResult", "functionResponse", "function_response", "cachePoint"),
    *("thinking", "redacted_thinking", "reasoning", "reasoningContent"),
}


class Conversation(NamedTuple):
    history: tuple[LoggedMessage, ...]
    question: LoggedMessage
    # What the assistant said and called after the question.
    answer: str | None
    tools: tuple[ExpectedTool, ...]


def is_conversation(value: Any) -> bool:
    first = _message(value[0]) if is_list(value) and len(value) else None
    return isinstance(first, Mapping) and _speaker(first) in _ROLES and any(key in first for key in _CONTENT_KEYS)


def unwrapped(value: Any) -> Any:
    """Tracing tools log a conversation as {"messages": [...]}."""
    return value.get("messages") if isinstance(value, Mapping) and len(value) == 1 else value


def check_system(fields: Mapping[str, Any]) -> None:
    """For a `system` that was meant as the field. Beside a plain input, a table's is a column of the user's own."""
    if fields.get("system") and not is_conversation(fields.get("messages") or unwrapped(fields.get("input"))):
        raise ValueError(
            "`system` goes only with `messages`. Make it a named input, and write {{system}} in the instructions."
        )


def read_conversation(messages: Any, system: Any, attachments: Attachments, replies: Sequence[Any]) -> Conversation:
    if not is_conversation(messages):
        raise ValueError("`messages` must be a list such as [{role: user, content: Hello}].")
    if replies:
        messages = [*listed(messages)[: _answer_start(messages)], *replies]
    said: list[LoggedMessage] = []
    tools: list[ExpectedTool] = []
    # Gemini's system instruction has the form of a message.
    system = system.get("parts", system) if isinstance(system, Mapping) else system
    for number, message in enumerate(map(_message, [{"role": "system", "content": system}, *messages])):
        try:
            if not isinstance(message, Mapping) or _speaker(message) not in _ROLES:
                raise ValueError("the role must be system, user, assistant or tool.")
            if not (role := _ROLES[_speaker(message)]):
                continue
            text, media, called = _content(message, attachments)
        except ValueError as error:
            raise ValueError(f"in message {number}, {error}") from None
        if role == "user" and (text or media):
            tools.clear()
        tools += called
        # What an assistant says as it calls a tool is not its answer.
        if (text or media) and not called:
            _append(said, LoggedMessage(role, text, media))
    if not (asked := [index for index, each in enumerate(said) if each.role == "user"]):
        raise ValueError("the conversation has no message of the user's. Add one.")
    after = said[asked[-1] + 1 :]
    history = (*said[: asked[-1]], *(each for each in after if each.role == "system"))
    answer = next((each.text for each in after[::-1] if each.role == "assistant"), None)
    return Conversation(history, said[asked[-1]], answer, tuple(tools))


def replies_in(value: Any) -> list[Any]:
    """The assistant's messages, if an expected answer was logged as those and not as its text."""
    value = unwrapped(structure_in(value) if isinstance(value, str) and looks_structured(value) else value)
    messages = listed(value)
    return messages[_answer_start(messages) :] if is_conversation(messages) else []


def shared_system(cases: Sequence[Case]) -> str | None:
    """The system message of a fine-tuning file: most cases begin with it, and none with another."""
    firsts = (case.turns[0].history[0] for case in cases if case.turns[0].history)
    found = [first.text for first in firsts if first.role == "system"]
    return found[0] if len(set(found)) == 1 and 2 * len(found) > len(cases) else None


def without_shared_system(cases: Sequence[Case]) -> Sequence[Case]:
    """It is the agent's old prompt, whose place its instructions take."""
    return list(map(_without_system, cases)) if shared_system(cases) else cases


def _without_system(case: Case) -> Case:
    first, *rest = case.turns
    if not first.history or first.history[0].role != "system":
        return case
    turns = (replace(first, history=first.history[1:]), *rest)
    return replace(case, id=case_id(turns), turns=turns)


def is_answered(messages: Any) -> bool:
    return _answer_start(messages) < len(messages)


def _answer_start(messages: Any) -> int:
    """The place after the user's last message."""
    roles = (_ROLES.get(_speaker(each)) if isinstance(each, Mapping) else None for each in map(_message, messages))
    return max((place for place, role in enumerate(roles, 1) if role == "user"), default=0)


def _message(logged: Any) -> Any:
    """With its role and content at the top."""
    if not isinstance(logged, Mapping) or "role" in logged:
        return logged
    # LangChain's two ways to save one.
    if isinstance(inner := logged.get("kwargs") or logged.get("data"), Mapping) and "content" in inner:
        return {"type": logged.get("type"), **inner}
    # In OpenAI's Responses API, a call stands between the messages.
    return {"role": "assistant", "tool_calls": [logged]} if logged.get("type") == "function_call" else logged


def _speaker(message: Mapping[str, Any]) -> str:
    return str(message.get("role") or message.get("from") or message.get("type")).lower()


def _append(said: list[LoggedMessage], message: LoggedMessage) -> None:
    """Some providers refuse two messages of one role in a row."""
    if said and said[-1].role == message.role:
        last = said.pop()
        message = LoggedMessage(last.role, f"{last.text}\n\n{message.text}".strip(), last.media + message.media)
    said.append(message)


def _content(message: Mapping[str, Any], attachments: Attachments) -> tuple[str, tuple[Media, ...], list[ExpectedTool]]:
    content = next((message[key] for key in _CONTENT_KEYS[:3] if message.get(key) is not None), None)
    texts, media = [], []
    tools = [_tool(call.get("function") or call) for call in _parts(message.get("tool_calls"))]
    # An answer may be logged as the JSON object that it is.
    for part in _parts(content) if is_list(content) else [{"text": content}]:
        kinds = {str(part.get("type")), *part}
        if "text" in part:
            texts += [] if part.get("thought") else [as_text(part["text"])]
        elif call := kinds & _CALLS:
            tools.append(_tool(part.get(call.pop(), part)))
        elif not kinds & _SKIPPED_PARTS:
            media.append(attachments.media(_source(part)))
    return "\n\n".join(filter(None, texts)), tuple(media), tools


def _parts(value: Any) -> list[dict[str, Any]]:
    """Without the empty keys that Parquet gives each part for the others' sake."""
    parts = [] if value is None else [each if isinstance(each, Mapping) else {"text": each} for each in listed(value)]
    return [{key: item for key, item in part.items() if item is not None} for part in parts]


def _source(part: Mapping[str, Any]) -> Any:
    keys = ("image_url", "source", "file", "inline_data", "inlineData", "image", "document")
    holder = next((part[key] for key in keys if key in part), part)
    if not isinstance(holder, Mapping):
        return holder
    # Bedrock goes one level deeper.
    holder = holder["source"] if isinstance(holder.get("source"), Mapping) else holder
    data = next(filter(None, map(holder.get, ("file_data", "data", "base64", "bytes"))), None)
    if isinstance(data, str):
        return data if data.startswith("data:") else f"data:,{data}"
    if source := data or holder.get("url") or holder.get("path"):
        return source
    kind = part.get("type") or ", ".join(part)
    raise ValueError(f"a part of type '{kind}' is not supported. Use text, or an image or a PDF as base64 or a path.")


def _tool(call: Any) -> ExpectedTool:
    if not isinstance(call, Mapping) or not isinstance(call.get("name"), str):
        raise ValueError("a tool call has no name. Add one.")
    arguments = call.get("arguments") or call.get("input") or call.get("args")
    arguments = structure_in(arguments) if isinstance(arguments, str) else arguments
    return ExpectedTool(call["name"], plain(arguments) if isinstance(arguments, Mapping) else None)
