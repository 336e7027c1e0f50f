"""No key reaches a file, a prompt or a message, and a run writes to none of its inputs."""

from pathlib import Path

import pytest

import evaltune
from evaltune.errors import EvaltuneError
from tests.support.command import cli
from tests.support.evals import evaluate, optimize, project
from tests.support.router import DEMOS, FIRST_DRAFT, HEAT, KEY, TEXT, agent, chance, router, write_project
from tests.support.server import Fail

SHORT = {"max_cycles": 1, "numeric_phase": {"max_trials": 2}, "textual_phase": {"max_trials": 2}}


def echoing(request):
    """Quotes the key in some answers and some errors, which the Critic is then shown."""
    share, quoted = chance(request.input), request.headers["Authorization"]
    if request.role == "agent" and share < 0.3:
        return f"I was called with {quoted}" if share < 0.15 else Fail(400, f"Bad request from {quoted}")
    return router(request)


def files_holding(text):
    return [path for path in Path("results").rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


def test_a_written_out_key_that_the_server_echoes_reaches_nothing(server):
    server.handler, key = echoing, "sk-live-4471-abcd"
    path = project(server.url, 60, model={"api_key": key}, axes=TEXT | HEAT | DEMOS, **SHORT)
    done = cli("run", path, "--workers", 0, "--progress", "json")
    assert done.returncode == 0, done.stderr
    assert key not in done.stdout + done.stderr and not files_holding(key)
    assert not any(key in request.key for request in server.requests)
    assert any("[secret]" in request.input for request in server.of_role("critic"))
    assert [path.name for path in files_holding("${ANTHROPIC_API_KEY}") if path.stem == "best"] == ["best.yaml"]


def test_a_key_from_dotenv_reaches_nothing_and_the_inputs_stay_as_they_were(server):
    server.handler = echoing
    Path("prompt.md").write_text(FIRST_DRAFT)
    path = project(server.url, 120, top={"instructions": {"file": "prompt.md"}}, **SHORT)
    inputs = {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in Path().iterdir()}
    assert evaltune.optimize(path, workers=0).patch
    assert not files_holding(KEY) and not any(KEY in request.key for request in server.requests)
    left = set(Path().iterdir()) - {Path("results")}
    assert {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in left} == inputs


@pytest.mark.parametrize("same_server", [False, True])
def test_each_agent_of_a_comparison_uses_the_key_beside_it(server, same_server):
    a = project(server.url, 4)
    b = agent(server.url if same_server else f"{server.url}/b", top={"instructions": {"inline": "B"}})
    b = write_project(Path("b"), b, 4)
    Path("b/.env").write_text("ROUTER_KEY=the-key-of-b\n")
    evaltune.compare(a, b, workers=0)
    sent = {(request.system, request.headers["Authorization"]) for request in server.requests}
    assert sent == {(FIRST_DRAFT, f"Bearer {KEY}"), ("B", "Bearer the-key-of-b")}


@pytest.mark.parametrize("padding", [0, 430, 860])
def test_no_part_of_a_key_is_left_where_a_long_error_is_cut(server, padding):
    server.handler = lambda request: Fail(401, "." * padding + f"Incorrect key {KEY} " * 10)
    with pytest.raises(EvaltuneError) as refusal:
        optimize(server.url, 24)
    assert "[secret]" in str(refusal.value) and "sk-" not in str(refusal.value) and not files_holding("sk-ant")


@pytest.mark.parametrize(
    "line", [f"api_key: [{KEY}", f'api_key: "{KEY}', f"api_key: {KEY}: x", f"api_key: [{KEY}]", f"api_keys: {KEY}"]
)
def test_a_mistake_on_the_keys_line_does_not_show_the_key(server, line):
    path = project(server.url)
    path.write_text(path.read_text().replace("api_key: ${ROUTER_KEY}", line))
    with pytest.raises(EvaltuneError) as refusal:
        evaltune.evaluate(path, workers=0)
    assert "0123456789" not in str(refusal.value)


def test_settings_that_stand_where_secrets_do_are_left_alone(server):
    kind, hint = "application/json; charset=utf-8", "The word that the customer logs in with."
    params = {"headers": {"Accept": kind}, "fields": {"password": {"description": hint}}}
    cases = [{"input": text, "ground_truth": text} for text in (kind, hint)]
    server.handler = lambda request: request.input
    assert evaluate(server.url, cases, top={"params": params}).loss == 0
    server.handler = router
    best = optimize(server.url, 24, top={"params": params}, **SHORT).best.read_text()
    assert kind in best and hint in best
