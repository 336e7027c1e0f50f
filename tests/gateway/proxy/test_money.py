"""The model calls of the user's own program are capped, priced and stored like evaltune's own."""

import itertools
import sys
from collections import Counter
from pathlib import Path

import pytest
from aiohttp import web
from hypothesis import given, settings
from hypothesis import strategies as st

import evaltune
from evaltune.errors import InputError, RunStoppedError
from tests.support.command import rows
from tests.support.own_code import lines
from tests.support.pipeline import AS_COMMAND, ASK, PIPELINE, STEPS, models, program
from tests.support.providers import KEY, Fail, ProviderServer, Say
from tests.support.server import CUT

MENDED = {"candidates": [{"patch": {"steps.solve.instructions": "Solve this {{kind}} task. Mind it."}}]}


def one_call(arguments="", then=""):
    return f"{ASK}\ndef answer(question):\n    return ask('Say it.', question{arguments}){then}\n"


def evaluate(path, **keywords):
    return evaltune.evaluate(path, workers=0, **keywords)


@pytest.mark.parametrize("as_command", [False, True])
def test_dollars_are_the_servers_and_a_case_is_one_call(server, as_command):
    target = {"command": [sys.executable, "-S", "app.py"]} if as_command else {}
    result = evaluate(program(PIPELINE + AS_COMMAND * as_command, target=target, budget={"max_usd": 1}, cases=4))
    assert (result.calls, len(server.answered), result.unpriced) == (4, 12, [])
    assert result.usd == pytest.approx(server.usd) and server.usd > 0
    assert not any(KEY.encode() in path.read_bytes() for path in Path().rglob("*") if path.is_file())


def test_steps_before_the_changed_one_are_paid_for_once(server):
    path = program(steps=STEPS, cases=120, budget={"max_usd": 1}, search=MENDED)
    result = evaltune.optimize(path, workers=0)
    assert result.verdict == "improved" and result.summary["usd"] == pytest.approx(server.usd)
    routed = Counter(request.input for request in server.answered if request.system.startswith("Name"))
    assert set(routed.values()) == {1}
    assert {request.system for request in server.answered if "Mind" in request.system} == {
        f"Solve this {kind} task. Mind it." for kind in ("odd", "even")
    }


def test_repeats_other_cases_and_a_programs_own_samples_are_each_asked(server):
    numbers = itertools.count()
    server.handler = lambda _: str(next(numbers))
    code = f"""{ASK}
def answer(question):
    votes = [ask("Vote.", "The same.") for _ in range(3)]
    open("votes", "a").write(" ".join(votes) + "\\n")
    return question
"""
    evaluate(program(code, cases=2, search={"acceptance": {"repeats": 2}}))
    assert sorted(int(vote) for line in lines("votes") for vote in line.split()) == list(range(12))


def test_an_edited_program_pays_only_for_the_steps_that_changed(server):
    evaluate(program(cases=4))
    result = evaluate(program(PIPELINE.replace("one word", "a word"), cases=4))
    assert len(server.answered) == 12 + 4
    assert result.usd == pytest.approx(sum(request.usd for request in server.answered[12:]))


@settings(max_examples=6)
@given(cap=st.floats(0.0002, 0.004), words=st.integers(1, 900), ceiling=st.sampled_from([None, 0.0001]))
def test_a_cap_holds_and_what_the_program_makes_of_it_is_never_scored(tmp_path_factory, cap, words, ceiling):
    folder = tmp_path_factory.mktemp("cap")
    code = f"""{ASK}
from concurrent.futures import ThreadPoolExecutor
def answer(question):
    try:
        with ThreadPoolExecutor(2) as pool:
            drafts = list(pool.map(lambda side: ask(side, question), ["For.", "Against."]))
        return "yes" if ask("Decide.", question).split() == drafts[0].split() == ["word"] * {words} else "cut"
    except OSError:
        return "sorry"
"""
    with ProviderServer(lambda _: "word " * words) as server:
        (folder / ".env").write_text(f"OPENAI_API_KEY={KEY}")
        code = code.replace('os.environ["OPENAI_BASE_URL"]', repr(server.endpoint("openai")))
        path = program(code, cases=60, folder=folder, target={"cost_max": ceiling}, budget={"max_usd": cap})
        try:
            evaluate(path, output_dir=folder / "out")
        except RunStoppedError as stopped:
            assert "max_usd was reached" in str(stopped)
        assert 0 < server.usd <= cap
        result = evaluate(path, output_dir=folder / "out", max_usd=1)
        assert result.loss == 0 and result.usd == pytest.approx(server.usd)


