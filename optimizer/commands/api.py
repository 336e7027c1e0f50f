"""The main functions of the Python API."""

from typing import Any, Unpack

from optimizer.commands import measure
from optimizer.commands.blocking import finish
from optimizer.commands.measure import Comparison, Evaluation
from optimizer.commands.options import AgentSource, Keywords, Options
from optimizer.commands.run import Run, RunResult


def optimize(agent: AgentSource, *, proposer: Any = None, **keywords: Unpack[Keywords]) -> RunResult:
    """Searches for a better agent. Called again, it resumes a stopped run or reads back a finished one."""
    options = Options.of(keywords)
    return finish(Run(options.agent_file(agent), options, proposer).execute())


def evaluate(agent: AgentSource, **keywords: Unpack[Keywords]) -> Evaluation:
    """Scores the agent on all its cases."""
    options = Options.of(keywords)
    return finish(measure.evaluate(options.agent_file(agent), options))


def compare(a: AgentSource, b: AgentSource, **keywords: Unpack[Keywords]) -> Comparison:
    """Gives a paired verdict on B against A, over all of A's cases."""
    options = Options.of(keywords)
    return finish(measure.compare(options.agent_file(a), options.agent_file(b), options))
