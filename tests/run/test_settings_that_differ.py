"""Settings that look alike to a hash or to Optuna, and caps that were given to a finished run."""

from pathlib import Path

import numpy as np

import evaltune
from tests.support.router import agent, write_project
from tests.support.server import ModelServer

SUITE = {"cases": [("x" * n, "yes") for n in range(1, 61)], "metrics": ["equality"], "params": {"m": 2}}


def test_the_choices_1_and_true_are_told_apart():
    def answer(input, config):
        return "yes" if config.params["m"] is True else "no"

    assert evaltune.optimize(answer, axes={"params.m": [1, True, 2]}, **SUITE).patch["params.m"] is True


def test_a_proposer_may_give_numpy_numbers():
    def answer(input, config):
        return "yes" if config.params["m"] == 3 else "no"

    result = evaltune.optimize(answer, proposer=lambda lead: {"params.m": np.float64(3)}, **SUITE)
    assert result.patch == {"params.m": 3}


def test_moving_the_agent_to_a_candidates_server_starts_a_new_run():
    cases = [{"input": "x" * n, "ground_truth": "yes", "group": str(n)} for n in range(1, 61)]
    with ModelServer(lambda request: "no") as bad, ModelServer(lambda request: "yes") as good:
        candidates = [{"model.endpoint": server.url} for server in (bad, good)]
        for own, verdict in ((bad, "improved"), (good, "unchanged")):
            path = write_project(Path("desk"), agent(own.url, axes={}, candidates=candidates), cases)
            assert evaltune.optimize(path, workers=0).verdict == verdict


def test_a_lower_cap_for_a_finished_run_holds_for_the_next(server):
    path = write_project(Path("desk"), agent(server.url, max_cycles=1))
    first = evaltune.optimize(path, workers=0, max_calls=2000)
    assert evaltune.optimize(path, workers=0, max_calls=150) == evaltune.optimize(path, workers=0) == first
    path.write_text(path.read_text().replace("Route the", "Route this"))
    server.requests.clear()
    assert evaltune.optimize(path, workers=0).summary["caps"] == {"max_calls": 150}
    assert 0 < len(server.requests) <= 150


def test_a_models_name_under_model_key_is_a_setting_and_not_a_key():
    def answer(input, config):
        return "yes" if config.params["model_key"] == "gpt-4o-mini" else "no"

    for model, loss in (("gpt-4o-mini", 0), ("llama-3.1-8b", 1)):
        assert evaltune.evaluate(answer, **SUITE | {"params": {"model_key": model}}).loss == loss
