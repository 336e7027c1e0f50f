"""A simulated world behind a loopback server, for the whole product: SDK, ledger, limiter and retries."""

import json
import tempfile
from pathlib import Path

import evaltune
from benchmarks.simulated.search import search_block
from benchmarks.simulated.world import KNOB, TEXT, case_number, respond_as_proposer
from tests.support.server import Say

# The built-in agent sends only its model's settings, so those stand for the knobs.
_SETTINGS = ("temperature", "top_p")


def handler(world, delay=0.0):
    calls = iter(range(10**9))

    def answer(request):
        if request.role != "agent":
            return Say(json.dumps(respond_as_proposer(world, request.system, request.input)), delay=delay)
        knobs = {KNOB.format(i): request.body[name] for i, name in enumerate(_SETTINGS[: world.rules.knobs])}
        case = case_number(request.input)
        passed = world.scorer({TEXT: request.system} | knobs)(case, next(calls))
        return Say(world.label(case) if passed else "wrong", delay=delay)

    return answer


def optimize(world, model, *, execution, workers=0, **settings):
    """The run's summary, and the true gain of what it ships."""
    search = search_block(world, **settings)
    paths = {f"model.{name}": KNOB.format(i) for i, name in enumerate(_SETTINGS[: world.rules.knobs])}
    for axis, path in zip(search["axes"]["numeric"], paths, strict=True):
        axis["path"] = path
    agent = {
        "name": "simulated",
        "model": model | {path.removeprefix("model."): world.original[knob] for path, knob in paths.items()},
        "instructions": {"inline": world.original[TEXT]},
        "test_cases": world.rows(),
        "execution": execution,
        "evaluations": {"metrics": [{"type": "standard", "metric": "equality"}], "optimizer": search},
    }
    with tempfile.TemporaryDirectory() as output:
        result = evaltune.optimize(agent, workers=workers, output_dir=Path(output))
    return result.summary, world.gain({paths.get(path, path): value for path, value in result.patch.items()})
