"""`optimize`, `evaluate`, `compare` and `load` with plain functions and lists."""

import asyncio
import dataclasses
import functools
import json
import os
import pickle
import re
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import evaltune
from evaltune.errors import InputError
from tests.support import router
from tests.support.own_code import project, write
from tests.support.timing import only_hangs_time_out

CASES = [(str(number), "yes") for number in range(120)]
SUITE = {"cases": CASES, "metrics": ["equality"], "params": {"level": 1}}
SHORT = SUITE | {"axes": {"params.level": (1, 10)}, "max_cycles": 1, "numeric_max_trials": 4}


def levelled(input, config):
    return "yes" if int(input) % 10 < config.params["level"] else "no"


def python(code, **environment):
    write({"script.py": code})
    done = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True, env=os.environ | environment)
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout.strip()


def test_a_function_is_tuned_in_this_process_and_the_result_is_its_config():
    pids = set()

    def answer(input, config):
        pids.add(os.getpid())
        return levelled(input, config)

    result = evaltune.optimize(answer, **SHORT | {"metrics": [lambda output, expected: output == expected]})
    assert (result.verdict, pids) == ("improved", {os.getpid()})
    assert result.config.params == {"level": result.patch["params.level"]}
    assert result.config == evaltune.load(result.best) == pickle.loads(pickle.dumps(result.config))
    assert evaltune.compare(answer, (answer, result.config), **SUITE).verdict == "better"


def test_an_unproven_lead_has_a_config_of_its_own():
    search = SUITE | {"axes": {"params.level": [1, 10]}}
    unproven = evaltune.optimize(levelled, **search | {"cases": CASES[1:9]})
    assert unproven.verdict == "unproven"
    assert (unproven.config.params, unproven.candidate_config.params) == ({"level": 1}, {"level": 10})
    proven = evaltune.optimize(levelled, **search)
    assert (proven.config.params, proven.candidate_config) == ({"level": 10}, None)


def test_instructions_and_demos_are_tuned_with_a_model_block_as_the_proposer(server):
    server.handler = router.router

    def answer(input, config):
        topic = router.topic_of(input)
        shown = topic in [demo.output for demo in config.demos]
        return topic if shown or f"Rule for {topic}" in config.instructions else "other"

    result = evaltune.optimize(
        answer,
        cases=router.tickets(120),
        metrics="equality",
        instructions=router.FIRST_DRAFT,
        axes=["instructions", "demos"],
        proposer={"provider": "anthropic", "name": "claude-haiku-4-5", "endpoint": server.url, "api_key": "k"},
    )
    assert result.verdict == "improved"
    assert all(answer(f"about {topic}", result.config) == topic for topic in router.TOPICS)


def test_an_async_function_inside_a_running_loop_keeps_its_loop_from_call_to_call():
    loops = set()

    async def answer(input, config):
        loops.add(asyncio.get_running_loop())
        return "yes"

    async def notebook():
        return [evaltune.evaluate(answer, **SUITE).loss for _ in range(2)]

    assert (asyncio.run(notebook()), len(loops)) == ([0, 0], 1)


def test_a_function_that_raises_or_hangs_fails_that_case_only(monkeypatch):
    only_hangs_time_out(monkeypatch, 0.3, lambda payload: '"input": "2"' in payload)
    release = threading.Event()

    def answer(input, config):
        if input == "1":
            sys.exit(1)
        return release.wait() if input == "2" else "yes"

    result = evaltune.evaluate(answer, cases=CASES[:8], metrics=["equality"], target={"timeout": 0.3})
    release.set()
    assert (result.loss, set(result.failures)) == (0.25, {"crash", "timeout"})


def test_a_custom_proposer_sees_train_cases_only_and_is_not_asked_again():
    class Climber:
        def __init__(self):
            self.seen, self.told = set(), []

        async def ask(self, lead):
            self.seen |= {scored.case.name for scored in lead.scores}
            level = lead.candidate.patch.get("params.level", 1)
            return {"params.level": level + 3} if level < 10 else None

        def tell(self, trial):
            self.told.append(trial.outcome)

    first, second = Climber(), Climber()
    result = evaltune.optimize(levelled, proposer=first, **SUITE)
    assert (result.config.params.level, first.told) == (10, ["lead"] * 3)
    assert first.seen and first.seen <= set(json.loads((result.folder / "splits.json").read_text())["train"])
    assert (evaltune.optimize(levelled, proposer=second, **SUITE).folder, second.told) == (result.folder, [])
    assert evaltune.optimize(levelled, proposer=lambda lead: None, **SUITE).verdict == "unchanged"


def test_a_proposer_cannot_move_the_measure():
    with pytest.raises(InputError, match="only the agent's own settings"):
        evaltune.optimize(levelled, proposer=lambda lead: {"evaluations.metrics": []}, **SUITE)


