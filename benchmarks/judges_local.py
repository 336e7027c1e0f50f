"""What `calibrate` finds in a small real model.

    python -m benchmarks.judges_local XQUAD_EN_JSON [--model HuggingFaceTB/SmolLM2-135M-Instruct]

The cases are XQuAD questions (Artetxe, Ruder and Yogatama, 2019; CC BY-SA 4.0). The agent looks up the
data set's own answer. A label passes for that answer, and fails for the answer to another article's question.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import evaltune

CASES, LABELLED_CASES = 24, 6


def read_cases(path: Path) -> list[dict[str, Any]]:
    """One question from the shortest paragraph of each article."""
    cases = []
    for article in json.loads(path.read_text())["data"][:CASES]:
        paragraph = min(article["paragraphs"], key=lambda paragraph: len(paragraph["context"]))
        question = paragraph["qas"][0]
        truth, passages = question["answers"][0]["text"], [paragraph["context"]]
        cases.append({"input": question["question"], "ground_truth": truth, "retrieval_context": passages})
    return cases


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("xquad", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--answers", type=int, default=8, help="for each metric")
    parser.add_argument("--metric", choices=["correct", "faithfulness"], help="default: both")
    arguments = parser.parse_args()
    cases = read_cases(arguments.xquad)
    answers = {case["input"]: f"The answer is {case['ground_truth']}." for case in cases}
    labels = [
        {"input": case["input"], "answer": answers[source["input"]], "score": score}
        for case, other in zip(cases[:LABELLED_CASES], cases[LABELLED_CASES:], strict=False)
        for source, score in ((case, "pass"), (other, "fail"))
    ]
    correct = {
        "type": "geval",
        "name": "correct",
        "criteria": "The answer agrees with the expected answer.",
        "evaluation_params": ["input", "actual_output", "expected_output"],
    }
    metrics = {"correct": correct, "faithfulness": {"type": "rag", "metric_type": "faithfulness"}}
    chosen = [arguments.metric] if arguments.metric else list(metrics)
    agent = {
        "name": "lookup",
        "target": {"python": lambda question: answers[question]},
        "test_cases": cases,
        "evaluations": {
            "model": {"provider": "local", "name": arguments.model},
            "metrics": [metrics[name] for name in chosen],
            "calibration": {
                "cases": arguments.answers,
                "labels": {name: labels for name in chosen if name == "correct"},
            },
        },
    }
    with tempfile.TemporaryDirectory() as folder:
        print(evaltune.calibrate(agent, workers=0, output_dir=folder, progress="plain"))


if __name__ == "__main__":
    main()
