"""An agent that fails on some kinds of case, and a rewriter that may mend them.

Cases belong to kinds, a few common and many rare. An agent's skill on a kind is its chance of passing
such a case. A rewrite helps, does nothing or hurts, and it can only mend kinds whose failures its
Critic was shown. Knobs have a hidden optimum. The true quality of any candidate is a closed formula.

A rewrite adds one line to the text, and the lines' effects add up. But if two rewrites of one text mend the same kind,
only the first of them counts.
"""

import math
import random
import re
import string
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tests.support.variants import CHANGES

KNOB = "params.knob{}"
TEXT = "instructions.inline"
LABELS = 4
_COMMON_WORDS = ("my", "the", "is", "to", "a", "can", "why", "how", "not", "order", "card", "with")


@dataclass(frozen=True)
class Rules:
    kinds: int = 12
    # How unequal the kinds' frequencies are.
    skew: float = 0.8
    # The shares of cases that every candidate passes, and that none does. They tell nothing.
    trivial: float = 0.3
    hopeless: float = 0.1
    # Of the other cases: the share that the first draft already handles, and the skill on those and on the rest.
    easy: float = 0.4
    skilled: float = 0.95
    unskilled: float = 0.35
    helps: float = 0.45
    hurts: float = 0.3
    # A helpful rewrite mends a kind with this chance for each failure of it that was shown ...
    notice: float = 0.3
    # ... at most this many kinds, and by this share of what is missing.
    most_mended: int = 2
    mends: float = 0.8
    # If set, a helpful rewrite instead lifts all kinds by this share of what is missing, times the
    # share of all failures whose kind was shown.
    lifts: float = 0.0
    harm: float = 0.06
    knobs: int = 2
    # The last of them have no effect.
    idle_knobs: int = 0
    # The share of quality that badly set knobs cost at the start.
    knob_cost: float = 0.15
    # A rewrite makes the agent pass exactly the cases that were shown, and nothing else.
    memorises: bool = False
    graded: bool = False
    # Where a case's luck comes from: itself, whoever answers; else the candidate and case; else the call.
    sticky: float = 0.65
    fresh: float = 0.5
    # How many copies or siblings each case has. Siblings share their luck.
    copies: int = 1
    siblings: int = 1
    # Siblings are variants of one question, with no `group`. Passing a memorised question counts as no gain.
    near_copies: bool = False

    def text_only(self):
        return replace(self, knobs=0)

    def barren(self, **changes):
        """Nothing helps."""
        return replace(self, helps=0.0, hurts=0.0, knob_cost=0.0, **changes)


def _near_the_ceiling(**rules):
    """Its easy cases already tell nothing, and hopeless ones would lower the ceiling."""
    return Rules(trivial=0, hopeless=0, **rules)


# The race's constants were chosen on these ...
TUNING = {
    "mend": Rules(),
    "lift": Rules(lifts=0.25, harm=0.05),
    "faint": Rules(kinds=30, skew=0.5, mends=0.6, harm=0.025, knob_cost=0.06),
    "graded": Rules(graded=True),
    "good": _near_the_ceiling(kinds=4, easy=0.88, skilled=0.99, unskilled=0.2, harm=0.02, knob_cost=0.03),
    "harsh": Rules(helps=0.25, hurts=0.55, harm=0.07),
    "generous": Rules(kinds=4, lifts=0.3, helps=0.55, hurts=0.2, harm=0.05),
}
# ... and the figures in the docs come from these.
REPORTED = {
    "typical": Rules(kinds=10, skew=1.0, easy=0.35, helps=0.4, hurts=0.3, notice=0.35, mends=0.7, harm=0.07),
    "large effects": Rules(kinds=5, easy=0.3, unskilled=0.25, mends=0.9, harm=0.12, knobs=1, knob_cost=0.25),
    "small effects": Rules(kinds=20, lifts=0.12, helps=0.5, harm=0.02, knobs=3, knob_cost=0.08),
    "mostly helpful": Rules(kinds=3, lifts=0.22, helps=0.65, hurts=0.15, harm=0.04, knobs=1),
    "mostly harmful": Rules(kinds=8, helps=0.2, hurts=0.6, harm=0.08, most_mended=1, notice=0.5),
    "near the ceiling": _near_the_ceiling(kinds=6, easy=0.82, unskilled=0.3, harm=0.03, knob_cost=0.04, sticky=0.5),
    "graded": Rules(kinds=15, skew=1.1, graded=True, mends=0.6, harm=0.05, knobs=1),
}


