"""The user's own agent as a Python function, an endpoint or a command."""

import asyncio
import json
import os
import random
import signal
import sys
import time
from collections import Counter
from pathlib import Path

import psutil
import pytest
from aiohttp import web

import evaltune
from evaltune.agents.targets.replies import read_reply, read_usage
from evaltune.errors import InputError, RunStoppedError
from tests.support.command import cli, run_folders, start, wait_until
from tests.support.own_code import LEVEL, LEVELLED, lines, numbers, project, write
from tests.support.server import Fail, ModelServer
from tests.support.timing import only_hangs_time_out

LOG = """
def log(text, name="calls.log"):
    with open(name, "a") as file:
        file.write(f"{text}\\n")
"""
SHORT = {"axes": LEVEL, "max_cycles": 1, "numeric_phase": {"max_trials": 4}}
MODEL = {"provider": "openai", "name": "mine", "api_key": "a-key-that-no-target-gets"}
PRICES = {"mine": {"input": 1000, "output": 2000, "cache_read": 100}}


def evaluate(path, **keywords):
    return evaltune.evaluate(path, workers=0, **keywords)


def optimize(path, **keywords):
    return evaltune.optimize(path, workers=0, **keywords)


def ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def endpoint(**handlers):
    return ModelServer(routes=[web.post(f"/{name}", handler) for name, handler in handlers.items()])


def test_a_python_target_is_tuned_on_ray_beside_the_users_own_optimizer_and_cluster_modules():
    write({"optimizer.py": "YES = 'yes'", "cluster.py": "NO = 'no'"})
    code = """
        from cluster import NO
        from optimizer import YES
        def answer(input, config):
            print("noise")
            return YES if int(input) % 10 < config.params["level"] else NO
    """
    path = project(code, cases=120, search=SHORT)
    done = cli("run", path, "--workers", 2)
    assert done.returncode == 0, done.stderr[-2000:]
    assert done.stdout.startswith("Improved") and "noise" not in done.stdout
    assert evaltune.load(run_folders()[0] / "best.yaml").params["level"] > 1
    assert not list(Path().rglob("__pycache__"))


def test_the_target_gets_the_settings_and_the_history_but_no_key_or_expected_answer():
    code = """
        import json, os
        async def answer(input, config):
            with open("calls.log", "a") as file:
                print(json.dumps([input, config.as_dict(), os.environ["FROM_DOTENV"]]), file=file)
            config.params["level"] += 1
            return f"re {input}"
    """
    write({".env": "FROM_DOTENV=here"})
    cases = [{"turns": [{"input": "a", "ground_truth": "re a"}, {"input": "b", "ground_truth": "hidden"}]}]
    demos = [{"input": "q", "output": "r"}]
    assert evaluate(project(code, cases=cases, model=MODEL, demos=demos)).loss == 0.5
    text, config, variable = json.loads(lines("calls.log")[1])
    assert (text, variable, config["instructions"]) == ("b", "here", "Be right.")
    assert (config["demos"], config["params"], config["model"]["name"]) == (demos, {"level": 1}, "mine")
    assert config["history"] == [{"role": "user", "content": "a"}, {"role": "assistant", "content": "re a"}]
    assert not any(word in Path("calls.log").read_text() for word in ("hidden", MODEL["api_key"]))


@pytest.mark.parametrize(
    ("parameters", "right"),
    [
        ("q, top_k=3", "top_k == 3"),
        ("q, history=None, config=None", "history is None and config.params.level"),
        ("q, *, cfg", "cfg.params.level"),
        ("q, settings, top_k=3", "settings.params.level"),
        ("*given", "given[1].params.level"),
    ],
)
def test_the_config_takes_the_place_of_no_default(parameters, right):
    assert evaluate(project(f"def answer({parameters}): return 'yes' if {right} else 'no'")).loss == 0


def test_an_eval_that_scores_nothing_shows_an_answer():
    result = evaluate(project("def answer(q): return {'response': 'yes', 'session': 1}"))
    assert '"session"' in str(result) and "'yes' was expected" in str(result)


@pytest.mark.parametrize("reference", ["pkg/main.py:bot.answer", "pkg.main:bot.answer"])
def test_a_package_with_relative_imports_and_a_streaming_method(reference):
    main = """
        from . import words
        class Bot:
            def answer(self, input):
                yield from words.YES
        bot = Bot()
    """
    write({"pkg/__init__.py": "", "pkg/words.py": "YES = 'yes'", "pkg/main.py": main})
    assert evaluate(project(target={"python": reference})).loss == 0