def test_the_last_of_a_cap_does_not_go_to_answers_that_are_sure_to_be_cut_off(server):
    server.handler = lambda _: "yes " * 300
    path = program(one_call(", 'gpt-4o', max_tokens=2000", "[:3]"), cases=4, execution={"parallel_test_cases": 1})
    with pytest.raises(RunStoppedError, match="max_usd"):
        evaluate(path, max_usd=0.01)
    assert evaluate(path, max_usd=1).loss == 0 and len(server.answered) == 4


@pytest.mark.parametrize(
    ("model", "key"), [("gpt-4o-mini", "max_tokens"), ("gpt-5-mini", "max_completion_tokens")], ids=["old", "new"]
)
def test_a_request_with_no_limit_gets_one_under_a_cap_and_more_room_if_it_needs_it(server, model, key):
    server.handler = lambda _: "word " * 4000 + "yes"
    code = one_call(f", {model!r}", ".split()[-1]")
    result = evaluate(program(code, cases=3, budget={"max_usd": 1}))
    assert result.loss == 0 and result.usd == pytest.approx(server.usd)
    assert [request.body[key] for request in server.answered] == [4096, 16384, 16384, 16384]


def test_with_no_cap_a_request_goes_as_it_is(server):
    evaluate(program(one_call(", seed=7"), cases=1))
    messages = [{"role": "system", "content": "Say it."}, {"role": "user", "content": "0"}]
    assert server.requests[0].body == {"model": "gpt-4o-mini", "messages": messages, "seed": 7}


def test_passing_failures_never_reach_the_program_and_do_not_count_against_its_time(server):
    failures = iter([Fail(429, retry_after=1.5), CUT, Fail(503), web.Response(text="<html>")])
    server.handler = lambda _: next(failures, "yes")
    result = evaluate(program(one_call(), cases=1, target={"timeout": 1}))
    assert (result.loss, result.calls, len(server.requests)) == (0, 1, 5)


def test_a_rejection_reaches_the_program_as_it_came(server):
    server.handler = lambda request: Fail(400, "too rude") if request.system == "Rude." else "yes"
    code = f"""{ASK}
def answer(question):
    try:
        return ask("Rude.", question)
    except urllib.error.HTTPError as error:
        assert (error.code, json.load(error)["error"]["message"]) == (400, "too rude")
        return ask("Kind.", question)
"""
    result = evaluate(program(code, cases=2))
    assert (result.loss, result.calls) == (0, 2)


def test_a_program_that_crashes_on_a_reply_pays_for_it_once(server):
    code = PIPELINE.replace("    return ask(", "    assert question != '1'\n    return ask(")
    result = evaluate(program(code, cases=4, budget={"max_usd": 1}))
    assert not server.repeated() and result.usd == pytest.approx(server.usd)


def test_a_stated_rate_limit_holds_for_the_programs_model(server):
    server.handler = lambda request: Say(models(request), delay=0.01)
    evaluate(program(cases=8, execution={"rate_limits": {"gpt-4o-mini": {"in_flight": 2}}}))
    assert server.most_in_flight == 2


