"""An unchanged program, from `init --discover` through `run` to `apply`."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

import evaltune
from evaltune.errors import InputError
from evaltune.spec.agent_file import AgentFile
from evaltune.spec.suite import Suite
from tests.support.command import cli, run_folders
from tests.support.own_code import write
from tests.support.providers import KEY, ProviderServer
from tests.support.router import text_of, tickets, topic_of

RULE = """Name the "topic", as in {"a": 'b'}: 100% `exact`, C:\\new, $5."""
PYTHON = """
    import os, sys, textwrap
    from openai import OpenAI

    client = OpenAI(api_key=os.environ["SHOP_KEY"])
    SUMMARY_PROMPT = "Repeat what the ticket is about."

    def ask(system, text):
        messages = [{"role": "system", "content": system}, {"role": "user", "content": text}]
        return client.chat.completions.create(model="gpt-4o-mini", messages=messages).choices[0].message.content

    def route(ticket, summary):
        return textwrap.dedent(f'''
            Route the ticket: {ticket}
            Answer with one word.
        ''').strip()

    def answer(ticket):
        summary = ask(SUMMARY_PROMPT, ticket)
        return ask(route(ticket, summary), summary)

    if __name__ == "__main__":
        print(answer(sys.argv[1]))
"""
NODE = """
    const ticket = process.argv[2];
    const routerPrompt = `Route the ticket: ${ticket}\\nAnswer with one word.`;
    const reply = await fetch(`${process.env.OPENAI_BASE_URL}/chat/completions`, {
      method: "POST",
      headers: { authorization: `Bearer ${process.env.SHOP_KEY}`, "content-type": "application/json" },
      body: JSON.stringify({
        model: "gpt-4o-mini", temperature: 0.5, max_tokens: 99,
        messages: [{ role: "system", content: routerPrompt }, { role: "user", content: ticket }],
      }),
    });
    console.log((await reply.json()).choices[0].message.content);
"""
# It needs no SDK, which takes long to import.
SMALL = """
    import json, os, httpx2

    client = httpx2.Client(base_url=os.environ["OPENAI_BASE_URL"], headers={"authorization": "Bearer " + os.environ["SHOP_KEY"]})
    MODEL = "gpt-4o-mini"
    FIRST = "Repeat what the ticket is about."
    SECOND = "Route the ticket."

    def ask(system, text, **settings):
        messages = [{"role": "system", "content": system}, {"role": "user", "content": text}]
        reply = client.post("/chat/completions", json={"messages": messages, "max_tokens": 99, **settings})
        return reply.raise_for_status().json()["choices"][0]["message"]["content"]

    def answer(ticket):
        summary = ask(FIRST, ticket, model=MODEL, temperature=0.5)
        return ask(SECOND, summary, model=MODEL, temperature=0.5)