@pytest.mark.parametrize(
    ("kind", "act", "failure"),
    [
        ("def", "os._exit(3)", "crash"),
        ("def", "ctypes.string_at(0)", "crash"),
        ("def", "raise ValueError('no')", "crash"),
        ("async def", "sys.exit(1)", "crash"),
        ("def", "time.sleep(600)", "timeout"),
        ("async def", "time.sleep(600)", "timeout"),
        ("def", "re.match('(a+)+$', 'a' * 60 + 'b')", "timeout"),
    ],
)
def test_a_crash_or_hang_fails_that_case_only(kind, act, failure):
    pause = "await asyncio.sleep(0.05)" if "async" in kind else "time.sleep(0.05)"
    code = f"""
        import asyncio, ctypes, os, re, sys, time
        {kind} answer(input, config):
            if input == "2":
                {act}
            {pause}
            return "yes"
    """
    result = evaluate(project(code, cases=5, target={"timeout": 0.7 if failure == "timeout" else 60}))
    assert (result.failed, list(result.failures), result.loss) == (1, [failure], pytest.approx(0.2))
    assert not [child for child in psutil.Process().children() if "start.py" in " ".join(child.cmdline())]


def test_a_target_that_always_raises_stops_the_run_with_its_line():
    with pytest.raises(RunStoppedError, match=r"every case.*KeyError: 'x' \(app.py, line 1\)"):
        evaluate(project("def answer(input, config): return {}['x']", cases=2))


@pytest.mark.parametrize(
    ("code", "target", "message"),
    [
        ("", {"python": "gone.py:answer"}, "there is no file"),
        ("", {"python": "gone.app:answer"}, "no such module"),
        ("", {"python": "app.py"}, "file.py:function"),
        ("def answers(input, config): ...", {}, "Did you mean 'answers'"),
        ("import not_installed", {}, r"No module named 'not_installed' \(app.py, line 1\)"),
        ("def answer(:", {}, "SyntaxError"),
        ("import os; os._exit(4)", {}, "exited with 4"),
        ("def answer(a, b, c): ...", {}, r"takes \(input, config\)"),
        ("", {"command": ["no-such-program"]}, "not a program"),
        ("", {"command": [sys.executable, "gone.py"]}, "there is no file"),
        ("", {"command": "cat | head"}, "no shell"),
        ("", {"http": "localhost:80"}, "whole URL"),
        ("", {"http": {"url": "http://127.0.0.1:9", "body": {"q": "{{inptu}}"}}}, "Did you mean 'input'"),
        ("", {"http": {"url": "http://127.0.0.1:9", "headers": {"K": "${UNSET_KEY}"}}}, "is not set"),
        ("", {"http": "http://127.0.0.1:9", "command": ["cat"]}, "exactly one"),
    ],
)
def test_a_target_that_cannot_work_is_bad_input_and_leaves_no_run(code, target, message):
    with pytest.raises(InputError, match=message):
        optimize(project(code, target=target, search=SHORT))
    assert not run_folders()


def test_calls_overlap_in_one_process():
    code = """
        import threading
        together = threading.Barrier(8)
        def answer(input, config):
            together.wait(120)
            return "yes"
    """
    result = evaluate(project(code, cases=8))
    assert (result.loss, result.calls) == (0, 8)


def test_code_that_is_not_thread_safe_runs_one_to_a_process_and_waiting_is_no_time_out():
    code = """
        import os, sqlite3, time
        db = sqlite3.connect(":memory:")
        def answer(input, config):
            global current
            current = input
            db.execute("select 1")
            time.sleep(0.1)
            log(os.getpid())
            return "yes" if current == input else "mixed up"
    """
    # The queue grows to more than three seconds.
    target, execution = {"thread_safe": False, "processes": 2, "timeout": 3}, {"parallel_test_cases": 128}
    result = evaluate(project(code + LOG.replace("\n", "\n        "), cases=128, target=target, execution=execution))
    assert (result.loss, result.calls, len(set(lines("calls.log")))) == (0, 128, 2)


def test_latency_leaves_out_the_start_of_a_process():
    code = "import time\ntime.sleep(1)\nREADY = time.time()\ndef answer(input, config): return str(READY)"
    events = []
    evaluate(project(code, cases=2, target={"thread_safe": False}), on_event=events.append)
    calls = [(event.data["outcome"], event.time) for event in events if event.name == "call"]
    assert [outcome.seconds <= ended_at - float(outcome.value["reply"]) for outcome, ended_at in calls] == [True] * 2


