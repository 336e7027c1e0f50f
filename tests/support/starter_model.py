"""A simulated model for the tickets that `evaltune init` writes, to be served by `ModelServer`.

It misroutes some of a queue's tickets until its prompt has that queue's house rule. A strong model needs no rule.
"""

import csv
import re
from collections import Counter

from tests.support.guide import ROOT
from tests.support.router import chance, text_of

RULES = {
    "sales": "Cancellations and downgrades go to sales.",
    "technical": "Payments by a customer's own clients go to technical.",
    "account": "Questions about privacy go to account.",
    "billing": "SMS credits go to billing.",
}
STRONG = "claude-sonnet-5-6"

with (ROOT / "optimizer/evaltune/examples/starter/cases.csv").open() as file:
    TRUTHS = {row["input"]: row["ground_truth"] for row in csv.DictReader(file)}


def starter_model(request):
    if request.system.startswith("Translate"):
        return request.input
    if request.role == "critic":
        if text_of(request).startswith("Translate"):
            return {"gradient": "", "done": True}
        missed = Counter(re.findall(r"^expected: (\w+)", request.input, re.MULTILINE))
        needed = [rule for queue, rule in RULES.items() if missed[queue] and rule not in text_of(request)]
        return {"gradient": " ".join(needed), "done": not needed}
    if request.role == "applier":
        rules = [rule for rule in RULES.values() if rule in request.input and rule not in text_of(request)]
        return {"new_text": "\n".join([text_of(request), *rules]), "summary": "Stated the house rules."}
    queue = _route(request)
    # A label reaches a provider wrapped in an object.
    return {next(iter(request.schema["properties"])): queue} if request.schema else queue


def _route(request):
    truth, luck = TRUTHS[request.input], chance(request.input)
    knows = request.model == STRONG or RULES[truth] in request.system
    if "When in doubt" in request.system and luck < 0.6:
        return "technical"
    return truth if luck > (0.03 if knows else 0.25) else "billing" if truth != "billing" else "technical"
