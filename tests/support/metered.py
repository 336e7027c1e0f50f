"""A provider that keeps its own bill, and an agent that every rewrite improves a little."""

import random
from collections import Counter

from tests.support.router import chance, text_of, topic_of
from tests.support.server import CUT, Fail, Say

# Claude Haiku 4.5, in dollars for a million tokens of fresh input, cache write, cache read and output.
HAIKU = (1.0, 1.25, 0.1, 5.0)


def learner(request, gain=0.08):
    """Each step in its instructions makes it right on a further `gain` of all cases."""
    if request.role == "critic":
        return f'{{"gradient": "Add a step for failures {chance(request.key)}.", "done": false}}'
    if request.role == "applier":
        return f'{{"new_text": "{text_of(request)} Step.", "summary": "Added a step."}}'
    skill = 0.2 + gain * request.system.count("Step.")
    return topic_of(request.input) if chance(request.input) < skill else "other"


class Meter:
    """A handler. It bills a call as it arrives, whether or not the answer gets back."""

    def __init__(self, answer=learner, *, trouble=0.0, delay=0.0, seed=0):
        self.answer, self.trouble, self.delay = answer, trouble, delay
        self.bill = Counter()
        self._dice = random.Random(seed)

    def __call__(self, request):
        fault = self._dice.choice([Fail(429), Fail(529), CUT]) if self._dice.random() < self.trouble else None
        if isinstance(fault, Fail):
            return fault
        prompt, share = len(request.text) // 3, chance(request.key)
        cached = int(prompt * share)
        written, read = (cached, 0) if share < 0.3 else (0, cached)
        usage = (prompt - cached, written, read, 1 + int(share * (min(request.body["max_tokens"], 200) - 1)))
        usd = sum(tokens * price for tokens, price in zip(usage, HAIKU, strict=True)) / 1e6
        self.bill.update(max_calls=1, max_tokens=sum(usage), max_usd=usd)
        return fault or Say(self.answer(request), usage=usage, delay=self.delay * self._dice.random())