@dataclass(frozen=True)
class Edit:
    # By a kind, and how often it had been mended before: the share of what is missing that this edit mends.
    mends: dict[tuple[int, int], float] = field(default_factory=dict)
    kept: float = 1.0
    memorised: frozenset[int] = frozenset()


class Draft(NamedTuple):
    """What a text does to the agent. The last skill is that on the easy cases."""

    edits: tuple[int, ...]
    skills: list[float]
    mended: set[tuple[int, int]]
    memorised: frozenset[int]


@dataclass
class World:
    rules: Rules
    size: int
    seed: int

    def __post_init__(self):
        rules, self._chance = self.rules, random.Random(f"world {self.seed}")
        weights = [(rank + 1) ** -rules.skew for rank in range(rules.kinds)]
        self.shares = [(1 - rules.easy) * weight / sum(weights) for weight in weights] + [rules.easy]
        self.optimum = [self._chance.uniform(0.1, 0.5) for _ in range(rules.knobs)]
        self.original = {TEXT: "draft 0"} | {KNOB.format(i): 0.9 for i in range(rules.knobs)}
        self._edits, self._drafts = [], {}
        self._kinds = self._chance.choices(range(rules.kinds + 1), self.shares, k=self.size)
        self._salt = self._chance.getrandbits(60)
        self._open = 1 - rules.trivial - rules.hopeless
        self._settled = self._chance.choices((1.0, 0.0, None), (rules.trivial, rules.hopeless, self._open), k=self.size)

    def rows(self):
        rules, rows = self.rules, []
        for number in range(self.size):
            source = number // rules.copies * rules.copies
            row = {"name": f"c{number}", "input": f"<{source}>", "ground_truth": self.label(source)}
            if rules.near_copies:
                row["input"] += f" {self._variant(number)}"
            elif rules.siblings > 1:
                row["group"] = f"g{self._root(source)}"
            rows.append(row)
        return rows

    def _variant(self, case):
        """Each question has its own wording, and its own way to differ besides the case's number."""
        chance = random.Random(f"question {self._root(case)}")
        words = ["".join(chance.choices(string.ascii_lowercase, k=6)) for _ in range(chance.randint(3, 8))]
        words += chance.sample(_COMMON_WORDS, 4)
        question = " ".join(chance.sample(words, len(words))).capitalize() + "?"
        return chance.choice(list(CHANGES.values()))(question, random.Random(f"variant {case}"))

    def label(self, case):
        return f"L{(self._root(case) % 7) % LABELS}"

    def quality(self, values):
        skill = sum(map(math.prod, zip(self.shares, self._draft(values[TEXT]).skills, strict=True)))
        return self.rules.trivial + self._open * self._knobs(values) * skill

    def gain(self, patch):
        return self.quality(self.original | patch) - self.quality(self.original)

    def scorer(self, values):
        """A function from a case's number, and what tells this call from others, to its score."""
        rules, draft, factor = self.rules, self._draft(values[TEXT]), self._knobs(values)
        who = hash((draft.edits, *(values[KNOB.format(i)] for i in range(rules.knobs))))

        def score(case, call):
            case = self._root(case)
            if case in draft.memorised:
                return 1.0
            if (settled := self._settled[case]) is not None:
                return settled
            source = self._uniform(who, case, -1)
            if source < rules.sticky:
                luck = self._uniform(0, case, -4)
            else:
                is_fresh = source > 1 - (1 - rules.sticky) * rules.fresh
                luck = self._uniform(who, case, call if is_fresh else -3)
            skill = factor * draft.skills[self._kinds[case]]
            return skill + (1 - 2 * luck) * min(skill, 1 - skill, 0.45) if rules.graded else float(luck < skill)

        return score

    def rewrite(self, text, shown):
        """The next draft, from the numbers of the failing cases that the Critic was shown."""
        rules, draft, roll, shown = self.rules, self._draft(text), self._chance.random(), list(map(self._root, shown))
        seen = Counter(self._kinds[case] for case in shown if self._settled[case] is None)
        del seen[rules.kinds]
        mends, kept = {}, 1.0
        if roll < rules.helps:
            times = {kind: times + 1 for kind, times in sorted(draft.mended)}
            mends = {(kind, times.get(kind, 0)): share for kind, share in self._mended(draft.skills, seen)}
        elif roll < rules.helps + rules.hurts:
            kept = 1 - rules.harm * self._chance.uniform(0.3, 1.7)
        return self.edited(text, Edit(mends, kept, frozenset(shown if rules.memorises else ())))

    def edited(self, text, edit):
        self._edits.append(edit)
        return f"{text}\nedit {len(self._edits) - 1}."

    def _draft(self, text):
        if text not in self._drafts:
            rules, numbers = self.rules, tuple(map(int, re.findall(r"edit (\d+)", text)))
            skills, mended = [rules.unskilled] * rules.kinds + [rules.skilled], set()
            for edit in (edits := [self._edits[number] for number in numbers]):
                for key, share in edit.mends.items():
                    skills[key[0]] += (key not in mended) * share * max(0.0, rules.skilled - skills[key[0]])
                skills, mended = [skill * edit.kept for skill in skills], mended.union(edit.mends)
            self._drafts[text] = Draft(numbers, skills, mended, frozenset().union(*(e.memorised for e in edits)))
        return self._drafts[text]

    def _mended(self, skills, seen):
        rules, chance = self.rules, self._chance
        if rules.lifts:
            missing = [self.shares[kind] * (rules.skilled - skills[kind]) for kind in range(rules.kinds)]
            coverage = sum(missing[kind] for kind in seen) / sum(missing)
            share = rules.lifts * (0.4 + 0.6 * coverage) * chance.uniform(0.3, 1.7) * bool(seen)
            return [(kind, share) for kind in range(rules.kinds)]
        noticed = [kind for kind, count in seen.most_common() if chance.random() > (1 - rules.notice) ** count]
        return [(kind, rules.mends) for kind in noticed[: rules.most_mended]]

    def _knobs(self, values):
        if not (optimum := self.optimum[: self.rules.knobs - self.rules.idle_knobs]):
            return 1.0
        misses = [(values[KNOB.format(i)] - best) ** 2 / (0.9 - best) ** 2 for i, best in enumerate(optimum)]
        return 1 - self.rules.knob_cost * sum(misses) / len(misses)

    def _root(self, case):
        return case // self.rules.siblings * self.rules.siblings

    def _uniform(self, who, case, call):
        # Python's own hash of a tuple is too regular, so a multiplicative mixer follows it.
        mixed = hash((self._salt, who, case, call)) & 0xFFFFFFFFFFFFFFFF
        mixed = (mixed ^ mixed >> 31) * 0x9E3779B97F4A7C15 & 0xFFFFFFFFFFFFFFFF
        mixed = (mixed ^ mixed >> 29) * 0xBF58476D1CE4E5B9 & 0xFFFFFFFFFFFFFFFF
        return math.ldexp(mixed >> 11, -53)


def case_number(text):
    return int(text[1 : text.index(">")])


def respond_as_proposer(world, system, request):
    """The Critic passes on which failures it saw, and the Applier rewrites from them."""
    if '"gradient"' in system:
        failures = re.findall(r"<case>\ninput: (<\d+>)", request)
        return {"gradient": f"saw {' '.join(failures)}", "done": False}
    text, advice = (re.search(rf"<{tag}>\n(.*?)\n</{tag}>", request, re.DOTALL)[1] for tag in ("text", "feedback"))
    shown = [case_number(found) for found in re.findall(r"<\d+>", advice)]
    return {"new_text": world.rewrite(text, shown), "summary": "rewritten"}
