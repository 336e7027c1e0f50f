"""The demos phase: few-shot examples, chosen from train cases."""

import random
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain, zip_longest
from typing import Any

from evaltune.errors import counted
from evaltune.metrics.loss import Loss
from evaltune.search.leaks import demo_input
from evaltune.search.proposal import Lead, PhaseProposer, Proposal
from evaltune.spec.candidate import DEMOS
from evaltune.spec.cases import Case
from evaltune.spec.identity import derive_seed, digest
from evaltune.spec.splits import count_clusters, distinct
from evaltune.spec.variables import escape

# A demo is paid for again with every call.
_LONGEST_DEMO_CHARS = 8000
_GOOD_ENOUGH_TO_SHOW = 0.9
_DRAWS_FOR_A_NEW_SET = 8
# An answer that has this many characters more than the ground truth shows how it was reached.
_WORKING_CHARS = 20

Demo = dict[str, Any]


class DemosProposer(PhaseProposer):
    phase = "demos"

    def __init__(self, train: Sequence[Case], most: int, loss: Loss, seed: int, *, show_truth: bool) -> None:
        """`show_truth` says that a ground truth is a model answer, and not a pattern or a note to a judge."""
        self._train = [case for case in distinct(train) if case.can_be_a_demo]
        # Demos cannot measure their own candidate, so enough clusters must be left to race on.
        self._most = min(most, count_clusters(self._train) // 3)
        self._loss, self._seed, self._show_truth = loss, seed, show_truth
        self._draws = 0
        self._tried: set[str] = set()
        # By case: the latest answer of a lead's that scored well.
        self._good_answers: dict[str, str] = {}

    async def begin(self, lead: Lead, cycle: int, trials: int) -> None:
        self._tried.add(digest(dict(lead.values)))

    async def ask(self, lead: Lead, most: int) -> list[Proposal]:
        # A cheaper setting learns from the original's answers.
        for scored in (*lead.scores, *(lead.shortfall.original_scores if lead.shortfall else ())):
            if (self._loss.quality(scored) or 0) >= _GOOD_ENOUGH_TO_SHOW:
                self._good_answers[scored.case.id] = scored.answers[0].text
        # One at a time: each set builds on what the last one left wrong.
        for _ in range(_DRAWS_FOR_A_NEW_SET):
            demos, summary = self._draw(lead)
            if demos and (agent := digest({**lead.values, DEMOS: demos})) not in self._tried:
                self._tried.add(agent)
                return [Proposal({DEMOS: demos}, f"{counted(len(demos), 'demo')}: {summary}")]
        return []

    def _draw(self, lead: Lead) -> tuple[list[Demo], str]:
        self._draws += 1
        chance = random.Random(derive_seed(self._seed, "demos", self._draws))
        # Every other new draw shows worked answers, if the agent writes any.
        worked = self._demos(self._worked_answers()) if self._draws % 4 == 1 else {}
        usable = worked or self._demos(self._good_answers | self._truths())
        pool = chance.sample(list(usable), len(usable))
        current: list[Demo] = list(lead.values[DEMOS])
        if current and self._draws % 2 == 0:
            # Half of the set stays, and cases that the lead gets wrong fill the rest.
            wrong = {scored.case.id for scored in lead.scores if (self._loss.quality(scored) or 0) < 0.5}
            kept = chance.sample(current, min(len(current) // 2, self._most // 2))
            ordered = kept + [usable[key] for key in sorted(pool, key=lambda key: key not in wrong)]
            summary = "half of the lead's, and cases that it got wrong"
        else:
            raced = {scored.case.id for scored in lead.scores}
            # Cases that the lead has answered are worth more as cases to race on.
            ordered = [usable[key] for key in sorted(pool, key=lambda key: key in raced)]
            summary = "worked answers of the agent's own" if worked else "a new draw, spread over the labels"
        demos = _balanced(ordered, self._most)
        chance.shuffle(demos)
        return demos, summary

    def _truths(self) -> dict[str, str]:
        return {case.id: case.label for case in self._train if case.label and self._show_truth}

    def _worked_answers(self) -> dict[str, str]:
        truths, answers = self._truths(), self._good_answers
        return {key: answers[key] for key in truths if len(answers.get(key, "")) >= len(truths[key]) + _WORKING_CHARS}

    def _demos(self, outputs: Mapping[str, str]) -> dict[str, Demo]:
        # A patch is written as the agent file is.
        return {
            case.id: {"input": demo_input(case), "output": escape(output)}
            for case in self._train
            if (output := outputs.get(case.id)) and len(case.input + output) <= _LONGEST_DEMO_CHARS
        }


def _balanced(ordered: Sequence[Mapping[str, Any]], most: int) -> list[Demo]:
    by_output: dict[str, list[Demo]] = defaultdict(list)
    inputs: set[str] = set()
    for demo in ordered:
        if (key := digest(demo["input"])) not in inputs:
            inputs.add(key)
            by_output[demo["output"]].append(dict(demo))
    return [demo for demo in chain(*zip_longest(*by_output.values())) if demo][:most]