def test_a_providers_errors_inside_the_target_are_the_worlds(server):
    code = f"""
        import json, urllib.request
        def answer(input, config):
            body = json.dumps({{"model": "m", "messages": [{{"role": "user", "content": input}}]}}).encode()
            with urllib.request.urlopen("{server.url}/v1/chat/completions", body) as reply:
                return json.load(reply)["choices"][0]["message"]["content"]
    """
    server.handler = lambda _: Fail(429) if len(server.requests) <= 8 else "yes"
    result = evaluate(project(code, cases=2, target={"record": False}))
    assert (result.loss, result.calls) == (0, 2)
    server.handler = lambda _: Fail(401)
    with pytest.raises(RunStoppedError, match="key that this code uses was refused"):
        evaluate("agent.yaml")


def test_editing_the_code_starts_a_new_run_and_its_own_log_does_not():
    write({"helper.py": LOG})
    code = "from helper import log\n" + LEVELLED.replace("    return", "    log(input)\n    return")
    path = project(code, cases=40, search=SHORT)
    first = optimize(path)
    assert len(lines("calls.log")) == first.summary["calls"]
    assert optimize(path).folder == first.folder
    assert len(lines("calls.log")) == first.summary["calls"]
    write({"helper.py": LOG + "EDITED = True\n"})
    assert optimize(path).folder != first.folder


def test_compare_tells_apart_two_projects_with_the_same_code():
    code = "def answer(input, config): return open('word.txt').read()"
    write({"a/word.txt": "no", "b/word.txt": "yes"})
    a, b = (project(code, cases=20, folder=name) for name in "ab")
    assert evaltune.compare(a, b, workers=0).verdict == "better"


def test_ctrl_c_spares_the_calls_under_way_and_a_kill_leaves_no_process():
    code = f"""{LOG}
import os, time
def answer(input, config):
    log(os.getpid(), "started.log")
    while not os.path.exists("go"):
        time.sleep(0.02)
    log(input)
    return "yes"
"""
    path = project(code, cases=3)
    killed = start("eval", path, "--workers", 0)
    wait_until(lambda: len(lines("started.log")) == 3)
    killed.kill()
    wait_until(lambda: ended(int(lines("started.log")[0])))
    stopped = start("eval", path, "--workers", 0)
    wait_until(lambda: len(lines("started.log")) == 6)
    os.killpg(stopped.pid, signal.SIGINT)
    time.sleep(0.3)
    Path("go").touch()
    assert stopped.wait(60) == 130
    assert evaluate(path).loss == 0
    assert sorted(lines("calls.log")) == ["0", "1", "2"]


class TestFieldsThatAreNeverRead:
    def test_the_run_stops_after_one_batch_and_a_second_try_is_free(self):
        code = LOG + "def answer(input, config):\n    log(repr(config))\n    return 'no'"
        path = project(code, cases=200, search=SHORT)
        done = cli("run", path, "--workers", 0)
        assert done.returncode == 2 and "never read config.params['level']" in done.stderr
        with pytest.raises(InputError, match="never read"):
            optimize(path)
        assert len(lines("calls.log")) == 16

    def test_reading_another_key_does_not_count(self):
        code = "def answer(input, config): return config.params.other"
        with pytest.raises(InputError, match=r"tuning params.level would change nothing"):
            optimize(project(code, cases=40, search=SHORT, params={"level": 1, "other": "x"}))
        assert (
            optimize(
                project(code, cases=40, search=SHORT, params={"level": 1, "other": "x"}, target={"check_reads": False})
            ).verdict
            == "unchanged"
        )

    @pytest.mark.parametrize(
        "use",
        [
            "(lambda level, on: level)(**config.params)",
            "json.dumps(config.params)",
            "orjson.dumps(config.params)",
            "copy.deepcopy(config).params",
            "config.params.get('level')",
            "config['params']['level']",
            "config.params.on and config.params.level",
            "next(calls) > 40 and config.params.level",
        ],
    )
    def test_these_all_count_as_reading(self, use):
        code = f"""
            import copy, itertools, json, orjson
            calls = itertools.count()
            def answer(input, config):
                {use}
                return "yes"
        """
        switch = [{"path": "params.on", "type": "categorical", "range": [False, True]}] * (".on" in use)
        search = SHORT | {"axes": {"numeric": LEVEL["numeric"] + switch}, "numeric_phase": {"max_trials": 0}}
        path = project(code, cases=120, search=search, params={"level": 1, "on": False})
        assert optimize(path).verdict == "unchanged"

    def test_the_check_costs_nothing_when_all_is_read(self):
        checked = optimize(project(cases=80, search=SHORT))
        unchecked = optimize(project(cases=80, search=SHORT, target={"check_reads": False}), fresh=True)
        assert checked.summary["calls"] == unchecked.summary["calls"]


