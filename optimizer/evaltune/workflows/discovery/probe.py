"""Runs the user's program on a few cases, and collects its model calls."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from evaltune.agents.answer import Step
from evaltune.agents.targets.cost_check import UnknownPriceError, UnseenCallsError
from evaltune.errors import InputError, RunStoppedError, counted
from evaltune.gateway.budget import CapReachedError
from evaltune.metrics.scored import Scored, steps_of
from evaltune.models.calls import Failure
from evaltune.models.providers import PROVIDERS
from evaltune.report.wording import dollars
from evaltune.rollouts.failures import forget_failures
from evaltune.run.options import Options
from evaltune.run.paid import paid_by
from evaltune.run.project import Project
from evaltune.run.session import one_off
from evaltune.spec.agent_file import AgentFile
from evaltune.spec.candidate import ORIGINAL
from evaltune.spec.cases import Case
from evaltune.spec.holodeck import user_folder
from evaltune.spec.splits import distinct
from evaltune.spec.variables import read_dotenv
from evaltune.tasks import together

DEFAULT_MAX_USD = 0.5
_CASES, _CASES_TO_CHOOSE_FROM = 8, 500
# A program that fails on so many cases, and answers none, is not asked further.
_MOST_FAILURES = 2
_ANY_METRIC = {"type": "standard", "metric": "regex", "pattern": "."}
_NOT_SEEN = (
    "evaltune sees the calls that a program makes to Anthropic, OpenAI, Gemini and compatible servers. A command "
    "must take their address from the SDK's variable, such as OPENAI_BASE_URL. For any other program, leave out "
    "--discover, and have it read its prompt from the `config` that it is given."
)


class _ReadsTextError(InputError):
    """A command has passed the JSON on its stdin to a model."""


@dataclass(frozen=True)
class Probe:
    file: AgentFile
    answered: list[Scored]
    usd: float
    # A model of the program's that has no known price, if there is one.
    unpriced: str | None
    warnings: list[str]

    @property
    def calls(self) -> list[Step]:
        return [step for scored in self.answered for step in steps_of(scored)]


async def probe(
    folder: Path, settings: Mapping[str, Any], options: Options, max_usd: float | None, say: Callable[[str], None]
) -> Probe:
    """`settings` name the target and the cases."""
    cap = DEFAULT_MAX_USD if max_usd is None else max_usd
    project = Project(_agent(folder, settings, cap))
    # The prompts go into the agent file, which proposers read. They must show nothing of validation or test.
    cases = _varied(project.suite.split(project.search).train)
    say(
        f"Running your program on {counted(len(cases), 'case')} to find its steps. "
        f"This spends at most {dollars(cap)} (--max-usd changes that)."
    )
    unpriced = None
    while True:
        try:
            return replace(await _run(project, cases, options), unpriced=unpriced)
        except UnknownPriceError as error:
            if max_usd is not None:
                raise InputError(
                    f"No price is known for {error.model}, so --max-usd cannot hold. Leave it out to run the "
                    f"{counted(len(cases), 'case')} with no cap in dollars."
                ) from None
            say(f"No price is known for {(unpriced := error.model)}, so only the number of cases limits what is spent.")
        except _ReadsTextError:
            say("Your program takes all of its stdin for the question, so it gets the input alone (`stdin: text`).")
            settings = {**settings, "target": {**settings["target"], "stdin": "text"}}
        project = Project(_agent(folder, settings, None if unpriced else cap))


def _agent(folder: Path, settings: Mapping[str, Any], max_usd: float | None) -> AgentFile:
    """As its file in `folder` would be read."""
    file = AgentFile.of(
        {
            **settings,
            "target": {**settings["target"], "record": "full"},
            "execution": {"parallel_test_cases": 4, "max_outage": 20},
            # A project needs a metric, though nothing is scored here.
            "evaluations": {"metrics": [_ANY_METRIC], "optimizer": {"budget": {"max_usd": max_usd}}},
        }
    )
    root = folder.resolve()
    return replace(file, root=root, dotenv=read_dotenv(root, Path.cwd(), user_folder()))


def _varied(train: Sequence[Case]) -> list[Case]:
    """The first cases are spread over the labels. The shortest, the longest and other tags may take other paths."""
    pool = distinct(train[:_CASES_TO_CHOOSE_FROM])
    by_length = sorted(pool, key=lambda case: sum(len(turn.input) for turn in case.turns))
    tagged = {tag: case for case in reversed(pool) for tag in case.tags}
    chosen = [*pool[:3], by_length[-1], by_length[0], *[*tagged.values()][:2], *pool]
    return [*{case.id: case for case in chosen}.values()][:_CASES]


async def _run(project: Project, cases: Sequence[Case], options: Options) -> Probe:
    scores: list[Scored] = []
    try:
        async with one_off("discover", [project], options) as gateway:
            runner = project.runner(gateway)

            async def answer(case: Case) -> None:
                with suppress(CapReachedError):
                    scores.append(await runner.answer(ORIGINAL, case, "discover"))

            waiting = list(cases)
            while waiting and len(scores) == len(cases) - len(waiting) < _MOST_FAILURES and not _answered(scores):
                await answer(waiting.pop(0))
            if _passes_stdin_on(project, scores):
                raise _ReadsTextError("the command reads its stdin as text")
            if _answered(scores):
                await together([answer(case) for case in waiting])
            await gateway.settled()
            forget_failures(scores, gateway.ledger)
            paid = paid_by(gateway, project)
    except UnseenCallsError as error:
        raise InputError(f"Nothing was written, because {error.cause}. {_NOT_SEEN}") from None
    except RunStoppedError as error:
        cause = f"{error.args[0]}{_key_advice(project)}"
        raise InputError(f"Nothing was written, because your program could not be run. {cause}") from None
    answered = sorted(_answered(scores), key=lambda scored: cases.index(scored.case))
    found = Probe(project.file, answered, paid["usd"], None, [*paid["billing_warnings"], *_warnings(scores, cases)])
    if not answered:
        failure = next(filter(None, map(_failure, scores)), None)
        raise InputError(
            f"Nothing was written, because your program failed on {counted(len(scores), 'case')}: {failure.message}"
            + _key_advice(project)
            if failure
            else "Nothing was written, because the cap does not cover one case. Raise it with --max-usd."
        )
    if not found.calls:
        raise InputError(f"Nothing was written, because no model call of your program was seen. {_NOT_SEEN}")
    return found


def _key_advice(project: Project) -> str:
    """An SDK's own complaint about a missing key does not say where evaltune looks for one."""
    environment = project.file.environment
    if any(environment.get(name) for provider in PROVIDERS.values() for name in provider.key_variables):
        return ""
    return "\nIf it lacks a key, export one such as ANTHROPIC_API_KEY or OPENAI_API_KEY, or put it in .env."


