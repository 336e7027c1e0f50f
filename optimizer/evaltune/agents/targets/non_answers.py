"""Tells a target's answer from an error or a web page that came with a status of success.

Scored as a wrong answer, an outage would fake a loss or a gain. The ground truths, the metrics and `response_format`
show where such a reply can be an honest answer.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import orjson

from evaltune.agents.targets.replies import ANSWER_KEYS, parse, read_reply
from evaltune.models.calls import CallError, Fault
from evaltune.models.catalog import Catalog
from evaltune.spec.cases import Case, Turn
from evaltune.spec.redactor import Redactor
from evaltune.spec.schema.agent import AgentSpec
from evaltune.user_code.standalone.calling import shortened

# What a payload holds beside the candidate's settings.
CASE_FIELDS = ("input", "history", "turns", "files")
_ERROR_KEYS = frozenset({"error", "errors", "errormessage", "error_message", "error_msg", "err", "exception", "fault"})
_NO_ERROR = ("none", "null", "false", "ok")
# What stands beside an error, and is no answer.
_ABOUT_AN_ERROR = re.compile(
    r"err|exception|message|msg|detail|reason|code|status|type|retry|trace|time|path|usage|model|success|^ok$|id$", re.I
)
_DOCUMENT = re.compile(r"\s*(<\?xml[^>]*>\s*|<!--[^>]*>\s*){0,5}<(!doctype\s+html|html|head|body|title)\b", re.I)
_TAG = re.compile(r"</?[a-z][^<>]*>", re.I)
_HEADING = re.compile(r"<(?:title|h1|h2)\b[^<>]*>([^<]*)", re.I)
_PASSWORD_FIELD = re.compile(r"type=[\"']?password", re.I)
_STATUS = (
    r"(?:service |temporarily |currently )+unavailable|bad gateway|gateway time-?out|internal server error"
    r"|too many requests|no healthy upstream|(?:down for|under|undergoing|scheduled) maintenance"
)
_STATUS_LINE = re.compile(rf"\W*(?:\d{{3}}\W+)?(?:{_STATUS})\W*", re.I)
_OUTAGE_WORDS = re.compile(
    rf"{_STATUS}|maintenance|unavailable|be (?:right )?back|back soon|\b(?:sign|log)[ -]?(?:in|on)\b|access denied"
    r"|just a moment|attention required|forbidden|unauthori[sz]ed|not found|application error",
    re.I,
)
_ASKS_FOR_HTML = re.compile(r"html|(web|landing|home) ?page", re.I)
# No page gets a score from these, unless the ground truth is one.
_EXACT_METRICS = ("equality", "numeric", "macro_f1")
_SHORT = 200
_SEARCHED_CHARS = 100_000


def own_fields(spec: AgentSpec, response_format: Any) -> frozenset[str]:
    """The fields of a structured answer that `response_format` or a metric's `response_path` names."""
    schema = response_format if isinstance(response_format, dict) else {}
    paths = filter(None, (metric.response_path for metric in spec.evaluations.metrics))
    return frozenset({*schema.get("properties", {}), *(re.split(r"[.\[]", path)[0] for path in paths)})


def parsed_truth(turn: Turn) -> Any:
    return parse(turn.ground_truth or "")


def _turn_after(case: Case, messages: int) -> Turn:
    for turn in case.turns:
        if (messages := messages - len(turn.history) - 2) < 0:
            break
    return turn


def error_keys(reply: Any) -> set[str]:
    """The fields by which an object says that it is an error."""
    if not isinstance(reply, dict):
        return set()
    found = {k for k, v in reply.items() if k.lower() in _ERROR_KEYS and v and str(v).lower() not in _NO_ERROR}
    found |= {key for key in ("success", "ok") if reply.get(key) is False}
    found |= {key for key in ("status", "type") if reply.get(key) in ("error", "maintenance", "unavailable")}
    found |= {key for key in ("status", "statusCode", "status_code") if reply.get(key) in (429, 500, 502, 503, 504)}
    return found | {key for key in ("message", "detail") if _is_status_line(reply.get(key))}


def reports_failure(body: str) -> bool:
    """For a reply that need hold no answer, such as a deploy hook's."""
    text = body[:_SEARCHED_CHARS]
    page = _OUTAGE_WORDS.search(" ".join(_HEADING.findall(text))) or _PASSWORD_FIELD.search(text)
    return bool(error_keys(parse(text)) or _is_status_line(text) or (_DOCUMENT.match(text) and page))


@dataclass
class _TruthContents:
    """What the suite's ground truths hold."""

    fields: set[str] = field(default_factory=set)
    html: bool = False
    status_lines: bool = False