def test_two_functions_that_hash_alike_are_both_called():
    def make(source):
        return lambda input, config: source()

    a, b = (make(iter([word] * 200).__next__) for word in ("no", "yes"))
    assert evaltune.compare(a, b, **SUITE).verdict == "better"


def test_the_run_id_follows_code_and_constants_but_not_state_or_the_process():
    script = """
        import collections, dataclasses, functools, evaltune
        WORDS, TOPICS = {{"right": "yes", "wrong": "{wrong}"}}, {{"a", "b", "c"}}
        log, counts, total = [], collections.Counter(), 0
        @functools.cache
        def helper(number):
            return number % {base}
        @dataclasses.dataclass
        class Bot:
            offset: int
            calls: int = 0
            def __call__(self, input, config):
                global total
                total += 1
                self.calls += 1
                log.append(input)
                counts[input] += 1
                right = helper(int(input)) + self.offset < config.params.level and input not in TOPICS
                return WORDS["right" if right else "wrong"]
        def run(bot):
            return evaltune.optimize(
                bot, cases=[(str(n), "yes") for n in range(20)], metrics=["equality"], params={{"level": 1}},
                search={{"candidates": [{{"params.level": 5}}]}},
            ).folder.name
        bot = Bot(0)
        print(run(bot), run(bot), run(Bot(1)))
        WORDS = WORDS | {{"wrong": "nope"}}
        print(run(bot))
        helper = lambda number: number % 7
        print(run(bot))
        Bot.__post_init__ = lambda self: None
        print(run(bot))
    """
    first, second = (python(script.format(wrong="no", base=10), PYTHONHASHSEED=seed).split() for seed in "12")
    assert first == second
    assert first[0] == first[1] and len(set(first)) == 5


def test_closures_and_modules_that_workers_cannot_import_run_on_ray(tmp_path, monkeypatch):
    write({"elsewhere/far_away.py": "def answer(input, config, word):\n    return word"})
    monkeypatch.syspath_prepend(tmp_path / "elsewhere")
    import far_away

    driver = os.getpid()
    result = evaltune.evaluate(
        functools.partial(far_away.answer, word="yes"),
        cases=CASES[:8],
        metrics=["equality", lambda ctx: os.getpid() != driver],
        workers=1,
    )
    assert result.metrics == {"equality": 1, "metric_2": 1}


def test_a_function_that_cannot_be_pickled_needs_no_pickling_without_ray():
    lock = threading.Lock()

    def answer(input, config):
        with lock:
            return "yes"

    with pytest.raises(InputError, match=r"answer cannot be sent.*lock.*leave out `workers`"):
        evaltune.evaluate(answer, workers=2, **SUITE)
    assert evaltune.evaluate(answer, **SUITE).loss == 0


def test_a_structured_answer_reaches_the_metric_as_json():
    @dataclasses.dataclass
    class Verdict:
        answer: str
        confidence: float

    metric = {"type": "standard", "metric": "equality", "response_path": "answer"}
    assert evaltune.evaluate(lambda input: Verdict("yes", 0.5), cases=iter(CASES), metrics=[metric]).loss == 0


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"cases": None}, "needs `cases`"),
        ({"case": CASES}, "Did you mean 'cases'"),
        ({"metrics": ["equalty"]}, "equality"),
        ({"params": {"level": 1, "client": object()}}, "params.client"),
        ({"axes": {"params.level": 3}}, "low, high"),
        ({"axes": {"params.levl": (1, 3)}}, "Did you mean 'params.level'"),
        ({"axes": ["instructions"], "instructions": "Hi."}, "needs a model"),
        ({"proposer": "claude"}, "model block"),
    ],
)
def test_bad_arguments_are_named(keywords, message):
    with pytest.raises(InputError, match=message):
        evaltune.optimize(levelled, **SHORT | keywords)


def test_keywords_are_not_silently_dropped_for_a_file():
    with pytest.raises(InputError, match="`cases` goes with"):
        evaltune.evaluate(project(), cases=CASES)


def test_load_needs_no_keys_cases_code_or_heavy_library():
    agent = """
        name: router
        model: {provider: anthropic, name: claude-haiku-4-5, api_key: "${NOT_SET}", temperature: 0.1}
        instructions: {file: prompt.md}
        target: {http: "${ALSO_NOT_SET}"}
        params: {search: {top_k: 3}}
        test_cases_file: gone.csv
    """
    write({"best.yaml": agent, "prompt.md": "Route it."})
    script = """
        import sys, evaltune
        config = evaltune.load("best.yaml")
        print(config.instructions, config.model.temperature, config.params.search.top_k, config.demos)
        print({"ray", "anthropic", "openai", "numpy", "optuna", "aiohttp", "cluster"} & set(sys.modules))
    """
    assert python(script) == "Route it. 0.1 3 []\nset()"


def test_the_first_example_of_the_manual_runs():
    page = (Path(__file__).parents[2] / "docs/python.md").read_text()
    assert python(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]).startswith("Improved")