def test_a_model_that_is_first_seen_at_run_time_gets_its_share_of_a_clusters_limit(server, monkeypatch):
    reports = []

    async def rate_shares(pool, usage):
        reports.append(([state for state, _ in usage.values()], len(server.requests)))
        return dict.fromkeys(usage, 1.0 if len(reports) > 1 else 0.0)

    monkeypatch.setattr("evaltune_cluster.start._InProcess.remote", True)
    monkeypatch.setattr("evaltune_cluster.start._InProcess.rate_shares", rate_shares, raising=False)
    evaluate(program(cases=1, execution={"rate_limits": {"gpt-4o-mini": {"requests_per_minute": 6000}}}))
    # With no share, only the first of its three calls goes.
    assert (reports[1], reports[-1]) == ((["busy"], 1), (["ended"], 3))


def test_one_slot_is_enough_for_a_case_and_its_calls(server):
    assert evaluate(program(cases=3, execution={"parallel_test_cases": 1}, budget={"max_calls": 3})).calls == 3


def test_a_wrong_key_stops_the_run_and_is_not_shown(server):
    server.handler = lambda request: Fail(401, f"Incorrect API key provided: {KEY}")
    with pytest.raises(RunStoppedError, match=r"refused a call of your program\. Check the key") as stopped:
        evaluate(program())
    assert KEY not in str(stopped.value) and len(server.requests) == 1


def test_a_model_with_no_price_is_not_called_under_a_dollar_cap_and_never_reported_as_free(server):
    server.models["house"], server.handler = "gpt-4o", lambda _: "yes"
    code = one_call(", 'house'")
    with pytest.raises(InputError, match=r"calls 'house' at 127\.0\.0\.1:\d+, for which no price is known"):
        evaluate(program(code, budget={"max_usd": 1}))
    assert not server.requests
    assert evaluate(program(code, cases=2)).unpriced == ["house"]
    assert evaluate(
        program(code, cases=2, target={"cost_max": 0.1}, budget={"max_usd": 1}), fresh=True
    ).usd == pytest.approx(0.2)


UNSEEN = {
    "another service": ("urllib.request.urlopen(os.environ['SERVER'] + '/token', b'')", "sees no model call", 1),
    "reported usage": ("return {'output': 'yes', 'usage': {'usd': 0.01}}", "sees no model call", 1),
    "no sign of a model": ("pass", "sees no model call", 5),
    "beside seen calls": (
        "ask('Say it.', q); http.client.HTTPConnection(os.environ['SERVER'][7:]).request('POST', '/model/m/converse')",
        "paid calls that evaltune cannot meter",
        1,
    ),
}


@pytest.mark.parametrize(("line", "message", "calls"), UNSEEN.values(), ids=UNSEEN)
def test_calls_that_cannot_be_seen_still_need_a_ceiling(server, monkeypatch, line, message, calls):
    monkeypatch.setenv("SERVER", server.url)
    code = f"""{ASK}
import http.client
def answer(q):
    open("log", "a").write("call\\n")
    {line}
    return "yes"
"""
    with pytest.raises(InputError, match=rf"target\.cost_max: .*{message}.*`cost_max: 0\.02`"):
        evaluate(program(code, cases=40, budget={"max_usd": 1}))
    assert len(lines("log")) == calls
    result = evaluate(program(code, cases=3, budget={}), fresh=True)
    assert result.unpriced == ["app.py:answer"] * ("usage" not in line)


def test_a_price_that_the_program_states_under_a_ceiling_counts_where_it_is_higher(server):
    server.handler = lambda _: "yes"
    code = ASK + "\nanswer = lambda q: {'output': ask('Say it.', q), 'usage': {'usd': 0.01 * int(q)}}"
    result = evaluate(program(code, cases=2, target={"cost_max": 0.1}, budget={"max_usd": 1}))
    assert result.usd == pytest.approx(0.01 + server.usd / 2)


