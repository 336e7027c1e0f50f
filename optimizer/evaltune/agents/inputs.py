"""Checks that an agent can be given what its cases hold, before anything is spent."""

import os
from collections.abc import Sequence
from itertools import product

from evaltune.errors import InputError, suggest
from evaltune.models.media_tokens import unreadable
from evaltune.spec.agent_file import AgentFile
from evaltune.spec.cases import Case, Turn
from evaltune.spec.media import names_media
from evaltune.spec.schema.judges import JudgedSpec
from evaltune.user_code.standalone.templates import placeholders


def check_inputs(file: AgentFile, cases: Sequence[Case]) -> None:
    spec = file.spec
    used = placeholders(spec.prompt or "")
    for case in cases:
        for turn in case.turns:
            if not (spec.prompt or turn.inputs or turn.media or turn.history):
                continue
            if problem := _prompt_problem(used, turn) if spec.prompt else None:
                raise InputError(f"{file.source}: prompt: {problem} (case '{case.name}')")
            if problem := _unreadable_media(file, turn) if turn.media or turn.history else None:
                raise InputError(f"{file.source}: case '{case.name}' has an image or a PDF, and {problem}")
            if problem := _file_as_text(file, turn) if turn.inputs and not spec.target else None:
                raise InputError(f"{file.source}: case '{case.name}' {problem}")


def _prompt_problem(used: Sequence[str], turn: Turn) -> str | None:
    names = list(turn.inputs or ["input"])
    if unknown := [name for name in used if name not in names]:
        hint = suggest(unknown[0], names) if turn.inputs else "A plain input is {{input}}."
        example = f"columns: {{input: {{{unknown[0]}: COLUMN}}}}"
        return f"{{{{{unknown[0]}}}}} is not an input. {hint} Inputs are named as in `{example}`."
    if turn.input and not used:
        return f"it holds none of the inputs, so the agent would never see them. Add {{{{{names[0]}}}}}."
    return None


def _unreadable_media(file: AgentFile, turn: Turn) -> str | None:
    spec = file.spec
    judged = [m for m in spec.evaluations.metrics if isinstance(m, JudgedSpec) and getattr(m, "judge_calls", None) != 0]
    models = [None if spec.target else spec.model, *(metric.model or spec.evaluations.model for metric in judged)]
    problems = (unreadable(media, model.provider) for model, media in product(filter(None, models), turn.all_media))
    return next(filter(None, problems), None)


def _file_as_text(file: AgentFile, turn: Turn) -> str | None:
    for name, value in (turn.inputs or {}).items():
        if (
            isinstance(value, str)
            and names_media(value)
            and (value[:5] == "data:" or os.path.isfile(file.root / value))
        ):
            return (
                f"has a file in the input '{name}', which the model would get as text. "
                "Name its column under `files` instead, as in `columns: {files: COLUMN}`."
            )
    return None
