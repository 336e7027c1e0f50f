"""What `import evaltune` offers, at run time and to a type checker."""

import ast
import re
import subprocess
import sys
import textwrap
from importlib import import_module
from pathlib import Path

import evaltune

ROOT = Path(__file__).parents[2]
PROGRAM = """
    from pathlib import Path
    from typing import assert_type

    import evaltune

    def answer(input: str, config: evaltune.Config) -> str:
        return input

    def ask(lead: evaltune.Lead) -> dict[str, float]:
        return {"params.level": lead.loss}

    class Released:
        async def ask(self, lead: evaltune.Lead) -> None: ...

    class Own(evaltune.Proposer):
        async def ask(self, lead: evaltune.Lead, model: evaltune.ProposerModel) -> evaltune.Patches:
            return {"instructions.inline": await model.acomplete(lead.scores[0].case.input)}

        def tell(self, trial: evaltune.Trial) -> None: ...

    def hear(event: evaltune.Event) -> None: ...

    options: evaltune.AgentOptions = {"cases": [("a", "b")], "metrics": ["equality"], "max_usd": 1.5, "on_event": hear}
    assert_type(evaltune.optimize(answer, proposer=Own(), **options).config, evaltune.Config)
    assert_type(evaltune.optimize("agent.yaml", proposer=ask), evaltune.RunResult)
    assert_type(evaltune.optimize(Path("agent.yaml"), proposer=Released()).best, Path)
    assert_type(evaltune.optimize(answer, proposer={"provider": "openai", "name": "gpt-4o"}).folder, Path)
    assert_type(evaltune.evaluate(answer, **options), evaltune.Evaluation)
    assert_type(evaltune.compare(answer, (answer, evaltune.load("best.yaml"))), evaltune.Comparison)
    assert_type(evaltune.plan("agent.yaml", max_calls=100), evaltune.Plan)
    assert_type(evaltune.build_report("run"), Path)

    evaltune.optimize(answer, max_dollars=1)  # call-arg
    evaltune.optimize(answer, max_usd="1")  # arg-type
    evaltune.optimize(answer, proposer="claude")  # arg-type
    evaltune.sweep("sweep.yaml", progress="loud")  # arg-type
    evaltune.optimise(answer)  # attr-defined

    class Wrong(evaltune.Proposer):
        def ask(self, lead: evaltune.Lead, model: evaltune.ProposerModel) -> float:  # override
            return lead.loss
"""


def test_each_name_is_the_object_that_a_type_checker_sees():
    [block] = [node for node in ast.parse(Path(evaltune.__file__).read_text()).body if isinstance(node, ast.If)]
    seen = {alias.name: line.module for line in block.body for alias in line.names}

    assert {*seen, "__version__"} == set(evaltune.__all__) == set(dir(evaltune))
    assert all(getattr(evaltune, name) is getattr(import_module(module), name) for name, module in seen.items())
    manual = (ROOT / "docs/python.md").read_text()
    assert [name for name in seen if f"`{name}`" not in manual] == []


def test_importing_the_package_imports_nothing_else():
    code = "import sys, evaltune; print(*sorted(m for m in sys.modules if m.startswith(('evaltune', 'pydantic'))))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["evaltune", "evaltune.version"]


def test_mypy_accepts_right_use_and_catches_wrong_use():
    program = textwrap.dedent(PROGRAM)
    Path("program.py").write_text(program)
    # The types of evaltune's dependencies are no part of its API, and reading them takes a minute.
    Path("mypy.ini").write_text(
        f"[mypy]\nstrict = True\nno_site_packages = True\nmypy_path = {Path(evaltune.__file__).parents[1]}\n"
        "[mypy-evaltune.*]\nignore_errors = True\n"
    )

    done = subprocess.run([sys.executable, "-m", "mypy", "program.py"], capture_output=True, text=True)

    wrong = {(str(n), line.rpartition("# ")[2]) for n, line in enumerate(program.splitlines(), 1) if "# " in line}
    assert set(re.findall(r"^program.py:(\d+): error: .*\[(.+)\]$", done.stdout, re.MULTILINE)) == wrong, done.stdout