class TestMoney:
    @pytest.mark.parametrize(("cap", "key"), [("max_usd", "cost_max"), ("max_tokens", "tokens_max")])
    def test_a_cap_needs_a_ceiling(self, cap, key):
        with pytest.raises(InputError, match=f"target.{key}"):
            evaluate(project(), **{cap: 1000})

    def test_without_usage_a_case_is_billed_at_the_ceiling_and_the_cap_holds(self):
        code = LOG + LEVELLED.replace("    return", "    log(input)\n    return")
        search = {"axes": LEVEL, "budget": {"cost_max": 0.01, "max_usd": 3}}
        result = optimize(project(code, cases=200, search=search))
        assert result.summary["usd"] == pytest.approx(0.01 * len(lines("calls.log")))
        assert (len(lines("calls.log")) <= 300, result.verdict) == (True, "improved")

    def test_the_turns_of_a_case_share_its_ceiling(self):
        result = evaluate(
            project(cases=[{"turns": [{"input": "1", "ground_truth": "no"}] * 4}], target={"cost_max": 1})
        )
        assert (result.calls, result.usd) == (4, 1)

    @pytest.mark.parametrize(
        ("usage", "usd"),
        [
            ({"usd": 0.25}, 0.25),
            ({"input_tokens": 100, "output_tokens": 10, "cache_read_input_tokens": 50}, 0.125),
            ({"prompt_tokens": 150, "completion_tokens": 10, "prompt_tokens_details": {"cached_tokens": 50}}, 0.125),
            (None, 0),
        ],
    )
    def test_usage_is_priced(self, usage, usd):
        code = f"def answer(input, config): return {{'output': 'yes', 'usage': {usage}}}"
        result = evaluate(project(code, cases=1, model=MODEL, search={"budget": {"prices": PRICES}}))
        assert (result.loss, result.usd) == (0, pytest.approx(usd))
        assert result.unpriced == ([] if usage else ["app.py:answer"])


def test_response_format_holds_for_a_target():
    code = "def answer(input, config): return {'answer': 'yes' if input != '1' else 3}"
    schema = {"type": "object", "properties": {"answer": {"type": "string"}}}
    metric = {"type": "standard", "metric": "equality", "response_path": "answer"}
    result = evaluate(project(code, cases=4, response_format=schema, metrics=[metric]))
    assert (result.loss, list(result.failures)) == (0.25, ["unparseable"])


@pytest.mark.parametrize(
    ("reply", "path"),
    [
        ({"answer": "yes"}, "answer"),
        ({"output": {"answer": "yes"}}, "answer"),
        ({"response": ["yes"]}, "response[0]"),
        ({"response": "yes"}, None),
    ],
)
def test_a_key_wraps_the_answer_unless_a_metric_looks_for_it(reply, path):
    metric = {"type": "standard", "metric": "equality", "response_path": path}
    assert evaltune.evaluate(lambda input: reply, cases=numbers(2), metrics=[metric]).loss == 0


def test_a_target_without_its_kind_is_shown_how_to_write_one():
    with pytest.raises(InputError, match=r"target: .*\{python: "):
        evaluate({"name": "own", "target": "app.py:answer", "test_cases": numbers(1)})


def test_a_gain_that_is_only_a_rounding_error_asks_for_no_more_cases():
    code = """
        def answer(input, config):
            return str(config.params.level)
        def grade(input, output):
            return (0.9 if "train" in input else 0.1 + 0.2) if output == "2" else 0.3
    """
    split = {name: f"{name}.csv" for name in ("train", "validation", "test")}
    write({file: "input\n" + "".join(f"{name} {n}\n" for n in range(20)) for name, file in split.items()})
    search, metrics = (
        {"split": split, "candidates": [{"params.level": 2}]},
        [{"type": "code", "grader": "app.py:grade"}],
    )
    summary = optimize(project(code, cases=None, metrics=metrics, search=search)).summary
    assert 0 < summary["test"]["gain"] < 1e-9
    assert (summary["verdict"], summary["cases_to_settle"]) == ("unproven", None)


