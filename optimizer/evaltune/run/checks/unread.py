"""Stops a search over a field that the Python target never reads, which could only find noise."""

import re
from collections.abc import Sequence
from contextlib import suppress

from evaltune.agents.targets.agent import TargetAgent
from evaltune.errors import InputError, counted
from evaltune.gateway.budget import CapReachedError
from evaltune.gateway.gateway import Gateway
from evaltune.rollouts.runner import Runner
from evaltune.run.project import Project
from evaltune.search.planner import FIRST_BATCH
from evaltune.spec.candidate import ORIGINAL, Candidate
from evaltune.spec.cases import Case
from evaltune.spec.paths import Location
from evaltune.spec.space import Space
from evaltune.spec.splits import distinct
from evaltune.tasks import together
from evaltune.user_code.service import PythonFunction
from evaltune.user_code.values import Reachable

_MOST_CASES = 256
_CASES_FOR_OTHER_SETTINGS = 4


async def require_reads(
    project: Project, space: Space, train: Sequence[Case], runner: Runner, gateway: Gateway
) -> None:
    """Asks only until every tuned field has been read. Replies record what they read, so a resume agrees."""
    target, agent = project.spec.target, project.agent_for(ORIGINAL)
    if not (target and isinstance(agent, TargetAgent) and target.check_reads) or target.deploy:
        return
    if not isinstance(function := agent.service.inner, PythonFunction):
        return
    tuned = {path: project.file.locate(path) for path in space.original}
    probe = _Probe(runner, {path: at for path, at in tuned.items() if at[0] not in ("target", "steps")})
    cases = distinct(train)[:_MOST_CASES]
    with suppress(CapReachedError):
        await probe.ask(ORIGINAL, cases[:FIRST_BATCH])
        # With no answer at all, there is another problem to report.
        if probe.unread and probe.answered and _may_read(_words(agent, gateway), list(probe.unread.values())):
            # One setting can switch on the code that reads another.
            for patch in space.extremes:
                if not patch.keys() <= probe.unread.keys():
                    await probe.ask(Candidate(patch), cases[:_CASES_FOR_OTHER_SETTINGS])
            for start in range(FIRST_BATCH, len(cases), FIRST_BATCH):
                await probe.ask(ORIGINAL, cases[start : start + FIRST_BATCH])
    if probe.unread and probe.answered:
        fields = " or ".join(map(_as_code, probe.unread.values()))
        raise InputError(
            f"{project.file.source}: {function.name} never read {fields} in {counted(probe.answered, 'answer')}, "
            f"so tuning {' and '.join(probe.unread)} would change nothing. Use it in the function, or remove "
            "the axis. If only rare cases read it, set `check_reads: false` under `target`."
        )


class _Probe:
    def __init__(self, runner: Runner, unread: dict[str, Location]) -> None:
        self._runner, self.unread, self.answered = runner, unread, 0

    async def ask(self, candidate: Candidate, cases: Sequence[Case]) -> None:
        found = await together([self._runner.answer(candidate, case, "baseline") for case in cases if self.unread])
        for reads in (answer.read for scored in found for answer in scored.answers if answer.read is not None):
            self.answered += 1
            for read in reads:
                # Reading a block reads what is in it, and reading part of a tuned block uses that block.
                self.unread = {path: at for path, at in self.unread.items() if list(at[: len(read)]) != read[: len(at)]}


def _words(agent: TargetAgent, gateway: Gateway) -> set[str]:
    """The names that occur in the code that has run."""
    assert agent.service.user_code and gateway.dependencies
    if function := agent.service.user_code.function:
        return Reachable(function).names
    files = [path for path in gateway.dependencies.files_of(agent.service) if path.suffix == ".py" and path.is_file()]
    return {word for path in files for word in re.findall(r"\w+", path.read_text(errors="replace"))}


def _may_read(words: set[str], locations: Sequence[Location]) -> bool:
    """False if the code never so much as names one of the fields, so that more cases would be wasted."""
    return bool(words & {"as_dict", "getattr"}) or all(location[0] in words for location in locations)


def _as_code(location: Location) -> str:
    steps = () if location[0] == "instructions" else location[1:]
    return f"config.{location[0]}" + "".join(f"[{step!r}]" for step in steps)
