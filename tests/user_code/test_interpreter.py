"""A Python target runs in the project's own Python, which has nothing of evaltune."""

import ast
import asyncio
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

import evaltune
from evaltune.errors import InputError
from evaltune.models.calls import WorkerContext
from evaltune.user_code import standalone
from evaltune.user_code.interpreter import Installation, Interpreter
from evaltune.user_code.service import PythonFunction
from tests.support.own_code import project, write

STANDALONE = Path(standalone.__file__).parent
USES_LIBRARY = (
    "import only_here\ndef answer(input, config):\n    return only_here.WORD if config.params.level > 1 else 'no'"
)
TARGET = {"python": "app.py:answer"}
SEARCH = {"candidates": [{"params.level": 5}]}


@pytest.fixture(autouse=True)
def _in_a_project_folder(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")


def environment(folder=".venv", version="1.0"):
    """With one package, which evaltune's Python lacks."""
    venv.create(folder, symlinks=True)
    site = next(Path(folder).glob("lib/*/site-packages"))
    write(
        {
            f"{site}/only_here/__init__.py": "WORD = 'yes'\ndef answer(input): return WORD",
            f"{site}/only_here.dist-info/METADATA": f"Name: only-here\nVersion: {version}",
            f"{site}/only_here.dist-info/RECORD": "only_here/__init__.py,,",
        }
    )
    return site


def loss():
    return evaltune.evaluate("agent.yaml", workers=0).loss


@pytest.mark.parametrize(
    ("folder", "written"),
    [(".venv", None), ("../.venv", None), ("envs/a", "envs/a"), ("envs/a", "envs/a/bin/python")],
)
def test_a_function_that_is_installed_only_in_the_projects_python(folder, written):
    environment(folder)
    write({"../pyproject.toml": ""})
    project("", cases=4, target={"python": "only_here:answer", "interpreter": written})
    assert loss() == 0


@pytest.mark.parametrize(("folder", "given"), [(".", "envs/a"), ("tuning", "envs/a/bin/python")])
def test_init_discovers_in_the_python_that_it_is_given(server, folder, given):
    environment("envs/a")
    server.handler = lambda request: "yes"
    program = f"""
import json, only_here, urllib.request
def answer(input):
    messages = [dict(role="system", content="Say " + only_here.WORD), dict(role="user", content=input)]
    body = json.dumps(dict(model="gpt-4o-mini", messages=messages)).encode()
    request = urllib.request.Request("{server.url}/v1/chat/completions", body, {{"Content-Type": "application/json"}})
    return json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"]
"""
    write({"app.py": program, "a.csv": "input,ground_truth\n" + "".join(f"{n}+{n},{2 * n}\n" for n in range(12))})
    settings = {"cases": "a.csv", "target": "app.py:answer", "discover": True}
    with pytest.raises(InputError, match=r"only_here.*--interpreter"):
        evaltune.init(folder, **settings)
    agent = evaltune.init(folder, interpreter=given, **settings).agent
    assert {row["answer"] for row in evaltune.evaluate(agent, workers=0).rows} == {"yes"}


@pytest.mark.parametrize("files", [[], ["../pyproject.toml", ".git/HEAD"]])
def test_a_venv_above_the_project_is_not_used(files):
    environment("../.venv")
    write(dict.fromkeys(files, ""))
    project(USES_LIBRARY, cases=4)
    with pytest.raises(InputError, match=r"only_here.*evaltune's Python.*target\.interpreter"):
        loss()


def test_the_hook_and_a_grader_of_the_same_module_run_there_and_other_graders_do_not():
    environment()
    write(
        {"hooks.py": "import only_here\ndef deploy(config): pass", "other.py": "import yaml\ndef grade(ctx): return 1"}
    )
    app = "from only_here import answer\ndef grade(output): return output == 'yes'"
    metrics = [{"type": "code", "grader": grader} for grader in ("app:grade", "other.py:grade")]
    metrics[1]["name"] = "other"
    project(app, cases=4, metrics=metrics, target=TARGET | {"deploy": "hooks.py:deploy"})
    assert loss() == 0


def test_import_evaltune_works_where_it_is_not_installed():
    environment()
    app = """
import only_here, evaltune
from evaltune import Config, load, optimize
LIVE = load("live.yaml")
def answer(input, config: Config):
    assert isinstance(config, Config) and issubclass(evaltune.InputError, Exception)
    return LIVE.instructions.strip()
"""
    write({"live.yaml": "instructions: {file: live.md}", "live.md": "yes"})
    project(app, cases=4)
    assert loss() == 0
    write({"live.md": "never"})
    assert loss() == 1


def test_a_new_version_of_an_imported_package_starts_a_new_run():
    site = environment()
    project(USES_LIBRARY, cases=40, search=SEARCH)
    first = evaltune.optimize("agent.yaml", workers=0)
    write({f"{site}/unused.dist-info/METADATA": "Version: 1", f"{site}/unused.dist-info/RECORD": "unused.py,,"})
    assert evaltune.optimize("agent.yaml", workers=0).folder == first.folder
    environment(version="2.0")
    with pytest.raises(InputError, match="the package only_here"):
        evaltune.apply(first.folder)
    shutil.rmtree(".venv")
    with pytest.raises(InputError, match="the Python interpreter"):
        evaltune.apply(first.folder)


@pytest.mark.parametrize(
    ("python", "message"),
    [
        (None, r"no Python that can run at \.venv\. Make \.venv again.*`interpreter: "),
        ("#!/bin/sh\nexit 3", r"exited with 3\. It runs in .*\.venv/bin/python.*Make \.venv again"),
        ("#!/gone/python", r"No such file.*It runs in .*\.venv/bin/python.*Make \.venv again"),
    ],
)
def test_a_broken_venv_is_named(python, message):
    write({".venv/bin/python": python or ""})
    Path(".venv/bin/python").chmod(0o755 if python else 0o644)
    project(USES_LIBRARY, cases=4)
    with pytest.raises(InputError, match=message):
        loss()


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (TARGET, r"No module named 'yaml'.*It runs in .*\.venv/bin/python\. Install"),
        (TARGET | {"interpreter": "gone/python"}, "at gone/python. Correct `interpreter`"),
        ({"http": "http://127.0.0.1:9", "interpreter": "python"}, "`interpreter` goes with `python"),
    ],
)
def test_a_mistake_names_the_interpreter_and_the_fix(target, message):
    environment()
    project("import yaml", cases=4, target=target)
    with pytest.raises(InputError, match=message):
        loss()