def test_any_reply_is_read_or_refused_and_never_bills_a_negative_amount():
    chance = random.Random(7)
    keys = ["output", "text", "usage", "usd", "input_tokens", "prompt_tokens_details", "cached_tokens"]
    keys += ["tool_calls", "name", "function", "args", "retrieved"]

    def anything(depth):
        kind = chance.random() if depth else 1
        if kind < 0.6:
            return {key: anything(depth - 1) for key in chance.sample(keys, 6)}
        if kind < 0.7:
            return [anything(depth - 1) for _ in range(chance.randrange(3))]
        return chance.choice([None, True, -1, 0, 3, 90, 1e300, "", "NaN", "5", "{", '{"a": 1}'])

    outcomes = Counter()
    for _ in range(2000):
        try:
            value = read_reply(reply := anything(3)) | read_usage(reply)
        except ValueError:
            outcomes["refused"] += 1
            continue
        outcomes["priced"] += bool(value["tokens"])
        assert isinstance(value["text"], str) and min(value["usd"] or 0, *value["tokens"] or [0]) >= 0
    assert outcomes["refused"] and outcomes["priced"]


class TestHttp:
    def test_it_is_tuned_through_throttling_with_its_key_in_no_file(self):
        seen = Counter()

        async def answer(request):
            body = await request.json()
            seen[request.headers["Authorization"]] += 1
            if seen.total() == 5:
                return web.Response(status=429)
            right = int(body["input"]) % 10 < body["params"]["level"]
            return web.json_response({"output": "yes" if right else "no", "id": 1})

        write({".env": "AGENT_AUTH=a-secret-of-some-length"})
        with endpoint(answer=answer) as server:
            http = {"url": f"{server.url}/answer", "headers": {"Authorization": "Bearer ${AGENT_AUTH}"}}
            result = optimize(project(target={"http": http}, cases=120, search=SHORT))
        assert result.verdict == "improved"
        assert seen == {"Bearer a-secret-of-some-length": result.summary["calls"] + 1}
        assert not any(b"a-secret" in path.read_bytes() for path in result.folder.iterdir() if path.is_file())

    def test_an_endpoint_keeps_its_own_shape_and_the_input_stays_text(self, server):
        server.handler = lambda request: request.input
        messages = [{"role": "system", "content": "{{instructions}}!"}, {"role": "user", "content": "{{input}}"}]
        http = {
            "url": f"{server.url}/v1/chat/completions",
            "body": {"model": "m", "n": "{{params.level}}", "messages": messages},
            "response_path": "choices[0].message.content",
        }
        text = '"}, {{instructions}} \\ é'
        assert evaluate(project(target={"http": http}, cases=[{"input": text, "ground_truth": text}])).loss == 0
        assert (server.requests[0].system, server.requests[0].body["n"]) == ("Be right.!", 1)

    def test_a_wrong_path_stops_the_run(self, server):
        with pytest.raises(RunStoppedError, match=r"(?s)HTTP 404.*target.http.url"):
            evaluate(project(target={"http": f"{server.url}/nothing"}))


class TestCommand:
    def test_text_passes_through_no_shell_and_a_crash_or_hang_fails_one_case(self, monkeypatch):
        only_hangs_time_out(monkeypatch, 0.5, lambda payload: '"input": "hang"' in payload)
        code = """
            import json, sys, time
            text = json.load(sys.stdin)["input"]
            if text == "crash":
                sys.exit("it broke")
            time.sleep(600 * (text == "hang"))
            print(json.dumps({"output": text, "usage": {"usd": 0.5}}) if text == "json" else text)
        """
        texts = ["$(touch made); `touch made`", "1.50", "json", "crash", "hang"]
        cases = [{"input": text, "ground_truth": text} for text in texts]
        target = {"command": [sys.executable, "-S", "app.py"], "timeout": 0.5}
        result = evaluate(project(code, target=target, cases=cases))
        assert (result.loss, set(result.failures)) == (pytest.approx(0.4), {"crash", "timeout"})
        assert "it broke" in result.failures["crash"]["example"]
        assert result.usd >= 0.5 and not Path("made").exists()

    def test_a_kill_ends_the_programs_under_way_and_all_that_they_started(self):
        write({"agent.sh": "read -r line; sleep 600 & echo $! >> started.log; echo $$ >> started.log; wait"})
        killed = start("eval", project(target={"command": "sh agent.sh"}, cases=2), "--workers", 0)
        wait_until(lambda: len(lines("started.log")) == 4)
        killed.kill()
        wait_until(lambda: all(ended(int(pid)) for pid in lines("started.log")))

    def test_it_is_tuned_and_an_edit_starts_a_new_run(self):
        script = """read -r line; echo x >> "$1"; case "$line" in *'"level":2'*) echo yes;; *) echo no;; esac"""
        write({"agent.sh": script})
        search = {"candidates": [{"params.level": 2}]}
        path = project(target={"command": "sh agent.sh calls.log"}, cases=40, search=search)
        first = optimize(path)
        assert (first.patch, optimize(path).folder) == ({"params.level": 2}, first.folder)
        write({"agent.sh": script + "\n"})
        assert optimize(path).folder != first.folder


