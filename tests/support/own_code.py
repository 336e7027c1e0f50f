"""A project whose agent is the user's own code."""

import textwrap
from pathlib import Path

import yaml

EQUALITY = {"type": "standard", "metric": "equality"}
LEVEL = {"numeric": [{"path": "params.level", "type": "int", "range": [1, 10]}]}
# Right on a tenth of the cases for each step of `level`.
LEVELLED = """
def answer(input, config):
    return "yes" if int(input) % 10 < config.params["level"] else "no"
"""


def numbers(count):
    return [{"name": f"n{number}", "input": str(number), "ground_truth": "yes"} for number in range(count)]


def write(files, folder="."):
    for name, text in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))


def project(code=LEVELLED, *, target=None, cases=10, metrics=(EQUALITY,), search=None, folder=".", **top):
    """Writes app.py and agent.yaml, and gives the agent file's path."""
    target = target or {}
    agent = {
        "name": "own",
        "target": target if target.keys() & {"http", "command"} else {"python": "app.py:answer"} | target,
        "instructions": {"inline": "Be right."},
        "params": {"level": 1},
        "test_cases": numbers(cases) if isinstance(cases, int) else cases,
        "evaluations": {"metrics": list(metrics), "optimizer": search or {}},
    }
    write({"app.py": code, "agent.yaml": yaml.safe_dump(agent | top)}, folder)
    return Path(folder, "agent.yaml")


def lines(name):
    return Path(name).read_text().splitlines() if Path(name).exists() else []
