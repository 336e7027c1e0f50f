"""An agent that looks each order up with a tool, and leaner versions of that tool."""

import re

from tests.support.router import agent, chance, write_project
from tests.support.server import Say
from tests.support.tools import results

SKILL = 0.8
TOOLS = """
def full(order: str) -> str:
    return "status: known; history: kept; " + "x" * 370

def trimmed(order: str) -> str:
    return "status: known; history: kept; " + "x" * 112

def gutted(order: str) -> str:
    return "status: known"
"""


def is_right(seed, order, variant, loss, churn):
    """On a share `churn` of the cases, each variant has luck of its own."""
    afresh = chance(seed, order, "afresh") < churn
    return chance(seed, order, variant if afresh else None) < SKILL - loss


def desk(seed=0, loss=0.2, churn=0.0):
    """A model that loses `loss` when the tool's result has no history."""

    def respond(request):
        order = re.search(r"<(\d+)>", request.text)[1]
        if not (found := results(request)):
            return Say(tools=[("lookup", {"order": order})], usage=(40, 0, 0, 8))
        right = is_right(seed, order, len(found[0]), loss * ("history" not in found[0]), churn)
        return Say("shipped" if right else "lost", usage=(50 + len(found[0]) // 4, 0, 0, 2))

    return respond


def orders(count):
    return [{"input": f"Where is order <{number}>?", "ground_truth": "shipped"} for number in range(count)]


def write_desk(folder, url, functions, cases=400, **search):
    tool = {"name": "lookup", "type": "function", "description": "Finds an order.", "file": "tools.py"}
    candidates = [{"name": name, "patch": {"tools[name=lookup].function": name}} for name in functions]
    search = {"axes": {}, "goal": "cost", "tolerance": 0.05, "candidates": candidates} | search
    path = write_project(folder, agent(url, top={"tools": [tool | {"function": "full"}]}, **search), orders(cases))
    (folder / "tools.py").write_text(TOOLS)
    return path
