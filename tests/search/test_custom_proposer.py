"""A user's proposer that calls a model, through `evaltune.optimize`."""

import asyncio
import json
import re
from contextlib import suppress
from pathlib import Path

import pytest

import evaltune
from tests.support import router
from tests.support.command import outcome_of, rows, run_folders
from tests.support.server import Fail, Say

CASES = [(str(number), "yes") for number in range(90)]
SUITE = {"cases": CASES, "metrics": ["equality"], "params": {"level": 1}, "max_cycles": 1}


def levelled(input, config):
    return "yes" if int(input) % 10 < config.params["level"] else "no"


def block(server, name="claude-haiku-4-5", **more):
    return {"provider": "anthropic", "name": name, "endpoint": server.url, **more}


@pytest.fixture
def optimize(server, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "test")
    server.handler = lambda request: "10"
    suite = SUITE | {"search": {"proposer": block(server, max_tokens=100)}}
    return lambda proposer, **options: evaltune.optimize(levelled, proposer=proposer, **suite | options)


def sync(lead, model):
    return {"params.level": int(model.complete("Which level?", system="Be brief."))} if lead.loss else None


async def awaiting(lead, model):
    return {"params.level": int(await model.acomplete("Which level?", system="Be brief."))} if lead.loss else None


def generator(lead, model):
    if lead.loss:
        yield sync(lead, model)


def with_its_own_loop(lead, model):
    return asyncio.run(awaiting(lead, model))


@pytest.mark.parametrize("ask", [sync, awaiting, generator, with_its_own_loop])
def test_its_call_is_retried_and_is_in_the_accounts(optimize, server, ask):
    server.handler = lambda request: "10" if server.requests[1:] else Fail(429, headers={"retry-after": "0"})

    result = optimize(ask)

    assert result.patch == {"params.level": 10}
    assert [(r.system, r.input, r.body["max_tokens"]) for r in server.answered] == [("Be brief.", "Which level?", 100)]
    [trial] = rows(result.folder / "trials.jsonl")
    assert 0 < trial["usd"] == pytest.approx(result.summary["usd"])


def test_its_own_model_block_has_its_key_and_its_rate_limit(optimize, server, monkeypatch):
    monkeypatch.setenv("OWN_API_KEY", router.KEY)
    schema = {"type": "object", "properties": {"level": {"type": "integer"}}}
    server.handler = lambda request: Say('{"level": 10}', delay=0.01)

    class Sampler(evaltune.Proposer):
        model_block = block(server, "claude-sonnet-4-6", api_key="${OWN_API_KEY}")

        async def ask(self, lead, model):
            replies = await asyncio.gather(
                *(model.acomplete("Level?", schema=schema) for _ in range(6 * (lead.loss > 0)))
            )
            return [{"params.level": json.loads(reply)["level"]} for reply in replies[:1]]

    result = optimize(Sampler(), execution={"rate_limits": {"claude-sonnet-4-6": {"in_flight": 1}}})

    assert (result.verdict, len(server.requests), server.most_in_flight) == ("improved", 6, 1)
    assert {(r.model, *r.schema["properties"]) for r in server.requests} == {("claude-sonnet-4-6", "level")}
    assert all(router.KEY in str(request.headers) for request in server.requests)
    assert not any(router.KEY.encode() in path.read_bytes() for path in result.folder.iterdir() if path.is_file())


def retries_for_ever(lead, model):
    while not lead.loss:
        with suppress(Exception):
            model.complete("Anything else?")
    return {"params.level": 10}


async def swallows_everything(lead, model):
    if not lead.loss:
        await asyncio.gather(*(model.acomplete("Anything else?") for _ in range(400)), return_exceptions=True)
    return {"params.level": 10 if lead.loss else 2}


@pytest.mark.parametrize("ask", [retries_for_ever, swallows_everything])
@pytest.mark.parametrize(("cap", "amount"), [("calls", 220), ("usd", 0.01)])
def test_a_cap_inside_it_ends_the_search_and_leaves_the_gate_its_share(optimize, server, ask, cap, amount):
    server.handler = lambda request: Say("No.", usage=(10, 0, 0, 90))

    result = optimize(ask, **{f"max_{cap}": amount}, target={"cost_max": 1e-5})

    summary = result.summary
    assert (result.verdict, summary["stop_reason"]) == ("improved", f"max_{cap}") and summary["test"]["cases"]
    assert len(server.requests) > 10 and summary[cap] <= amount
    assert len(rows(result.folder / "trials.jsonl")) == 1


