"""The gepa package on a simulated world, with the same rewriter that evaltune gets."""

import random
from dataclasses import dataclass

import gepa

from benchmarks.simulated.world import TEXT, case_number


@dataclass
class Outcome:
    shipped: float
    calls: int


class _Quiet:
    def log(self, message):
        pass


class _Adapter:
    def __init__(self, world):
        self.world, self.calls = world, 0

    def evaluate(self, batch, candidate, capture_traces=False):
        score = self.world.scorer(candidate)
        scores = [score(case, self.calls + offset) for offset, case in enumerate(batch)]
        self.calls += len(batch)
        return gepa.EvaluationBatch(scores, scores, list(zip(batch, scores, strict=True)) if capture_traces else None)

    def make_reflective_dataset(self, candidate, eval_batch, components_to_update):
        worst_first = sorted(eval_batch.trajectories, key=lambda seen: seen[1])
        return {TEXT: [{"case": case} for case, score in worst_first if score < 1]}

    def propose_new_texts(self, candidate, reflective_dataset, components_to_update):
        self.calls += 1
        return {TEXT: self.world.rewrite(candidate[TEXT], [row["case"] for row in reflective_dataset[TEXT]])}


def optimize(world, max_calls, minibatch=None, validation=None):
    """By default half of the cases are its validation set, and the minibatch is the package's own."""
    cases = [case_number(row["input"]) for row in world.rows()]
    random.Random(world.seed).shuffle(cases)
    validation = validation or len(cases) // 2
    adapter = _Adapter(world)
    result = gepa.optimize(
        seed_candidate=dict(world.original),
        trainset=cases[validation:],
        valset=cases[:validation],
        adapter=adapter,
        reflection_minibatch_size=minibatch,
        stop_callbacks=lambda state: adapter.calls >= max_calls,
        logger=_Quiet(),
        seed=world.seed,
    )
    return Outcome(world.gain(result.best_candidate), adapter.calls)
