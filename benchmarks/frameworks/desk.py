"""A simulated model for the support desk that each program builds. One step of three lacks one sentence.

The model knows a step by its prompt's first words. It gets a third of the tickets wrong until the faulty step's
prompt has the missing sentence. Its Critic finds that sentence if it is shown that step's text and a failed ticket.
"""

import re
from dataclasses import dataclass

from tests.support.providers import Say

OPENINGS = {"triage": "You sort", "decide": "You decide", "reply": "You write"}
# With quotes, braces and a dollar sign, which each kind of string literal must escape in its own way.
MISSING = {
    "triage": 'A parcel that\'s "soaked" counts as damaged, even if it cost under $5.',
    "decide": 'If the order has {"final_sale": true}, it\'s store credit, even for $5.',
}
_COMPLAINTS = {"damaged": "arrived in pieces", "late": "has not come yet", "unwanted": "is not my style"}
_OFFERS = {"damaged": "replacement", "late": "refund", "unwanted": "refund"}


@dataclass(frozen=True)
class Desk:
    faulty: str
    size: int

    @property
    def orders(self):
        return {str(1000 + n): {"item": "lamp", "final_sale": self._is_hard(n, "decide")} for n in range(self.size)}

    @property
    def cases(self):
        found = []
        for number in range(self.size):
            soaked = self._is_hard(number, "triage")
            topic = "damaged" if soaked else list(_COMPLAINTS)[number // 3 % 3]
            offer = "store credit" if self._is_hard(number, "decide") else _OFFERS[topic]
            ticket = f"Order {1000 + number} {'came soaked' if soaked else _COMPLAINTS[topic]}."
            # Without a group of its own, tickets that differ only in a number would count as one case.
            found.append({"input": ticket, "ground_truth": _sentence(offer), "group": str(number)})
        return found

    def __call__(self, request):
        if request.role != "agent":
            return self._propose(request)
        step, knows = step_of(request.system), MISSING[self.faulty] in request.system
        if step == "triage":
            topic = next((topic for topic, words in _COMPLAINTS.items() if words in request.input), None)
            topic = topic or ("damaged" if knows else "unwanted")
            if request.tools:
                return Say(tools=[(next(iter(request.tools)), {"topic": topic})])
            return {"topic": topic} if request.schema else topic
        if step == "reply":
            return _sentence(request.input.removeprefix("Decision: "))
        if not request.results:
            return Say(tools=[("get_order", {"order_id": re.search(r"\d+", request.input)[0]})])
        if knows and "true" in request.results[-1].lower():
            return "store credit"
        return _OFFERS[re.search(r"this ticket is: (\w+)", request.system)[1]]

    def _propose(self, request):
        text = re.search(r"<text>\n(.*?)\n</text>", request.input, re.DOTALL)[1]
        if request.role == "applier":
            rule = re.search(r"<feedback>\n(.*)\n</feedback>", request.input, re.DOTALL)[1]
            return {"new_text": f"{text.rstrip()} {rule}", "summary": "Added a rule"}
        lacks = step_of(text) == self.faulty and MISSING[self.faulty] not in text and "expected:" in request.input
        return {"gradient": MISSING[self.faulty] * lacks, "done": not lacks}

    def _is_hard(self, number, step):
        return step == self.faulty and number % 3 == 0


def step_of(prompt):
    return next(step for step, opening in OPENINGS.items() if opening in prompt)


def _sentence(offer):
    return f"We can offer you this: {offer}."
