"""What discovery adds to a first agent file, and what it tells the user."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from evaltune.errors import InputError, counted
from evaltune.metrics.scored import Scored, steps_of
from evaltune.models.wire.wire_format import SYSTEM_ROLES
from evaltune.report.wording import dollars, printable
from evaltune.spec.redactor import Redactor
from evaltune.spec.step_templates import variables
from evaltune.spec.variables import escape
from evaltune.spec.yaml_write import block_forms, flow
from evaltune.workflows.discovery.probe import Probe
from evaltune.workflows.discovery.proposer import model_block
from evaltune.workflows.discovery.samples import Sample
from evaltune.workflows.discovery.steps import FoundStep, SeenCall, find_steps
from evaltune.workflows.first_agent_file import Tuning
from evaltune.workflows.source.files import Sources

_LEAST_MAX_CHARS = 4000
# The run's cap is $5, or what this many answers cost if that is more.
_LEAST_USD, _ANSWERS = 5, 500

_STEPS = """\
# The model calls that your program was seen to make. A call belongs to the step whose text its prompt matches,
# and {{name}} stands for a part that your program fills in. Each candidate's text is put in on the way.
# `model` and `temperature` replace your program's own. Delete one if your program changes it, as in a fallback.
steps:"""
_PROPOSER = """\
    # The model that reads the failures and rewrites the texts. This one is your program's own, so its key and
    # address are known to work. A stronger one finds more.
    proposer: {model}"""
_UNPRICED = """\
    # No price is known for {model}. For a cap in dollars, add max_usd and `prices` here.
    budget: {{max_calls: 2000}}"""
_BUDGET = """\
    # The run stops before it would pass either cap. One answer of your program counts as one call.
    budget: {{max_usd: {usd}, max_calls: 2000}}"""


def tuning(probe: Probe) -> Tuning:
    file = probe.file
    # A key in a prompt becomes a part that the program fills in.
    redact = Redactor(file.environment, [*file.secrets, *file.secrets_on_disk])
    calls = [call for number, scored in enumerate(probe.answered) for call in _calls(scored, number, redact)]
    if not (steps := find_steps(calls, Sources(file))):
        raise InputError(
            f"Nothing was written, because none of your program's {counted(len(probe.calls), 'model call')} has a "
            "fixed text to tune. Give it a system prompt, if only a line."
        )
    model = model_block(probe.calls, file.environment)
    each = sum(call.usd for call in probe.calls) / len(probe.answered)
    usd = max(_LEAST_USD, math.ceil(_ANSWERS * each))
    budget = _UNPRICED.format(model=printable(probe.unpriced)) if probe.unpriced else _BUDGET.format(usd=usd)
    search = "\n\n".join(["\n".join(_axes(steps)), _PROPOSER.format(model=flow(model.settings)), budget])
    notes = [*_notes(probe, steps, len(calls)), *(f"Warning: {warning}" for warning in probe.warnings)]
    if not probe.unpriced:
        notes.append(f"One case costs about {dollars(each)}. The file caps a run at {dollars(usd)}.")
    if model.missing_key:
        notes.append(f"Your program's key is in no variable. The proposer needs it: put {model.missing_key} in .env.")
    block = "\n".join([_STEPS, *(line for step in steps for line in _step(step, len(probe.answered)))])
    target = {key: value for key, value in file.own_keys["target"].items() if key != "record"}
    return Tuning(target, block, search, model.settings, notes)


def _calls(scored: Scored, number: int, redact: Redactor) -> Iterator[SeenCall]:
    own = [str(text) for turn in scored.case.turns for text in (turn.inputs or {"": turn.input}).values() if text]
    for step in steps_of(scored):
        if step.request and step.request["prompts"]:
            prompts = [Sample(redact(text), number, tuple(own)) for text in step.request["prompts"]]
            message = prompts.pop() if len(prompts) > 1 and step.request["roles"][-1] not in SYSTEM_ROLES else None
            yield SeenCall(prompts, step.model, step.request["temperature"], message)
        own.append(step.reply)


def _constant(step: FoundStep, key: str) -> Any:
    first, *others = {getattr(call, key) for call in step.calls}
    return None if others else first


def _step(step: FoundStep, cases: int) -> Iterator[str]:
    place = f" Its text is at {printable(step.place)}." if step.place else ""
    yield f"  # {counted(len(step.calls), 'call')}, in {step.cases} of {counted(cases, 'case')}.{place}"
    if step.cases == 1 and not step.place:
        yield "  # One case cannot show what varies. Write {{name}} in place of any part that does."
    yield f"  {flow(step.name)}:"
    text = escape(step.instructions)
    head, lines = next(block_forms(text, 6, "|"), (flow(text), ""))
    yield f"    instructions: {head}{lines}"
    for key in ("model", "temperature"):
        if (value := _constant(step, key)) is not None and (key == "model" or 0 <= value <= 2):
            yield f"    {key}: {flow(escape(value) if key == 'model' else value)}"


def _axes(steps: Sequence[FoundStep]) -> Iterator[str]:
    yield "  optimizer:\n    # What the search may change. Everything else stays as your program has it."
    yield "    axes:\n      textual:"
    for step in steps:
        most = max(_LEAST_MAX_CHARS, 1000 * math.ceil(1.5 * len(step.instructions) / 1000))
        yield f"        - {{path: steps.{step.name}.instructions, max_chars: {most}}}"
    examples = []
    for step in steps:
        if model := _constant(step, "model"):
            examples.append(f"steps.{step.name}.model, type: categorical, range: [{flow(model)}, ANOTHER-MODEL]")
        if _constant(step, "temperature") is not None:
            examples.append(f"steps.{step.name}.temperature, type: float, range: [0, 1]")
    if examples:
        yield "      # numeric:"
        yield from (f"      #   - {{path: {example}}}" for example in examples)


def _notes(probe: Probe, steps: Sequence[FoundStep], calls: int) -> Iterator[str]:
    spent = "" if probe.unpriced else f", for {dollars(probe.usd)}"
    yield f"Found {counted(len(steps), 'step')} in {counted(len(probe.answered), 'case')}{spent}:"
    for step in steps:
        names = ", ".join(dict.fromkeys(variables(step.instructions)))
        facts = [", ".join(sorted({call.model for call in step.calls})), step.place, names and f"fills in {names}"]
        yield printable(f"  {step.name}: {'; '.join(filter(None, facts))}")
    if left := calls - sum(len(step.calls) for step in steps):
        yield f"{counted(left, 'other call')} had no fixed text to tune."
    yield "If your program has a step that these cases did not reach, add it under `steps` and `axes` to tune it."