def test_tokens_that_the_program_reports_beyond_those_seen_count_under_a_ceiling(server):
    server.handler = lambda _: "yes"
    code = ASK + "\nanswer = lambda q: {'output': ask('Say it.', q), 'usage': {'input_tokens': 100_000}}"
    model = {"provider": "openai", "name": "gpt-4o-mini"}
    result = evaluate(program(code, cases=2, model=model, target={"cost_max": 0.1}, budget={"max_usd": 1}))
    assert result.usd == pytest.approx(2 * 0.015)


def test_a_program_that_states_its_price_needs_none_for_its_model_to_compare_costs(server):
    server.models["house"], server.handler = "gpt-4o", lambda _: "yes"
    code = ASK + "\nanswer = lambda q: {'output': ask('Say it.', q, 'house'), 'usage': {'usd': 0.01}}"
    search = {"goal": "cost", "tolerance": 0.05}
    assert evaluate(program(code, cases=2, search=search)).usd == pytest.approx(0.02)
    with pytest.raises(InputError, match=r"calls 'house' at .*for which no price is known"):
        evaluate(program(one_call(", 'house'"), search=search))


def test_a_conversation_that_the_provider_holds_is_reserved_for():
    async def respond(request):
        body = await request.json()
        tokens = 30_000 if "previous_response_id" in body or len(body["input"]) > 100 else 1
        billed.append(tokens * 2.5e-6)
        usage = {"input_tokens": tokens, "output_tokens": 0}
        return web.json_response({"id": f"resp_{len(billed)}", "model": "gpt-4o", "output": [], "usage": usage})

    def calling(*lines):
        code = f"""import json, urllib.request
def ask(text, **more):
    body = json.dumps({{"model": "gpt-4o", "input": text, "max_output_tokens": 16, **more}}).encode()
    return json.load(urllib.request.urlopen({server.url!r} + "/held/responses", body))["id"]
def answer(question):
    return {" and ".join(lines)}"""
        return program(code, cases=1)

    billed = []
    with ProviderServer(routes=[web.post("/held/responses", respond)]) as server:
        with pytest.raises(RunStoppedError, match="max_usd"):
            evaluate(calling("ask('Hi')", "ask('More', previous_response_id='resp_of_yesterday')"), max_usd=0.05)
        assert sum(billed) < 0.05
        result = evaluate(calling("ask('More', previous_response_id=ask('x' * 30_000))"), max_usd=0.16)
        assert result.usd == pytest.approx(0.15)


def test_a_case_that_needs_no_model_is_free(server):
    code = PIPELINE.replace("    kind =", "    if int(question) < 3:\n        return 'yes'\n    kind =")
    result = evaluate(program(code, cases=6, budget={"max_usd": 1}))
    assert (result.unpriced, result.usd) == ([], pytest.approx(server.usd))


def test_with_recording_off_the_ceiling_is_asked_for_before_any_call(server):
    with pytest.raises(InputError, match=r"target\.cost_max: max_usd can hold only if"):
        evaluate(program(target={"record": False}, budget={"max_usd": 1}))
    assert not server.requests


def test_a_model_call_at_import_is_paid_for_once_and_is_no_cases_cost(server):
    server.handler = lambda _: "yes"
    code = one_call() + "\nGREETING = ask('Warm up.', 'now')\n"
    target = {"thread_safe": False, "processes": 3}
    result = evaluate(program(code, cases=9, target=target, budget={"max_usd": 1}))
    assert [request.system for request in server.answered].count("Warm up.") == 1
    assert result.usd == pytest.approx(server.usd)


def test_on_ray_both_sides_share_steps_and_the_bill_is_the_servers(server):
    result = evaltune.optimize(program(steps=STEPS, cases=120, budget={"max_usd": 1}, search=MENDED), workers=2)
    assert result.verdict == "improved" and result.summary["usd"] == pytest.approx(server.usd)
    assert not server.repeated() and rows(result.folder / "trials.jsonl")
