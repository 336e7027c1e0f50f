"""Builds an 8-intent routing suite from Banking77: three case files and a first-draft agent.

    python benchmarks/banking77/suite.py DATA_DIR OUT_DIR --seed 0

DATA_DIR holds the published train.csv and test.csv (github.com/PolyAI-LDN/task-specific-datasets).
Train and validation cases are drawn from the first and test cases from the second, equally per intent.
"""

import argparse
import csv
import json
import random
from pathlib import Path

import yaml

CREDIT = (
    "Cases from Banking77 (CC BY 4.0): Casanueva, Temcinas, Gerz, Henderson and Vulic (2020), "
    '"Efficient Intent Detection with Dual Sentence Encoders", arXiv:2003.04807.'
)
MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
INTENTS = [
    "card_arrival",
    "lost_or_stolen_card",
    "exchange_rate",
    "cancel_transfer",
    "request_refund",
    "terminate_account",
    "change_pin",
    "transaction_charged_twice",
]
FIRST_DRAFT = (
    f"Classify the bank customer's message as one of these intents: {', '.join(INTENTS)}. Reply with the intent only."
)
TEMPERATURE = 0.0
MAX_TOKENS = 16
MAX_DEMOS = 16
CASES_PER_INTENT = {"train": 20, "validation": 12, "test": 20}


def build(data: Path, out: Path, seed: int) -> Path:
    """Write the suite into `out` and return its agent file."""
    rng = random.Random(seed)
    seen: set[str] = set()
    published_train = shuffled_texts(data / "train.csv", rng, seen)
    published_test = shuffled_texts(data / "test.csv", rng, seen)
    out.mkdir(parents=True, exist_ok=True)
    for split, count in CASES_PER_INTENT.items():
        pool = published_test if split == "test" else published_train
        drawn = [(pool[intent].pop(), intent) for intent in INTENTS for _ in range(count)]
        rng.shuffle(drawn)
        cases = [
            {"name": f"{split}-{number:03}", "input": text, "ground_truth": intent}
            for number, (text, intent) in enumerate(drawn, 1)
        ]
        (out / f"{split}.jsonl").write_text("".join(json.dumps(case) + "\n" for case in cases), "utf-8")
    agent = out / "agent.yaml"
    agent.write_text(f"# {CREDIT}\n" + yaml.safe_dump(first_draft_agent(seed), sort_keys=False), "utf-8")
    return agent


def read_cases(suite: Path, split: str) -> list[dict[str, str]]:
    return [json.loads(line) for line in (suite / f"{split}.jsonl").read_text("utf-8").splitlines()]


def shuffled_texts(path: Path, rng: random.Random, seen: set[str]) -> dict[str, list[str]]:
    """Each intent's texts, less any already `seen`, so that no text lands in two splits."""
    texts: dict[str, list[str]] = {intent: [] for intent in INTENTS}
    with path.open(newline="", encoding="utf-8") as file:
        for row in csv.DictReader(file):
            text = row["text"].strip()
            if row["category"] in texts and text.lower() not in seen:
                seen.add(text.lower())
                texts[row["category"]].append(text)
    for group in texts.values():
        rng.shuffle(group)
    return texts


def first_draft_agent(seed: int) -> dict[str, object]:
    return {
        "name": "banking77",
        "model": {"provider": "local", "name": MODEL, "temperature": TEMPERATURE, "max_tokens": MAX_TOKENS},
        "instructions": {"inline": FIRST_DRAFT},
        "response_format": {"type": "string", "enum": INTENTS},
        "evaluations": {
            "metrics": [{"type": "standard", "metric": "equality"}],
            "optimizer": {
                "loss": {"equality": 1.0},
                "axes": {"textual": [{"path": "instructions.inline", "max_chars": 1500}], "demos": {"max": MAX_DEMOS}},
                "split": {split: f"{split}.jsonl" for split in CASES_PER_INTENT},
                "seed": seed,
                "budget": {"max_calls": 600},
            },
        },
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    print(build(args.data, args.out, args.seed))
