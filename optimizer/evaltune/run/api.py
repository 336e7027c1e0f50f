"""The main functions of the Python API.

An agent is an agent file's path, its content as a mapping, or a function `answer(input, config)`.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Unpack, cast

from evaltune.errors import InputError, suggest
from evaltune.report.run_folder import RunFolder, address
from evaltune.run.blocking import finish
from evaltune.run.compare import Comparison
from evaltune.run.compare import compare as compare_files
from evaltune.run.evaluate import Evaluation
from evaltune.run.evaluate import evaluate as evaluate_file
from evaltune.run.files import original_of
from evaltune.run.from_python import Description, Function, describe_agent, functions_in, is_function
from evaltune.run.optimize import Run
from evaltune.run.options import AgentSource, Options, RunOptions
from evaltune.run.result import RunResult
from evaltune.search.proposers.custom import AnyProposer
from evaltune.spec.agent_file import AgentFile, function_name
from evaltune.spec.case_files.frames import rows_of
from evaltune.spec.stored import url_of
from evaltune.storage.locate import Place, locate, names_a_run
from evaltune.user_code.standalone.config import Config

# A pair gives the function settings of its own, such as a result's config.
AnyAgent = AgentSource | Function | tuple[Function, Config | Mapping[str, Any]]


class AgentOptions(RunOptions, Description, total=False):
    """The keywords of `optimize`, `evaluate`, `compare` and `calibrate`."""


def optimize(
    agent: AnyAgent, *, proposer: Mapping[str, Any] | AnyProposer | None = None, **keywords: Unpack[AgentOptions]
) -> RunResult:
    """Searches for a better agent. Called again, it resumes a stopped run or reads back a finished one.

    `proposer` is the model block of the Critic and the Applier, or a proposer of your own.
    """
    return finish(prepare_run(agent, proposer, keywords).execute())


def evaluate(agent: AnyAgent, **keywords: Unpack[AgentOptions]) -> Evaluation:
    """Scores the agent on all its cases."""
    (file,), options = prepare([agent], keywords)
    return finish(evaluate_file(file, options))


def compare(
    a: AnyAgent | RunResult, b: AnyAgent | RunResult, *, reuse: bool = False, **keywords: Unpack[AgentOptions]
) -> Comparison:
    """Gives a paired verdict on B against A, over those of A's cases that neither was tuned on.

    A run, as a result or as its folder, stands for its best.yaml. With `reuse`, either agent's answers are taken from
    earlier comparisons that had `reuse`, whatever it was compared with there.
    """
    (first, second), options = prepare([_best_of(side, keywords.get("output_dir")) for side in (a, b)], keywords)
    return finish(compare_files(first, second, options, reuse=reuse))


def prepare_run(agent: Any, proposer: Mapping[str, Any] | AnyProposer | None, keywords: Mapping[str, Any]) -> Run:
    model, custom = (proposer, None) if isinstance(proposer, Mapping) else (None, proposer)
    (file,), options = prepare([agent], keywords, model)
    return Run(file, options, custom)


def prepare(
    agents: Sequence[Any], keywords: Mapping[str, Any], proposer: Mapping[str, Any] | None = None
) -> tuple[list[AgentFile], Options]:
    if unknown := keywords.keys() - AgentOptions.__annotations__:
        raise InputError(f"There is no option '{min(unknown)}'. {suggest(min(unknown), AgentOptions.__annotations__)}")
    given = {key: value for key, value in keywords.items() if key in Description.__annotations__}
    options = Options.of(cast(RunOptions, {key: value for key, value in keywords.items() if key not in given}))
    if given and not any(map(is_function, agents)):
        raise InputError(f"`{min(given)}` goes with an agent that is a function. Write it in the agent file.")
    if hasattr(given.get("cases"), "__next__"):
        given["cases"] = rows_of(given["cases"])
    files = [options.agent_file(_source(agent, given, proposer, options)) for agent in agents]
    functions = [function for file in files for function in functions_in(file.written)]
    if options.workers or options.address:
        for function in functions:
            _require_sendable(function)
    elif functions:
        options = replace(options, workers=0)
    return files, options


def _best_of(agent: Any, output_dir: Place | None) -> Any:
    path = agent.folder if isinstance(agent, RunResult) else agent
    if not (isinstance(path, str | os.PathLike) and names_a_run(path)):
        return agent
    if not (run := RunFolder.open(locate(path, output_dir).fetch().path)).summary:
        raise InputError(f"{address(run.path)} has not finished. Resume it with the command that started it.")
    if url_of(run.path):
        # Its best.yaml finds the cases through the project, which may be this folder.
        original_of(run)
    return run.path / "best.yaml"


def _source(agent: Any, given: Mapping[str, Any], proposer: Mapping[str, Any] | None, options: Options) -> AgentSource:
    if is_function(agent):
        return describe_agent(agent, given, proposer)
    if not isinstance(agent, str | os.PathLike | Mapping | AgentFile):
        raise InputError(f"An agent is a function, a file's path or a mapping, and not a {type(agent).__name__}.")
    file = options.agent_file(cast(AgentSource, agent))
    return file.with_settings({("evaluations", "optimizer", "proposer"): dict(proposer)}) if proposer else file


def _require_sendable(function: Function) -> None:
    from evaltune.user_code.values import Reachable
    from evaltune_cluster.objects import make_sendable

    if problem := make_sendable(function, Reachable(function).modules):
        raise InputError(
            f"{function_name(function)} cannot be sent to Ray's workers: {problem}. Create that object "
            "inside the function, or leave out `workers` and `address` to run it in this process."
        )
