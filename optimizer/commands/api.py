"""The main functions of the Python API.

An agent is an agent file's path, its content as a mapping, or a function `answer(input, config)`.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Unpack, cast

from optimizer.commands import measure
from optimizer.commands.blocking import finish
from optimizer.commands.from_python import Description, Function, describe_agent, functions_in, is_function
from optimizer.commands.measure import Comparison, Evaluation
from optimizer.commands.options import AgentSource, Keywords, Options
from optimizer.commands.run import Run
from optimizer.commands.run_result import RunResult
from optimizer.errors import InputError, suggest
from optimizer.spec.agent_file import AgentFile, function_name

# A pair gives the function settings of its own, such as a result's config.
AnyAgent = AgentSource | Function | tuple[Function, Any]


class Arguments(Keywords, Description, total=False):
    pass


def optimize(agent: AnyAgent, *, proposer: Any = None, **keywords: Unpack[Arguments]) -> RunResult:
    """Searches for a better agent. Called again, it resumes a stopped run or reads back a finished one.

    `proposer` is the model block of the Critic and the Applier, or a proposer of your own.
    """
    model, custom = (proposer, None) if isinstance(proposer, Mapping) else (None, proposer)
    if not (custom is None or callable(getattr(custom, "ask", custom))):
        raise InputError("`proposer` must be a model block, a function `ask(lead)`, or an object with `ask`.")
    (file,), options = prepare([agent], keywords, model)
    return finish(Run(file, options, custom).execute())


def evaluate(agent: AnyAgent, **keywords: Unpack[Arguments]) -> Evaluation:
    """Scores the agent on all its cases."""
    (file,), options = prepare([agent], keywords)
    return finish(measure.evaluate(file, options))


def compare(a: AnyAgent, b: AnyAgent, **keywords: Unpack[Arguments]) -> Comparison:
    """Gives a paired verdict on B against A, over those of A's cases that neither was tuned on."""
    (first, second), options = prepare([a, b], keywords)
    return finish(measure.compare(first, second, options))


def prepare(
    agents: Sequence[Any], keywords: Mapping[str, Any], proposer: Mapping[str, Any] | None = None
) -> tuple[list[AgentFile], Options]:
    if unknown := keywords.keys() - Arguments.__annotations__:
        raise InputError(f"There is no option '{min(unknown)}'. {suggest(min(unknown), Arguments.__annotations__)}")
    given = {key: value for key, value in keywords.items() if key in Description.__annotations__}
    options = Options.of(cast(Keywords, {key: value for key, value in keywords.items() if key not in given}))
    if given and not any(map(is_function, agents)):
        raise InputError(f"`{min(given)}` goes with an agent that is a function. Write it in the agent file.")
    if hasattr(given.get("cases"), "__next__"):
        given["cases"] = list(given["cases"])
    files = [options.agent_file(_source(agent, given, proposer, options)) for agent in agents]
    functions = [function for file in files for function in functions_in(file.written)]
    if options.workers or options.address:
        for function in functions:
            _require_sendable(function)
    elif functions:
        options = replace(options, workers=0)
    return files, options


def _source(agent: Any, given: Mapping[str, Any], proposer: Mapping[str, Any] | None, options: Options) -> AgentSource:
    if is_function(agent):
        return describe_agent(agent, given, proposer)
    if not isinstance(agent, str | os.PathLike | Mapping | AgentFile):
        raise InputError(f"An agent is a function, a file's path or a mapping, and not a {type(agent).__name__}.")
    file = options.agent_file(cast(AgentSource, agent))
    return file.with_settings({("evaluations", "optimizer", "proposer"): dict(proposer)}) if proposer else file


def _require_sendable(function: Function) -> None:
    from cluster.objects import make_sendable
    from optimizer.agents.user_code.values import Reachable

    if problem := make_sendable(function, Reachable(function).modules):
        raise InputError(
            f"{function_name(function)} cannot be sent to Ray's workers: {problem}. Create that object "
            "inside the function, or leave out `workers` and `address` to run it in this process."
        )