"""  # noqa: E501
NEW = f"Route the ticket. {RULE} ${{HOME}}"


def shop(request):
    if request.role == "critic":
        done = RULE in text_of(request) or "Route" not in text_of(request)
        return {"gradient": "" if done else "Add the rule.", "done": done}
    if request.role == "applier":
        return {"new_text": f"{text_of(request)}\n{RULE}", "summary": "Added the rule."}
    if "Repeat" in request.system:
        return request.input
    return topic_of(request.input) if RULE in request.system else "billing"


@pytest.fixture
def server(monkeypatch):
    write({"cases.jsonl": "".join(json.dumps(row) + "\n" for row in tickets(48))})
    with ProviderServer(shop) as running:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", running.endpoint("anthropic"))
        monkeypatch.setenv("OPENAI_BASE_URL", running.endpoint("openai"))
        monkeypatch.setenv("A_GATEWAY", running.endpoint("openai"))
        monkeypatch.setenv("SHOP_KEY", KEY)
        monkeypatch.setenv("OPENAI_API_KEY", "sk-for-another-server-0123456789")
        yield running


def steps(path="agent.yaml"):
    return AgentFile.read(Path(path)).spec.model_dump(exclude_none=True)["steps"]


def discover(code=SMALL, **options):
    write({"app.py": code})
    return evaltune.init(cases="cases.jsonl", target="app.py:answer", discover=True, **options)


def tuned(code=SMALL, **patch):
    """A run that proves a new text for the second step, and `patch` with it."""
    discover(code)
    agent = yaml.safe_load(Path("agent.yaml").read_text())
    patch = {f"steps.{path.replace('_', '.')}": value for path, value in patch.items()}
    patch[f"steps.{[*agent['steps']][-1]}.instructions"] = NEW.replace("${", "$${")
    agent["evaluations"]["optimizer"] |= {"axes": {}, "candidates": [patch]}
    Path("agent.yaml").write_text(yaml.safe_dump(agent, sort_keys=False))
    result = evaltune.optimize("agent.yaml", workers=0)
    assert result.verdict == "improved"
    return result.folder


def sent_by_itself(server):
    exec(Path("app.py").read_text(), names := {})
    names["answer"]("A ticket about login.")
    return [(request.system, request.model, request.temperature) for request in server.requests[-2:]]


@pytest.mark.parametrize(
    ("name", "code", "target", "program", "found"),
    [
        ("app.py", PYTHON, "app.py:answer", sys.executable, ["summary", "route"]),
        ("app.mjs", NODE, "node app.mjs {{input}}", "node", ["router"]),
    ],
    ids=["python", "command"],
)
def test_a_program_is_discovered_tuned_and_changed_with_no_edit(server, name, code, target, program, found):
    if not shutil.which(program):
        pytest.skip("needs Node")
    write({name: code})
    original = Path(name).read_text()

    done = cli("init", "--cases", "cases.jsonl", "--target", target, "--discover", stdin=subprocess.DEVNULL)

    assert done.returncode == 0, done.stderr
    assert "at most $0.50" in done.stdout.splitlines()[0]
    assert list(steps()) == found
    assert steps()[found[-1]]["instructions"] == "Route the ticket: {{ticket}}\nAnswer with one word."
    file = AgentFile.read(Path("agent.yaml"))
    train = {case.input for case in Suite.of(file).split(file.spec.evaluations.optimizer).train}
    assert len(asked := {request.input for request in server.requests}) == 8
    assert asked <= train
    assert 'endpoint: "${OPENAI_BASE_URL}", api_key: "${SHOP_KEY}"' in Path("agent.yaml").read_text()

    done = cli("run", "--workers", 0, "--max-cycles", 1)
    assert "Improved" in done.stdout, done.stderr
    assert Path(name).read_text() == original
    done = cli("apply", *run_folders(), "--yes")

    assert "+++ " + str(Path(name).resolve()) in done.stdout, done.stderr
    subprocess.run([program, name, "It is about login."], check=True, capture_output=True)
    assert server.requests[-1].system == f"Route the ticket: It is about login.\nAnswer with one word.\n{RULE}"
    assert Path(f"{name}.bak").read_text() == original
    assert "match" not in steps()[found[-1]]
    assert not [path for path in Path().rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]


def test_apply_works_once_refuses_changed_code_and_can_be_undone(server):
    run = tuned(second_temperature=0.1, first_model="gpt-4.1-mini", second_model="gpt-4.1-mini")
    before = {path: path.read_text() for path in (Path("app.py"), Path("agent.yaml"))}
    assert steps(run / "best.yaml")["second"]["match"] == "Route the ticket."
    assert evaltune.evaluate(run / "best.yaml", workers=0).loss == 0
    Path("app.py").write_text(before[Path("app.py")] + "LATER = 1\n")
    with pytest.raises(InputError, match=r"has changed since the run.*app\.py"):
        evaltune.apply(run)
    Path("app.py").write_text(before[Path("app.py")])

    assert not evaltune.apply(run).by_hand

    after = {path: path.read_text() for path in before}
    assert [each[1:] for each in sent_by_itself(server)] == [("gpt-4.1-mini", 0.5), ("gpt-4.1-mini", 0.1)]
    assert server.requests[-1].system == NEW
    assert steps()["second"] == {"instructions": NEW, "model": "gpt-4.1-mini", "temperature": 0.1}
    assert "in place already" in str(evaltune.apply(run))
    # Either file alone is also what a kill between the two leaves.
    for undone in ([Path("app.py")], [Path("agent.yaml")], before):
        for path in undone:
            shutil.copy(f"{path}.bak", path)
        assert evaltune.apply(run).files == [path.resolve() for path in undone]
        assert {path: path.read_text() for path in before} == after


def test_what_cannot_be_written_is_printed_and_works_before_and_after_it_is_pasted(server):
    run = tuned(SMALL + '    COPY = "Route the ticket."\n', second_model="gpt-4.1-mini")
    original = Path("app.py").read_text()

    done = cli("apply", run, "--yes")

    assert Path("app.py").read_text() == original
    for told in (f"-----\n{NEW}\n-----", "app.py:7, app.py:17", "may also serve first", "not yet changed"):
        assert told in done.stdout, done.stdout + done.stderr
    assert "not yet changed" in str(evaltune.apply(run))
    assert evaltune.evaluate("agent.yaml", workers=0).loss == 0
    Path("app.py").write_text(original.replace('"Route the ticket."', repr(NEW)))
    assert evaltune.evaluate("agent.yaml", workers=0).loss == 0
    assert evaltune.apply(run).files == [Path("agent.yaml").resolve()]
    assert "match" not in Path("agent.yaml").read_text()


def test_a_copy_that_the_program_never_read_is_not_taken_for_its_prompt(server, monkeypatch):
    monkeypatch.setenv("SECOND", "Route the ticket.")
    write({"notes.txt": "Route the ticket."})
    change = evaltune.apply(tuned(SMALL.replace('"Route the ticket."', 'os.environ["SECOND"]')))
    assert "notes.txt:1, but the program was not seen to read" in str(change)
    assert Path("notes.txt").read_text() == "Route the ticket."


def test_a_prompt_in_the_message_is_tuned_where_the_system_prompt_says_nothing(server):
    code = SMALL.replace("ask(SECOND, summary", 'ask("You are a helpful assistant.", f"{summary}\\nRoute it to its team, in one word."')  # fmt: skip  # noqa: E501
    server.handler = lambda r: shop(r if r.role != "agent" or "Repeat" in r.system else replace(r, system=r.input))
    agent = discover(code.replace("FIRST, ticket", 'FIRST, f"The ticket is this one, in full: {ticket}"')).agent
    texts = ["Repeat what the ticket is about.", "{{summary}}\nRoute it to its team, in one word."]
    assert [step["instructions"] for step in steps().values()] == texts
    evaltune.apply(evaltune.optimize(agent, workers=0, max_cycles=1).folder)
    assert sent_by_itself(server)[-1][0] == "You are a helpful assistant."
    assert server.requests[-1].input.endswith(f"login.\nRoute it to its team, in one word.\n{RULE}")


def test_the_run_does_not_pay_again_for_what_discovery_asked(server):
    agent = discover().agent
    asked, count = {request.key for request in server.requests}, len(server.requests)
    evaltune.optimize(agent, workers=0, max_cycles=1)
    assert count == 16 and asked.isdisjoint(request.key for request in server.requests[count:])


def test_settings_that_vary_and_a_key_in_a_prompt_stay_out_of_the_file(server):
    code = SMALL.replace("FIRST, ticket, model=MODEL, temperature=0.5", "FIRST, ticket, model=MODEL, temperature=len(ticket) / 99")  # fmt: skip  # noqa: E501
    discover(code.replace('"Route the ticket."', '" ".join(["Route ${it}. Sign with", os.environ["SHOP_KEY"]])'))
    assert list(steps().values()) == [
        {"instructions": "Repeat what the ticket is about.", "model": "gpt-4o-mini"},
        {"instructions": "Route ${it}. Sign with {{value}}", "model": "gpt-4o-mini", "temperature": 0.5},
    ]


@pytest.mark.parametrize(
    ("code", "options", "message"),
    [
        ("def answer(ticket): return 'billing'", {}, "no model call"),
        ("def answer(ticket): raise ValueError('no such shop')", {}, "no such shop"),
        (SMALL.replace("SHOP_KEY", "UNSET_KEY"), {}, "UNSET_KEY"),
        (SMALL.replace("SHOP_KEY", "OPENAI_API_KEY"), {}, "401"),
        (SMALL, {"max_usd": 1e-7}, "Raise it with --max-usd"),
    ],
    ids=["no call", "crash", "no key", "wrong key", "cap"],
)
def test_a_discovery_that_fails_says_why_and_leaves_nothing(server, code, options, message):
    with pytest.raises(InputError, match=message):
        discover(code, folder="tuning", **options)
    assert not Path("tuning").exists()
    assert not server.usd


def test_a_discovery_that_fails_with_no_key_at_hand_says_where_to_put_one(server, monkeypatch):
    Path(".env").unlink(missing_ok=True)
    for name in ("ANTHROPIC_API_KEY", "OPENAI_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(InputError, match=r"(?s)cannot sign in.*put it in \.env"):
        discover("def answer(ticket): raise TypeError('cannot sign in')")


def test_the_cap_of_a_discovery_holds(server):
    found = discover(max_usd=0.0001)
    assert 0 < server.usd <= 0.0001
    assert "The cap was reached" in str(found)


def test_a_model_with_no_price_runs_only_without_a_given_cap(server):
    server.models["our-own"] = server.models["gpt-4o-mini"]
    with pytest.raises(InputError, match="No price is known for our-own"):
        discover(code := SMALL.replace("gpt-4o-mini", "our-own"), max_usd=1)
    assert not server.requests
    discover(code, announce=(said := []).append)
    assert "only the number of cases" in said[-1]
    assert evaltune.optimize("agent.yaml", workers=0, max_cycles=1).verdict == "improved"


def test_a_project_in_a_folder_of_its_own_changes_the_program_beside_it(server):
    agent = discover(folder="tuning").agent
    evaltune.apply(evaltune.optimize(agent, workers=0, max_cycles=1).folder)
    assert sent_by_itself(server)[-1][0] == f"Route the ticket.\n{RULE}"


def test_a_command_that_reads_plain_text_with_no_ground_truth_gets_a_file_that_works(server):
    if not shutil.which("node"):
        pytest.skip("needs Node")
    write({"app.mjs": NODE.replace("process.argv[2]", '(await import("fs")).readFileSync(0, "utf8").trim()')})
    write({"questions.csv": "input\n" + "".join(f"{row['input']}\n" for row in tickets(20))})
    agent = evaltune.init("tuning", cases="questions.csv", target="node app.mjs", discover=True).agent
    assert steps(agent)["router"]["instructions"] == "Route the ticket: {{ticket}}\nAnswer with one word."
    spec = AgentFile.read(agent).spec
    assert (spec.target.command, spec.target.stdin) == (["node", "../app.mjs"], "text")
    assert spec.evaluations.model == spec.evaluations.optimizer.proposer
    assert evaltune.plan(agent).trials
