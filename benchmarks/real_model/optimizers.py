"""Both optimizers on one task. Each gives the instructions that it would hand over."""

import json
import tempfile
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import yaml

import evaltune
from benchmarks.real_model.server import ANSWER_TOKENS, CONTEXT_TOKENS, MODEL
from evaltune.models import local

TEXT = "instructions.inline"
# With its defaults, GEPA would spend a small budget on a few passes over validation.
GEPA_MINIBATCH, GEPA_VALIDATION = 10, 50
# A new candidate takes two minibatches, a reflection and a pass over validation.
GEPA_STEP = 2 * GEPA_MINIBATCH + 1 + GEPA_VALIDATION
_REFLECTION = {"temperature": 0.7, "max_tokens": 1000}


def run_evaltune(task, client, max_calls, runs):
    """The whole product under `provider: local`, with only the server replaced by the shared one."""
    splits = {"train": task.train, "validation": task.validation, "test": task.held_out}
    search = {
        "axes": {"textual": [{"path": TEXT}]},
        "split": {split: f"{split}.jsonl" for split in splits},
        "seed": task.seed,
        "budget": {"max_calls": max_calls},
    }
    agent = {
        "name": task.name,
        "model": {"provider": "local", "name": MODEL, "temperature": 0, "max_tokens": ANSWER_TOKENS},
        "instructions": {"inline": task.first_draft},
        "response_format": {"type": "string", "enum": task.labels},
        "execution": {"llm_timeout": 7200},
        "evaluations": {"metrics": [{"type": "standard", "metric": "equality"}], "optimizer": search},
    }
    runs.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix=f"{task.name}-{task.seed}-{max_calls}-", dir=runs))
    for split, cases in splits.items():
        rows = (json.dumps({"input": text, "ground_truth": label}) + "\n" for text, label in cases)
        (folder / f"{split}.jsonl").write_text("".join(rows))
    (folder / "agent.yaml").write_text(yaml.safe_dump(agent))
    server = local.LocalServer(client.base_url, "none", 1, CONTEXT_TOKENS)
    with mock.patch.object(local, "serve", lambda *_, **__: nullcontext(server)):
        result = evaltune.optimize(folder / "agent.yaml", workers=0, output_dir=folder / "runs")
    return {
        "calls": result.summary["calls"],
        "shipped": result.summary["patch"].get(TEXT, task.first_draft),
        "lead": (result.summary["candidate_patch"] or result.summary["patch"]).get(TEXT, task.first_draft),
    }


def run_gepa(task, client, max_calls, record):
    """Its own adapter and prompt. `record` gets the calls so far and its best instructions, after each iteration.

    As in evaltune, an answer that it has had before costs no call.
    """
    import gepa
    from gepa.adapters.default_adapter.default_adapter import EvaluationResult

    asked, reflections = set(), []

    def answer(messages):
        request = tuple(message["content"] for message in messages)
        asked.add(request)
        return client.answer(*request)

    def grade(case, given):
        right = given == case["answer"]
        verdict = "correct" if right else "incorrect"
        return EvaluationResult(right * 1.0, f"The response is {verdict}. The correct answer is '{case['answer']}'.")

    def reflect(prompt):
        reflections.append(prompt)
        return client.chat([{"role": "user", "content": prompt}], **_REFLECTION)

    def is_spent(state):
        scores, calls = state.program_full_scores_val_set, len(asked) + len(reflections)
        record(calls, state.program_candidates[scores.index(max(scores))]["instructions"])
        return calls + GEPA_STEP > max_calls

    def rows(cases):
        return [{"input": text, "answer": label, "additional_context": {}} for text, label in cases]

    gepa.optimize(
        seed_candidate={"instructions": task.first_draft},
        trainset=rows(task.train + task.validation[GEPA_VALIDATION:]),
        valset=rows(task.validation[:GEPA_VALIDATION]),
        task_lm=answer,
        evaluator=grade,
        reflection_lm=reflect,
        reflection_minibatch_size=GEPA_MINIBATCH,
        stop_callbacks=is_spent,
        logger=SimpleNamespace(log=lambda message: None),
        seed=task.seed,
    )