@pytest.mark.parametrize(
    ("written", "message"), [(False, r"as this worker has no \.venv"), (True, "on a worker of the cluster")]
)
def test_a_worker_that_has_only_a_copy_of_the_project(written, message):
    write({"app.py": USES_LIBRARY})
    interpreter, root = Interpreter(".venv", written), "/on/the/driver"
    service = PythonFunction(9, "target", "app.py:answer", root, "agent.yaml", 9, interpreter=interpreter)

    async def start():
        context = WorkerContext({}, {root: Path.cwd()})
        async with context.resources:
            await service.open(context)

    with pytest.raises(InputError, match=message):
        asyncio.run(start())


def test_the_child_needs_only_the_standard_library_of_python_3_9():
    command = [Path(sys.executable).with_name("vermin"), "-t=3.9-", "-p=1", "--violations", STANDALONE]
    checked = subprocess.run(command, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout
    for path in STANDALONE.glob("*.py"):
        tree = ast.parse(path.read_text(), feature_version=(3, 9))
        imported = [name.name for node in tree.body if isinstance(node, ast.Import) for name in node.names]
        imported += [node.module for node in tree.body if isinstance(node, ast.ImportFrom) and not node.level]
        assert {name.partition(".")[0] for name in imported} <= sys.stdlib_module_names
        # Vermin misses `list | tuple` outside annotations.
        for node in ast.walk(tree):
            if isinstance(node, ast.Call) and ast.unparse(node.func) in ("isinstance", "issubclass"):
                assert not isinstance(node.args[1], ast.BinOp), f"{path.name}, line {node.lineno}"


def test_a_real_python_3_9():
    # A version manager's shim is on the PATH even where it has nothing to run.
    if not Installation.of(Interpreter("python3.9", True).locate(Path(), os.environ), os.environ).version:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs a python3.9 on the PATH that runs")
    app = """
import sqlite3, sys, evaltune
sqlite3.connect("state.db")
async def answer(input, config: evaltune.Config):
    return {"output": "yes" if sys.version_info[:2] == (3, 9) else "no"}
def grade(ctx):
    return evaltune.GraderResult(ctx.agent_response == "yes")
"""
    metrics = [{"type": "code", "grader": "app.py:grade"}]
    project(app, cases=4, metrics=metrics, target=TARGET | {"interpreter": "python3.9"})
    assert loss() == 0
    write({"app.py": "raise KeyError('broken')"})
    with pytest.raises(InputError, match=r"KeyError: 'broken' \(app.py, line 1\)"):
        loss()
