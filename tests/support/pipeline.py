"""An unchanged three-step program, and the models that it calls."""

import json
import re
import sqlite3
from contextlib import closing
from pathlib import Path

from tests.support.own_code import project

ROUTE, SOLVE, POLISH = "Name the number's kind.", "Solve this {{kind}} task.", "Say it in one word."
STEPS = {"route": {"instructions": ROUTE}, "solve": {"instructions": SOLVE}, "polish": {"instructions": POLISH}}
# The standard library's client starts in no time, which most tests have no need to wait for.
ASK = """
import json, os, urllib.request

def ask(system, text, model="gpt-4o-mini", **more):
    body = {"model": model, "messages": [{"role": "system", "content": system}, {"role": "user", "content": text}]}
    request = urllib.request.Request(
        os.environ["OPENAI_BASE_URL"] + "/chat/completions",
        json.dumps(body | more).encode(),
        {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"], "Content-Type": "application/json"},
    )
    with urllib.request.urlopen(request) as reply:
        return json.load(reply)["choices"][0]["message"]["content"]
"""
PIPELINE = f"""{ASK}
def answer(question):
    kind = ask({ROUTE!r}, question)
    draft = ask(f"Solve this {{kind}} task.", question)
    return ask({POLISH!r}, question + " " + draft)
"""
AS_COMMAND = "\nimport sys\nprint(answer(json.load(sys.stdin)['input']))\n"


def models(request):
    """Odd numbers go wrong in the second step, unless it is told to mind them."""
    if request.system.startswith(ROUTE):
        return "odd" if int(request.input) % 2 else "even"
    if request.system.startswith("Solve"):
        return "no" if " odd task" in request.system and "Mind" not in request.system else "yes"
    return re.sub(r"\d+ ", "", request.input)


def program(code=PIPELINE, *, budget=None, search=None, **settings):
    return project(code, search={"budget": budget or {}} | (search or {}), **settings)


def steps_by_answer(output="results"):
    """For each answer of the target in the ledgers: the replies of the model calls that were recorded with it."""
    found = {}
    for ledger in Path(output).rglob("ledger.sqlite"):
        with closing(sqlite3.connect(ledger)) as db:
            values = [json.loads(reply)[0] for (reply,) in db.execute("SELECT reply FROM replies WHERE NOT failed")]
        found |= {value["reply"]: [call["reply"] for call in value["calls"]] for value in values if "calls" in value}
    return found