class ReplyCheck:
    """Sees a target's replies on the driver, and tells whether each is an answer."""

    def __init__(self, catalog: Catalog) -> None:
        self._file, spec = catalog.file, catalog.file.spec
        exact = (getattr(m, "metric", None) in _EXACT_METRICS or m.response_path for m in spec.evaluations.metrics)
        self._pages_cannot_score = bool(spec.response_format) or all(exact)
        # For the answers so far: whether each was a whole web page.
        self._forms: set[bool] = set()

    def answered(self, value: Mapping[str, Any]) -> None:
        if "unreadable" not in value:
            self._forms.add(isinstance(reply := value["reply"], str) and bool(_DOCUMENT.match(reply)))

    def check(self, payload: Mapping[str, Any], value: Mapping[str, Any], case: Case | None) -> None:
        """Raises `CallError` unless the reply is an answer."""
        turn = _turn_after(case, len(payload["history"])) if case else Turn(str(payload["input"]))
        settings = {key: value for key, value in payload.items() if key not in CASE_FIELDS}
        own = own_fields(self._file.spec, payload["response_format"])
        reply, lacks = value["reply"], value.get("lacks")
        text = reply[:_SEARCHED_CHARS] if isinstance(reply, str) else ""
        if _TAG.search(text) or _is_status_line(text) if lacks else self._is_not_the_agents(text, turn, settings):
            # It came from a server in front of the agent, as a 500 or 503 would, so nothing was billed.
            words = self._shown(" ".join(_HEADING.findall(text)) or _TAG.sub(" ", text))
            raise CallError(Fault.SERVER_ERROR, f"it sent a web page in place of an answer: {words}")
        parsed = parse(reply) if isinstance(reply, str) else reply
        if (keys := error_keys(parsed)) and (lacks or self._is_only_an_error(parsed, keys, own)):
            raise CallError(Fault.ERROR_REPLY, f"it sent an error in place of an answer: {self._shown(reply)}")
        if lacks:
            fault, shown = (Fault.CRASH, f": {self._shown(reply)}") if reply else (Fault.ERROR_REPLY, "")
            raise CallError(fault, f"its reply lacks {lacks}{shown}")
        try:
            read_reply(reply, own, parsed_truth(turn))
        except ValueError as error:
            raise CallError(Fault.CRASH, f"its reply cannot be read: {self._shown(str(error))}") from None

    def _is_only_an_error(self, reply: Mapping[str, Any], keys: set[str], own: Collection[str]) -> bool:
        filled = {key for key, value in reply.items() if value not in (None, "", [], {})}
        if filled & {*ANSWER_KEYS, *own}:
            return False
        if fields := {*own, *self._truths.fields}:
            return not filled & fields
        return self._pages_cannot_score or all(_ABOUT_AN_ERROR.search(key) for key in filled - keys)

    def _is_not_the_agents(self, text: str, turn: Turn, settings: Mapping[str, Any]) -> bool:
        truth = turn.ground_truth or ""
        if _is_status_line(_TAG.sub(" ", text) if len(text) < _SHORT else None):
            return not (_is_status_line(truth) or self._truths.status_lines)
        if not _DOCUMENT.match(text):
            return False
        # An agent that is asked for a login page may write one.
        asked = f"{turn.input} {truth}"
        writes_html = _ASKS_FOR_HTML.search(f"{asked} {settings}") or _TAG.search(asked) or self._truths.html
        signs = _OUTAGE_WORDS.findall(" ".join(_HEADING.findall(text)))
        if writes_html or True in self._forms:
            on_topic = _OUTAGE_WORDS.search(asked) or re.search(r"error|password|\b[45]\d\d\b", asked, re.I)
            return bool(signs) and not on_topic
        if signs or _PASSWORD_FIELD.search(text):
            return self._pages_cannot_score or not (truth and truth.lower() in " ".join(signs).lower())
        return self._pages_cannot_score or bool(self._forms)

    def _shown(self, reply: Any) -> str:
        """More is hidden in a message than the worker hid in the reply, which might have been scored."""
        text = reply if isinstance(reply, str) else orjson.dumps(reply).decode()
        return shortened(self._redact(text[:_SEARCHED_CHARS]))

    @cached_property
    def _redact(self) -> Redactor:
        return Redactor(self._file.environment, self._file.secrets, self._file.harmless)

    @cached_property
    def _truths(self) -> _TruthContents:
        """Gathered only once a reply looks wrong, which in most runs none does."""
        found = _TruthContents()
        for turn in (turn for case in self._file.cases_read for turn in case.turns):
            found.fields.update(truth if isinstance(truth := parsed_truth(turn), dict) else ())
            found.html = found.html or bool(_TAG.search(turn.ground_truth or ""))
            found.status_lines = found.status_lines or _is_status_line(turn.ground_truth)
        return found


def _is_status_line(text: Any) -> bool:
    return isinstance(text, str) and len(text) < _SHORT and bool(_STATUS_LINE.fullmatch(text))