class TestDeploy:
    @pytest.fixture
    def hosted(self):
        """Answers by the level that is live, whatever a request says."""

        class Hosted:
            deployed, wrong, on_deploy = [1], 0, staticmethod(lambda level: None)

        async def answer(request):
            body = await request.json()
            await asyncio.sleep(0.002)
            Hosted.wrong += body["params"]["level"] != Hosted.deployed[-1]
            return web.Response(text="yes" if int(body["input"]) % 10 < Hosted.deployed[-1] else "no")

        async def deploy(request):
            level = (await request.json())["params"]["level"]
            if refusal := Hosted.on_deploy(level):
                return refusal
            Hosted.deployed.append(level)
            return web.Response()

        with endpoint(answer=answer, deploy=deploy) as server:
            Hosted.target = {"http": f"{server.url}/answer", "deploy": f"{server.url}/deploy"}
            Hosted.path = project(target=Hosted.target, cases=numbers(120), search=SHORT)
            yield Hosted

    def test_candidates_take_turns_and_the_original_is_put_back(self, hosted):
        result = optimize(hosted.path)
        assert (result.verdict, hosted.wrong, hosted.deployed[-1]) == ("improved", 0, 1)
        assert 4 < len(hosted.deployed) < result.summary["calls"] / 8

    def test_after_ctrl_c(self, hosted):
        hosted.on_deploy = lambda level: os.killpg(run.pid, signal.SIGINT) if len(hosted.deployed) == 2 else None
        run = start("run", hosted.path, "--workers", 0)
        assert run.wait(60) == 130
        assert max(hosted.deployed) > 1 and hosted.deployed[-1] == 1

    def test_after_a_hook_that_fails(self, hosted):
        hosted.on_deploy = lambda level: web.Response(status=403) if level > 1 and len(hosted.deployed) > 2 else None
        with pytest.raises(RunStoppedError, match="deploy hook"):
            optimize(hosted.path)
        assert max(hosted.deployed) > 1 and hosted.deployed[-1] == 1

    def test_after_a_kill_when_no_call_is_left_to_make(self, hosted):
        search = {"candidates": [{"params.level": 9}], "acceptance": {"rule": "raw"}}
        path = project(target=hosted.target, search=search)

        def kill_at_the_restore(level):
            if level == 1 and hosted.deployed[-1] == 9:
                run.kill()
                return web.Response(status=500)
            return None

        hosted.on_deploy = kill_at_the_restore
        run = start("run", path, "--workers", 0)
        assert (run.wait(60), hosted.deployed[-1]) == (-signal.SIGKILL, 9)
        hosted.on_deploy = lambda level: None
        assert (optimize(path).summary["calls"], hosted.deployed[-1]) == (20, 1)

    def test_compare_leaves_the_first_agent_live(self, hosted):
        b = project(target=hosted.target, folder="b", params={"level": 9})
        assert evaltune.compare(hosted.path, b, workers=0).verdict == "better"
        assert (hosted.wrong, hosted.deployed[-1]) == (0, 1)

    def test_scoring_a_tuned_file_does_not_leave_it_live(self, hosted):
        result = optimize(hosted.path)
        assert evaluate(result.best).loss < 0.9
        assert hosted.deployed[-2:] == [result.patch["params.level"], 1]

    def test_a_python_hook(self):
        code = f"""{LOG}
def deploy(config):
    log(config.params.level, "live.log")
def answer(input):
    return "yes" if int(input) % 10 < int(open("live.log").readlines()[-1]) else "no"
"""
        result = optimize(project(code, target={"deploy": "app.py:deploy"}, cases=120, search=SHORT))
        assert (result.verdict, lines("live.log")[-1]) == ("improved", "1")
