"""A pipeline of three steps, of which one is faulty, and the one proposer that every optimizer gets.

Each step is a `World`. The faulty one fails on some kinds of case, and the others slip on 3% of all cases. Once a reply
is wrong, so are all after it. No two calls get the same reply, so only steps before a change can be shared.

The proposer knows only its prompt. If that holds the steps' replies, it blames the step at which most failures start,
but `CONFUSED` of its diagnoses name one of the other two. Asked about a text that it does not blame, it advises on the
blamed one if the prompt allows that, and otherwise leaves the text alone. If it sees no replies, it rewrites the text
that it is asked about. A rewrite is the `World`'s: it may mend kinds of case that were shown, or do nothing, or hurt.
"""

import json
import math
import random
import re
from collections import Counter
from dataclasses import replace

from benchmarks.simulated.pipeline_app import MODEL, PROMPTS
from benchmarks.simulated.world import REPORTED, TEXT, World

CASES, CONFUSED = 400, 0.3
PROPOSER = "claude-sonnet-4-6"
# Dollars for a million tokens, in and out.
PRICES = {MODEL: (1, 5), PROPOSER: (3, 15)}
STEPS = list(PROMPTS)
_REASONING = " It weighs what it was given, and notes what the next step will need." * 4
_ADVICE = " Say so in general terms, and keep what works." * 16


class Pipeline:
    def __init__(self, seed, world="large effects"):
        faulty = replace(REPORTED[world].text_only(), trivial=0, hopeless=0)
        healthy = replace(faulty, skilled=0.97, unskilled=0.97)
        self.seed, self.faulty = seed, STEPS[seed % len(STEPS)]
        self._worlds = {
            name: World(faulty if name == self.faulty else healthy, CASES, 3 * seed + number)
            for number, name in enumerate(STEPS)
        }
        self._chance, self._asked = random.Random(f"proposer {seed}"), Counter()
        # A prompt names its draft and does not grow, so two rewrites of it cannot be combined.
        self._drafts = {"draft 0": "draft 0"}
        self.usd = 0.0

    def rows(self):
        """Each has words of its own, so that no two count as near-copies."""
        chance = random.Random(0)
        texts = (" ".join(f"{chance.getrandbits(24):06x}" for _ in range(12)) for _ in range(CASES))
        return [{"input": f"<{n}> {text}", "ground_truth": "resolved"} for n, text in enumerate(texts)]

    def gain(self, prompts):
        """The true gain of these prompts, by step."""
        return self._quality(PROMPTS | prompts) - self._quality(PROMPTS)

    def ask(self, system, text, model=MODEL):
        """The reply and its usage, which is added to the bill."""
        reply = self._answer(system, text) if model == MODEL else self._propose(system, text)
        usage = {"input_tokens": len(system + text) // 4 + 1, "output_tokens": len(reply) // 4 + 1}
        self.usd += sum(price * tokens for price, tokens in zip(PRICES[model], usage.values(), strict=True)) / 1e6
        return reply, usage

    def _quality(self, prompts):
        return math.prod(self._worlds[name].quality({TEXT: self._drafts[_draft(prompts[name])[1]]}) for name in STEPS)

    def _answer(self, system, text):
        (name, draft), case = _draft(system), int(re.match(r"<(\d+)>", text)[1])
        self._asked[name, draft, case] += 1
        call = self._asked[name, draft, case]
        right = " is wrong" not in text and self._worlds[name].scorer({TEXT: self._drafts[draft]})(case, call)
        reply = f"<{case}> The {name} is {'right' if right else 'wrong'} ({draft}, {call}).{_REASONING}"
        return reply + f"\n{'resolved' if right else 'unresolved'}" * (name == STEPS[-1])

    def _propose(self, system, request):
        if '"new_text"' in system:
            text = re.search(r"<text>\n(.*)", request)[1]
            cases = re.findall(r"<(\d+)>", request.partition("<feedback>")[2])
            return json.dumps({"new_text": self._rewrite(text, cases), "summary": "A rule."})
        if '"gradient"' in system:
            cases = re.findall(r"<case>(.*?)</case>", request, re.DOTALL)
            asked, blamed = _draft(request)[0], self._blame(cases)
            advice = f"See {' '.join(f'<{case}>' for case in _numbers(cases))}.{_ADVICE}"
            if blamed in (None, asked):
                return json.dumps({"gradient": advice, "done": False})
            if (path := f"steps.{blamed}.instructions") in system:
                return json.dumps({"gradient": f"{path}: {advice}", "done": False})
            return json.dumps({"gradient": "The trouble starts in another step.", "done": True})
        cases = [case for case in request.split("# Example ")[1:] if "Wrong answer" in case]
        blamed = self._blame(cases)
        if request.startswith("Which step"):
            return blamed or STEPS[0]
        text = re.search(r"```\n(.*)", request)[1]
        return f"```\n{self._rewrite(text, _numbers(cases)) if blamed in (None, _draft(text)[0]) else text}\n```"

    def _blame(self, cases):
        starts = Counter(min(found, key=STEPS.index) for case in cases if (found := _WRONG.findall(case)))
        if not starts:
            return None
        [(blamed, _)] = starts.most_common(1)
        confused = self._chance.random() < CONFUSED
        return self._chance.choice([name for name in STEPS if name != blamed]) if confused else blamed

    def _rewrite(self, text, cases):
        (name, draft), new = _draft(text), f"draft {len(self._drafts)}"
        self._drafts[new] = self._worlds[name].rewrite(self._drafts[draft], list(map(int, cases)))
        return text.replace(draft, new)


_WRONG = re.compile(r"The (\w+) is wrong")


def _draft(text):
    """The step and the draft of the first prompt in `text`."""
    return re.search(r"You do the (\w+) step, by (draft \d+)", text).groups()


def _numbers(cases):
    return [re.search(r"<(\d+)>", case)[1] for case in cases]
