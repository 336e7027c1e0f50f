"""A case: one input, or one conversation, with what is expected."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal

import orjson

from evaltune.spec.media import Media

# Ids name cases in stored runs, so fields that format 1 lacked count only where they are used.
_UNUSED_FIELDS = b',"any_of":[],"inputs":null,"history":[],"media":[]}'


class WrittenList(str):
    """The JSON of a ground truth that was written as a list of texts, which may have been meant as `any_of`."""


@dataclass(frozen=True, slots=True)
class ExpectedTool:
    name: str
    args: dict[str, Any] | None = None
    count: int = 1


@dataclass(frozen=True, slots=True)
class LoggedMessage:
    role: Literal["system", "user", "assistant"]
    text: str
    media: tuple[Media, ...] = ()


@dataclass(frozen=True, slots=True)
class Turn:
    # With named inputs, their JSON.
    input: str
    # With `any_of`, the first of those.
    ground_truth: str | None = None
    expected_tools: tuple[ExpectedTool, ...] | None = None
    retrieval_context: tuple[str, ...] = ()
    # Metric blocks as written. They replace the agent's metrics for this turn.
    evaluations: tuple[dict[str, Any], ...] | None = None
    turn_config: dict[str, Any] | None = None
    # A fixed rival's answer, which judges compare with.
    reference: str | None = None
    any_of: tuple[str, ...] = ()
    # Each is text, or a list or mapping.
    inputs: dict[str, Any] | None = None
    # What was said before the input. The agent is given it, and does not answer it.
    history: tuple[LoggedMessage, ...] = ()
    media: tuple[Media, ...] = ()

    @property
    def transcript(self) -> str:
        """All that the agent is given, as one text."""
        if not (self.history or self.media):
            return self.input
        said = [*self.history, LoggedMessage("user", self.input, self.media)]
        lines = [" ".join([*map(str, each.media), each.text]).strip() for each in said]
        if not self.history:
            return lines[0]
        return "\n".join(f"{each.role.title()}: {line}" for each, line in zip(said, lines, strict=True))

    @property
    def all_media(self) -> tuple[Media, ...]:
        return (*(each for message in self.history for each in message.media), *self.media)

    @property
    def expected(self) -> str | None:
        """For a judge or a person to read."""
        if len(self.any_of) > 1:
            return "Any one of these:\n" + "\n".join(f"- {answer}" for answer in self.any_of)
        return self.ground_truth

    def alternatives(self) -> "list[Turn]":
        """The same turn with each right answer as its ground truth."""
        return [self, *(replace(self, ground_truth=answer) for answer in self.any_of[1:])]


@dataclass(frozen=True, slots=True)
class Case:
    # The hash of the turns: neither name nor position is part of it.
    id: str
    name: str
    turns: tuple[Turn, ...]
    group: str | None = None
    tags: tuple[str, ...] = ()

    @property
    def input(self) -> str:
        return self.turns[0].input

    @property
    def label(self) -> str | None:
        return self.turns[-1].ground_truth

    @property
    def transcript(self) -> str:
        return "\n".join([turn.transcript for turn in self.turns])

    @property
    def media(self) -> tuple[Media, ...]:
        return tuple(each for turn in self.turns for each in turn.all_media)

    @property
    def can_be_a_demo(self) -> bool:
        """A demo is one text and its answer."""
        return len(self.turns) == 1 and not (self.turns[0].history or self.turns[0].media)


def has_named_inputs(cases: Iterable[Case]) -> bool:
    return any(case.turns[0].inputs for case in cases)


def case_id(turns: tuple[Turn, ...]) -> str:
    content = orjson.dumps([turns], option=orjson.OPT_SORT_KEYS)
    return hashlib.sha256(content.replace(_UNUSED_FIELDS, b"}")).hexdigest()[:32]