def test_in_dollars_it_cannot_spend_what_a_paid_agents_gate_needs(optimize, server):
    server.handler = lambda r: Say("yes" if r.system == "Say yes." else "no", usage=(100, 0, 0, 10))

    def ask(lead, model):
        return {"instructions.inline": "Say yes."} if lead.loss else retries_for_ever(lead, model)

    agent = {
        "name": "paid",
        "model": block(server, max_tokens=10),
        "instructions": {"inline": "Say no."},
        "test_cases": [{"input": text, "ground_truth": truth} for text, truth in CASES],
        "evaluations": {"metrics": [{"type": "standard", "metric": "equality"}]},
    }
    ask.model_block = block(server, max_tokens=10)
    summary = evaltune.optimize(agent, proposer=ask, max_usd=0.03, workers=0).summary

    assert (summary["verdict"], summary["stop_reason"]) == ("improved", "max_usd")
    assert summary["test"]["cases"] >= 8 and summary["usd"] <= 0.03


def test_a_resume_in_the_middle_of_an_ask_pays_only_for_the_calls_that_were_not_answered(optimize, server):
    class Stepper(evaltune.Proposer):
        def ask(self, lead, model):
            level = lead.values["params.level"]
            return {"params.level": level + sum(int(model.complete("Step?")) for _ in range(3))} if level < 10 else None

    server.handler = lambda request: "1"
    whole = optimize(Stepper(), output_dir="whole", max_calls=500)
    server.requests.clear()
    server.handler = lambda request: Fail(401, "bad key") if len(server.requests) == 6 else "1"

    with pytest.raises(evaltune.RunStoppedError, match="bad key"):
        optimize(Stepper(), max_calls=500)
    resumed = optimize(Stepper(), max_calls=500)

    assert outcome_of(resumed.folder) == outcome_of(whole.folder) and run_folders() == [resumed.folder]
    assert len(server.answered) == 9
    assert optimize(Stepper(), max_calls=500) == resumed and len(server.answered) == 9


@pytest.mark.parametrize(
    ("reply", "cause"), [(Fail(400, "too long"), "too long"), (Say("1", stop="length"), "cut off")]
)
def test_a_failed_call_is_an_error_that_a_resume_does_not_replay(optimize, server, reply, cause):
    server.handler = lambda request: reply if len(server.requests) == 1 else "10"

    with pytest.raises(evaltune.ModelCallError, match=cause):
        optimize(sync)

    assert optimize(sync).verdict == "improved"


async def blocks_the_loop(lead, model):
    return model.complete("Level?")


class KeepsItsModel:
    def ask(self, lead, model):
        self.model = model
        return {"params.level": 10}

    async def tell(self, trial):
        await self.model.acomplete("Why?")


@pytest.mark.parametrize(
    ("proposer", "message"),
    [
        (blocks_the_loop, "await model.acomplete"),
        (KeepsItsModel(), "only during the `ask`"),
        (lambda lead: "params.level", "must return a dict"),
        (lambda lead, model: [("params.level", 3)], "must return a dict"),
        (lambda: None, r"`ask\(lead, model\)`"),
    ],
)
def test_a_proposers_mistake_is_named(optimize, proposer, message):
    with pytest.raises(evaltune.InputError, match=message):
        optimize(proposer)


@pytest.mark.parametrize(
    ("model_block", "message"),
    [
        (None, "needs a model"),
        ({"provider": "anthropic", "nmae": "x"}, "model_block: unknown key 'nmae'"),
        ({"provider": "anthropic", "name": "claude-haiku-4-5", "api_key": router.KEY}, "must name a variable"),
        ({"provider": "anthropic", "name": "claude-haiku-4-5"}, "No key"),
    ],
)
def test_a_model_that_cannot_be_called_is_refused_before_the_run_starts(model_block, message):
    def ask(lead, model):
        raise AssertionError

    ask.model_block = model_block
    with pytest.raises(evaltune.InputError, match=message):
        evaltune.optimize(levelled, proposer=ask, **SUITE)
    assert not run_folders()


def test_the_manuals_proposer_runs(server, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url)
    monkeypatch.setenv("ANTHROPIC_API_KEY", "test")
    page, names = (Path(__file__).parents[2] / "docs/python.md").read_text(), {"__name__": __name__}
    exec(re.search(r"```py\n(.*?)```", page, re.DOTALL)[1], names)
    server.handler = lambda request: "Say yes." if request.input.startswith("Say no.\nIt got these wrong:") else "?"

    result = evaltune.optimize(
        lambda input, config: config.instructions[4:-1], instructions="Say no.", proposer=names["Rewriter"](), **SUITE
    )

    assert result.config.instructions == "Say yes."
