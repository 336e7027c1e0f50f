"""A run is the same run for as long as all that the user's code was seen to use is unchanged."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import yaml
from aiohttp import web

import evaltune
from evaltune.errors import InputError
from tests.support.command import cli
from tests.support.own_code import EQUALITY, lines, project, write
from tests.support.server import ModelServer

SEARCH = {"candidates": [{"params.level": 5}]}
# Says the word that `word()` gives, if the level is high enough.
APP = """
import os, sys
{head}
def answer(input, config):
    with open("calls.log", "a") as log:
        log.write(input + "\\n")
    return {word} if config.params["level"] > 1 else "no"
"""
READS = {
    "a file opened in each call": ("", "open('prompt.txt').read()", "prompt.txt", "{}"),
    "a file read at import": ("import pathlib; W = pathlib.Path('a/w.txt').read_text()", "W", "a/w.txt", "{}"),
    "a module on an added path": ("sys.path.insert(0, 'src'); import w", "w.W", "src/w.py", "W = '{}'"),
    "a module of a computed name": ("", "__import__('w' * 2).W", "ww.py", "W = '{}'"),
    "a variable of .env": ("", "os.environ['STOP_TOKEN']", ".env", "STOP_TOKEN={}"),
    "a file beside the project": ("", "open('../common/w.txt').read()", "../common/w.txt", "{}"),
    "a file in a hidden folder": ("", "open('../.config/w.txt').read()", "../.config/w.txt", "{}"),
    "a file opened for updating": ("", "open('prompt.txt', 'r+').read()", "prompt.txt", "{}"),
    "a file that a program reads": (
        "import subprocess; W = subprocess.check_output(['cat', 'w.txt'], text=True)",
        "W",
        "w.txt",
        "{}",
    ),
}


@pytest.fixture(autouse=True)
def _in_a_project_folder(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")


def own(head="", word="'yes'", **keys):
    return project(APP.format(head=head, word=word), cases=40, search=SEARCH, **keys)


def run(**options):
    return evaltune.optimize("agent.yaml", workers=0, **options)


def edit(change):
    agent = yaml.safe_load(Path("agent.yaml").read_text())
    change(agent)
    Path("agent.yaml").write_text(yaml.safe_dump(agent))


@pytest.mark.parametrize(("head", "word", "name", "content"), READS.values(), ids=READS)
def test_an_edit_of_what_the_code_uses_starts_a_new_run_and_blocks_apply(head, word, name, content):
    write({name: content.format("yes")})
    own(head, word)
    first = run()
    assert first.verdict == "improved"
    write({name: content.format("never")})
    with pytest.raises(InputError, match="STOP_TOKEN" if name == ".env" else Path(name).name):
        evaltune.apply(first.folder)
    assert run().verdict == "unchanged"
    write({name: content.format("yes")})
    assert run().folder == first.folder and evaltune.apply(first.folder).applied


def test_an_edit_is_seen_through_ray_and_named():
    write({"prompt.txt": "yes"})
    own(word="open('prompt.txt').read()")
    assert "Improved" in cli("run", "--workers", 1).stdout
    write({"prompt.txt": "never"})
    again = cli("run", "--workers", 0)
    assert "Unchanged" in again.stdout and "prompt.txt" in again.stderr


def test_a_new_file_in_a_folder_that_the_code_lists_starts_a_new_run():
    write({"words/b.txt": "yes"})
    own("import glob", "open(min(glob.glob('words/*.txt'))).read()")
    assert run().verdict == "improved"
    write({"words/a.txt": "never"})
    assert run().verdict == "unchanged"


def test_a_new_subfolder_starts_a_new_run_unless_it_holds_only_output():
    write({"words/b/w.txt": "yes"})
    head = """
import pathlib
W = min(pathlib.Path(".").rglob("w.txt")).read_text()
if not os.path.isdir("logs/today"):
    os.makedirs("logs/today")
