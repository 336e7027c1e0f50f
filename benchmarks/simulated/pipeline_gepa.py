"""The gepa package on the simulated pipeline, through an adapter that gives it every step's input and reply."""

import random
from typing import NamedTuple

import gepa

from benchmarks.simulated import pipeline_app
from benchmarks.simulated.pipeline import PROPOSER, STEPS


class Settings(NamedTuple):
    minibatch: int
    validation: int
    # Whether a model call chooses the step to rewrite. The package's own way is each in turn.
    blames: bool


class _Adapter:
    propose_new_texts = None

    def __init__(self, ask):
        self._ask = ask

    def evaluate(self, batch, candidate, capture_traces=False):
        outputs, traces = zip(*(pipeline_app.run(row["input"], candidate, self._ask) for row in batch), strict=True)
        scores = [float(output == row["ground_truth"]) for output, row in zip(outputs, batch, strict=True)]
        return gepa.EvaluationBatch(list(outputs), scores, list(traces) if capture_traces else None)

    def make_reflective_dataset(self, candidate, eval_batch, components_to_update):
        return dict.fromkeys(components_to_update, self._failures(eval_batch.trajectories, eval_batch.scores))

    def reflect(self, prompt):
        return self._ask("", prompt, PROPOSER)[0]

    def blame(self, state, trajectories, subsample_scores, candidate_idx, candidate):
        examples = "".join(f"# Example {case}\n" for case in self._failures(trajectories, subsample_scores))
        return [self.reflect(f"Which step is to blame, of {', '.join(STEPS)}?\n{examples}")]

    def log(self, message):
        pass

    def _failures(self, traces, scores):
        """A step's input is the reply before it, so no text is sent twice. Cases that passed would only add cost."""
        return [
            {"Input": trace[STEPS[0]][0]}
            | {f"Reply of {name}": reply for name, (_, reply, _) in trace.items()}
            | {"Feedback": "Wrong answer. Expected: resolved"}
            for trace, score in zip(traces, scores, strict=True)
            if score < 1
        ]


def optimize(pipeline, settings, caps):
    """For each cap: the true gain of its best candidate, and the bill, as they were when the bill passed the cap."""
    rows, adapter, points = pipeline.rows(), _Adapter(pipeline.ask), []
    random.Random(pipeline.seed).shuffle(rows)

    def stop(state):
        scores = state.program_full_scores_val_set
        best = state.program_candidates[scores.index(max(scores))]
        points.extend((pipeline.gain(best), pipeline.usd) for cap in caps[len(points) :] if pipeline.usd >= cap)
        return len(points) == len(caps)

    gepa.optimize(
        seed_candidate=dict(pipeline_app.PROMPTS),
        trainset=rows[settings.validation :],
        valset=rows[: settings.validation],
        adapter=adapter,
        reflection_lm=adapter.reflect,
        reflection_minibatch_size=settings.minibatch,
        module_selector=adapter.blame if settings.blames else "round_robin",
        cache_evaluation=True,
        stop_callbacks=stop,
        logger=adapter,
        seed=pipeline.seed,
    )
    return points
