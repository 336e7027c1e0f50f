"""A ticket router whose true quality is known, to be served by `ModelServer`.

It gets a topic right only if its instructions have a rule for it, or a demo shows it. Heat makes it
slip. Its answers depend on nothing but the request.
"""

import hashlib
import json
import re
from collections import Counter

import yaml

TOPICS = ("billing", "login", "shipping", "refund", "outage", "sales")
KEY = "sk-ant-test-0123456789-never-to-be-written"
FIRST_DRAFT = "Route the ticket. Rule for billing. Rule for login."


def chance(*parts):
    return int(hashlib.sha256(repr(parts).encode()).hexdigest()[:8], 16) / 2**32


def tickets(count):
    topics = [TOPICS[number % len(TOPICS)] for number in range(count)]
    return [
        {"name": f"t{number}", "input": f"Ticket <{number}> is about {topic}.", "ground_truth": topic}
        for number, topic in enumerate(topics)
    ]


def topic_of(text):
    return re.search(r"about (\w+)", text)[1]


def text_of(request):
    """The text that a Critic or an Applier was given."""
    return re.search(r"<text>\n(.*?)\n</text>", request.input, re.DOTALL)[1]


def router(request):
    if request.role == "critic":
        missed = Counter(re.findall(r"^expected: (\w+)", request.input, re.MULTILINE)).most_common()
        needed = [topic for topic, _ in missed if f"Rule for {topic}" not in text_of(request)]
        return {"gradient": f"Rule for {needed[0]}." if needed else "", "done": not needed}
    if request.role == "applier":
        rule = re.search(r"<feedback>\n(.*)\n</feedback>", request.input, re.DOTALL)[1]
        return {"new_text": f"{text_of(request)} {rule}", "summary": f"Added: {rule}"}
    topic = topic_of(request.input)
    knows = f"Rule for {topic}" in request.system or topic in request.turns[1:-1:2]
    slips = chance(request.input) < 0.4 * request.body.get("temperature", 0)
    return topic if knows and not slips else "other"


# Written out, so that the numbers of cases in the tests are easy to follow.
SPLIT = {"train": 0.5, "validation": 0.3, "test": 0.2}
TEXT = {"textual": [{"path": "instructions.inline", "max_chars": 2000}]}
HEAT = {"numeric": [{"path": "model.temperature", "type": "float", "range": [0.0, 1.0]}]}
DEMOS = {"demos": {"max": 6}}


def agent(url, *, metrics=None, top=None, **search):
    """The router's agent file as a mapping. `search` goes under evaluations.optimizer, and `top` at the top."""
    model = {"provider": "anthropic", "name": "claude-haiku-4-5", "endpoint": url, "api_key": "${ROUTER_KEY}"}
    return {
        "name": "router",
        "model": model | {"temperature": 0.9, "max_tokens": 64},
        "instructions": {"inline": FIRST_DRAFT},
        "test_cases_file": "cases.jsonl",
        "evaluations": {
            "metrics": metrics or [{"type": "standard", "metric": "equality"}],
            "optimizer": {"axes": TEXT, "seed": 7, "split": SPLIT} | search,
        },
    } | (top or {})


def write_project(folder, agent, cases=120, name="agent.yaml"):
    """Writes the agent file, its cases and its key, and gives the agent file's path."""
    folder.mkdir(parents=True, exist_ok=True)
    rows = tickets(cases) if isinstance(cases, int) else cases
    (folder / "cases.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / ".env").write_text(f"ROUTER_KEY={KEY}\n")
    (folder / name).write_text("# The support desk's router.\n" + yaml.safe_dump(agent, sort_keys=False))
    return folder / name