open("logs/today/start.log", "a").close()
"""
    own(head, "W")
    first = run()
    write({"__pycache__/a.pyc": "", ".git/HEAD": ""})
    assert (first.verdict, run().folder) == ("improved", first.folder)
    write({"words/a/w.txt": "never"})
    assert run().verdict == "unchanged"


@pytest.mark.parametrize("test", ["os.path.exists('off')", "pathlib.Path('off').is_file()"])
def test_a_file_that_was_tested_for_starts_a_new_run_when_it_appears(test):
    own("import pathlib", f"('never' if {test} else 'yes')")
    assert run().verdict == "improved"
    write({"off": ""})
    assert run().verdict == "unchanged"


@pytest.mark.parametrize("environment", ["os.environ", "dict(os.environ)", "os.environ.copy()"])
def test_a_models_name_is_no_key_and_counts_in_a_copy_of_the_environment(environment, monkeypatch):
    own(f"ENV = {environment}", "('yes' if 'gpt' in ENV['MODEL_KEY'] else 'never')")
    for model, verdict in (("gpt-4o-mini", "improved"), ("llama-3.1-8b", "unchanged")):
        monkeypatch.setenv("MODEL_KEY", model)
        assert run().verdict == verdict


def test_a_new_key_in_a_hidden_folder_starts_no_new_run():
    own("KEYS = open('../.shop/token').read(), open('../.shop/config').read()")
    folders = set()
    for key in ("a1b2c3d4e5f6", "z9y8x7w6v5u4"):
        write({"../.shop/token": key, "../.shop/config": f"region = eu\napi_key = {key}\n"})
        folders.add(run().folder)
    assert len(folders) == 1


def test_a_table_counts_unless_the_code_writes_to_it():
    import sqlite3

    head = """
import sqlite3
with sqlite3.connect("shop.db") as db:
    db.execute("INSERT INTO log VALUES (1)")
    W = db.execute("SELECT * FROM words").fetchone()[0]
"""
    own(head, "W")
    db = sqlite3.connect("shop.db")
    db.executescript("CREATE TABLE log (n); CREATE TABLE words (word); INSERT INTO words VALUES ('yes')")
    first = run()
    db.executescript("INSERT INTO log VALUES (2)")
    assert (first.verdict, run().folder) == ("improved", first.folder)
    db.executescript("UPDATE words SET word = 'never'")
    db.close()
    assert run().verdict == "unchanged"


def test_an_edit_of_a_database_or_of_a_shell_variable_starts_a_new_run(monkeypatch):
    import sqlite3

    with sqlite3.connect("words.db") as db:
        db.executescript("CREATE TABLE words (word); INSERT INTO words VALUES ('y')")
    monkeypatch.setenv("ENDING", "es")
    own(
        "import sqlite3",
        "sqlite3.connect('words.db').execute('SELECT * FROM words').fetchone()[0] + os.getenv('ENDING')",
    )
    assert run().verdict == "improved"
    monkeypatch.setenv("ENDING", "et")
    assert run().verdict == "unchanged"
    monkeypatch.setenv("ENDING", "es")
    with db:
        db.execute("UPDATE words SET word = 'n'")
    assert run().verdict == "unchanged"


def test_an_edit_during_a_run_starts_a_new_one():
    def edit_once(event):
        if event.name == "gate_started":
            write({"prompt.txt": "never"})

    write({"prompt.txt": "yes"})
    own("W = open('prompt.txt').read()", "W")
    assert (run(on_event=edit_once).verdict, run().verdict) == ("improved", "unchanged")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows what a program reads")
def test_what_a_command_reads_counts_and_what_it_writes_does_not():
    script = """
        grep -q '"level":1}' && echo no || cat word.txt
        cat count.txt > /dev/null; echo call >> count.txt
    """
    write({"agent.sh": script, "word.txt": "yes", "count.txt": "", "notes.md": ""})
    own(target={"command": ["sh", "agent.sh"]})
    first = run()
    write({"notes.md": "Nothing reads this.", "count.txt": "cleared"})
    assert (first.verdict, run().folder) == ("improved", first.folder)
    write({"word.txt": "never"})
    assert run().verdict == "unchanged"


def test_logs_caches_keys_and_unused_files_start_no_new_run(monkeypatch):
    head = """
import atexit, dotenv, json, sqlite3, subprocess
dotenv.load_dotenv(".env")
KEYS = os.environ["SHOP_API_KEY"], os.environ["DATABASE_URL"], dict(os.environ), os.listdir(".")
SEEN = json.load(open("seen.json"))
atexit.register(lambda: open("seen.json", "w").write(json.dumps([*SEEN, os.getpid()])))
def word():
    with sqlite3.connect("cache.db") as db:
        db.execute("CREATE TABLE IF NOT EXISTS calls (n)")
        db.execute("INSERT INTO calls VALUES (1)")
    open("calls.log").read()
    return "yes"