def _passes_stdin_on(project: Project, scores: Sequence[Scored]) -> bool:
    target = project.spec.target
    texts = (step.prompt + step.input for scored in scores for step in steps_of(scored))
    is_sent = any('{"input":' in text and '"history":[]' in text for text in texts)
    return bool(is_sent and target and target.command and target.stdin == "json")


def _failure(scored: Scored) -> Failure | None:
    """A program that catches its errors answers even if every call has failed."""
    calls = steps_of(scored)
    if calls and all(call.error for call in calls):
        return Failure("rejected", f"its call to {calls[0].model} failed: {calls[0].error}")
    return next((answer.failure for answer in scored.answers if answer.failure), None)


def _answered(scores: Sequence[Scored]) -> list[Scored]:
    return [scored for scored in scores if not _failure(scored)]


def _warnings(scores: Sequence[Scored], cases: Sequence[Case]) -> Iterator[str]:
    if failures := list(filter(None, map(_failure, scores))):
        yield f"Your program failed on {len(failures)} of these cases: {failures[0].message}"
    if len(scores) < len(cases):
        yield (
            f"The cap was reached after {len(scores)} of {counted(len(cases), 'case')}, so a step may be missing, "
            "or a varying part taken for fixed text. To see more, delete the agent file and raise --max-usd."
        )