"""
    keys = "SHOP_API_KEY=sk-{0}\nDATABASE_URL=postgresql://shop:{0}@db/shop\n"
    write({"seen.json": "[]", ".env": keys.format("a1b2c3d4e5f6g7h8"), "docs/notes.md": ""})
    own(head, "word()")
    first, calls = run(), len(lines("calls.log"))
    write({".env": keys.format("z9y8x7w6v5u4t3s2"), "docs/notes.md": "More."})
    monkeypatch.setenv("TERMINAL_NUMBER", "2")
    assert (first.verdict, run().folder, len(lines("calls.log"))) == ("improved", first.folder, calls)
    assert evaltune.apply(first.folder).applied


def test_a_targets_answers_outlive_a_change_of_metric_or_grader():
    write({"graders.py": "def grade(output, expected): return output == expected"})
    own(metrics=[EQUALITY, {"type": "code", "grader": "graders.py:grade"}])
    first, calls = run(), len(lines("calls.log"))
    edit(lambda agent: agent["evaluations"]["metrics"].append(EQUALITY | {"name": "off", "enabled": False}))
    assert run().folder == first.folder
    edit(lambda agent: agent["evaluations"]["metrics"].append(EQUALITY | {"name": "on"}))
    second = run()
    write({"graders.py": "def grade(output, expected): return 0.5 * (output == expected)"})
    third = run()
    assert len({first.folder, second.folder, third.folder}) == 3 and len(lines("calls.log")) == calls
    assert third.summary["test"]["gain"] < second.summary["test"]["gain"]
    # The third run never called the target, and depends on it all the same.
    write({"app.py": APP.format(head="", word="'never'")})
    with pytest.raises(InputError, match=r"app\.py"):
        evaltune.apply(third.folder)


def test_eval_measures_again_when_repeated_and_reuses_answers_for_a_new_metric():
    own()
    assert [evaltune.evaluate("agent.yaml", workers=0).calls for _ in range(2)] == [40, 40]
    edit(lambda agent: agent["evaluations"]["metrics"].append(EQUALITY | {"name": "on"}))
    assert evaltune.evaluate("agent.yaml", workers=0).calls == 0


def test_a_sweep_sees_an_edit_and_tells_two_projects_apart():
    for folder, word in (("a", "yes"), ("b", "never")):
        write({"prompt.txt": word}, folder)
        own(word="open('prompt.txt').read()", folder=folder)

    def verdicts():
        swept = evaltune.sweep({"agents": ["a/agent.yaml", "b/agent.yaml"]}, workers=0)
        return [row["verdict"] for row in swept.summary["runs"]]

    assert verdicts() == ["improved", "unchanged"]
    write({"b/prompt.txt": "yes"})
    assert verdicts() == ["improved", "improved"]


def test_a_stored_result_says_so_and_how_to_measure_again():
    async def answer(request):
        return web.Response(text="yes" if (await request.json())["params"]["level"] > 1 else "no")

    with ModelServer(routes=[web.post("/answer", answer)]) as server:
        own(target={"http": f"{server.url}/answer"})
        first, again = str(run()), run()
    assert "--fresh" not in first and "--fresh" in str(again)
    assert f"{again.stored_at.astimezone():%Y}" in str(again) and "stored" in str(again).splitlines()[0].lower()


def test_apply_takes_a_comment_and_the_runs_flags_but_no_changed_setting():
    own()
    folder = run(seed=3, max_cycles=1).folder
    original = Path("agent.yaml").read_text()
    edit(lambda agent: agent["instructions"].update(inline="Be brief."))
    with pytest.raises(InputError, match="changed: agent"):
        evaltune.apply(folder)
    write({"agent.yaml": f"# A comment.\n{original}"})
    assert evaltune.apply(folder).applied and Path("agent.yaml").read_text().startswith("# A comment.")


def test_apply_names_the_fix_for_a_folder_that_it_cannot_write_to():
    own()
    folder = run().folder
    # Permissions do not stop root, and this stops anyone.
    (folder / ".lock").unlink(missing_ok=True)
    (folder / ".lock").mkdir()
    with pytest.raises(InputError, match="apply the copy"):
        evaltune.apply(folder)


def test_a_moved_project_keeps_its_run(monkeypatch):
    write({"prompt.txt": "yes"})
    own(word="open(os.path.join(os.path.dirname(__file__), 'prompt.txt')).read()")
    first = run()
    monkeypatch.chdir(shutil.move(os.getcwd(), Path.cwd().with_name("moved")))
    assert run().summary == json.loads((first.folder / "summary.json").read_text()) == first.summary


CASES = [(str(number), "yes") for number in range(40)]


def tune(function, **keys):
    return evaltune.optimize(function, cases=CASES, metrics=["equality"], params={"level": 1}, search=SEARCH, **keys)


@pytest.mark.parametrize(
    ("source", "word"),
    [
        ("STOP_TOKEN = '{}'", "STOP_TOKEN"),
        ("messages = ['{}']", "(messages.append(input), messages[0])[1]"),
        ("messages = ['{}']\ndef other(): messages.clear()", "other and messages[0]"),
        ("import string; T = string.Template('{}')", "T.substitute()"),
        ("import types; S = types.SimpleNamespace(word='{}')", "S.word"),
        ("from types import SimpleNamespace as N; S = N(llm=N(word='{}'))", "S.llm.word"),
        ("import re; P = re.compile('YES', re.I * ('{}' == 'yes'))", "(P.match('yes') and 'yes' or 'no')"),
        ("class D(dict):\n def word(self): return '{}'\nd = D()", "d.word()"),
        (
            "import functools, pathlib; pathlib.Path('w.txt').write_text('{}')\n"
            "load = functools.cache(lambda: open('w.txt').read()); load()",
            "load()",
        ),
        ("class S: word = '{}'", "getattr(S, 'wo' + 'rd')"),
        ("import pathlib; pathlib.Path('w.txt').write_text('{}')", "open('w.txt').read()"),
    ],
)
def test_no_value_of_a_function_is_skipped(source, word):
    names = {"__name__": "__main__"}
    exec(f"def answer(input, config): return {word} if config.params.level > 1 else 'no'", names)
    verdicts = []
    for said in ("yes", "never"):
        exec(source.format(said), names)
        verdicts.append(tune(names["answer"]).verdict)
    assert verdicts == ["improved", "unchanged"]


def test_a_value_that_is_filled_on_first_use_counts_when_it_is_reassigned():
    word = None

    def answer(input, config):
        nonlocal word
        word = word or "yes"
        return word if config.params.level > 1 else "no"

    first = tune(answer)
    assert (first.verdict, tune(answer).folder) == ("improved", first.folder)
    word = "never"
    assert tune(answer).verdict == "unchanged"


def test_a_functions_log_and_key_start_no_new_run():
    log, settings = [], {"key": "sk-a1b2c3d4e5f6g7h8i9"}

    def answer(input, config):
        getattr(log, "app" + "end")(input)
        return "yes" if config.params.level > 1 and settings["key"] else "no"

    first = tune(answer)
    answer("asked by hand", first.config)
    settings["key"] = "sk-z9y8x7w6v5u4t3s2r1"
    assert tune(answer).folder == first.folder


SHARED_GLOBAL = """
import time
SETTINGS = {}
def answer(input, config):
    SETTINGS.update(config.params)
    time.sleep(0.01)
    return "yes" if SETTINGS["level"] > 1 else "no"
"""


def test_two_candidates_never_overlap_in_one_process():
    project(SHARED_GLOBAL, cases=100, search=SEARCH)
    names = {"__name__": "__main__"}
    exec(SHARED_GLOBAL, names)
    for result in (run(), tune(names["answer"])):
        assert (result.verdict, result.summary["validation"]["gain"]) == ("improved", 1)


def test_one_candidates_calls_still_overlap_and_two_may_if_allowed():
    code = """
        import threading
        MEETING = threading.Barrier(2)
        def answer(input, config):
            MEETING.wait(30)
            return "yes"
    """
    assert evaltune.evaluate(project(code, cases=2), workers=0).loss == 0
    names, cases = {}, {"cases": CASES[:1], "metrics": ["equality"], "target": {"overlap_candidates": True}}
    exec(Path("app.py").read_text(), names)
    a, b = ((names["answer"], {"params": {"level": level}}) for level in (1, 2))
    assert evaltune.compare(a, b, **cases).b["loss"] == 0
