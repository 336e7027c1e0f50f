"""How many flipped labels a run lists, and how many sound ones it lists with them.

python -m benchmarks.suspect_labels [PROMPT_SCORES] [--runs 10]

Each run is a whole `optimize` with 5% of the labels flipped. The simulated classifier has 1,000 cases and 8 labels.
It confuses some labels until a setting mends that, slips at random, and is sure and wrong on some hard cases.
With the folder of CAPO's recorded scores, real prompts' results on its two-label tasks are replayed too.
"""

import argparse
import json
import random
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np

import evaltune
from tests.support.command import rows

CASES, LABELS, FLIPPED, CANDIDATES = 1000, 8, 0.05, 24


def simulated(dice: random.Random, hard: float, confusions: int) -> tuple[list[int], list[list[int]], int]:
    """The true labels, each candidate's answers, and the number of labels."""
    truths = [dice.randrange(LABELS) for _ in range(CASES)]
    lures = [(truth + dice.choice([1, 1, 2, 3])) % LABELS for truth in truths]
    # How often a candidate falls for the lure. Most cases are easy, and a few are near a boundary.
    risks = [1.0 if dice.random() < hard else dice.betavariate(0.25, 2.5) for _ in truths]
    confused = dice.sample(range(LABELS), confusions)
    answers = []
    for candidate in range(CANDIDATES):
        unknown = [label for label in confused if not candidate or dice.random() < 0.6]
        answers.append(
            [
                (truth + 1) % LABELS
                if truth in unknown and dice.random() < 0.8
                else lure
                if dice.random() < risk
                else truth
                for truth, lure, risk in zip(truths, lures, risks, strict=True)
            ]
        )
    return truths, answers, LABELS


def recorded(dice: random.Random, table: np.ndarray) -> tuple[list[int], list[list[int]], int]:
    """The recordings hold no labels. With two of them, a wrong answer is the other one."""
    truths = [dice.randrange(2) for _ in table.T]
    chosen = table[dice.sample(range(len(table)), min(CANDIDATES, len(table)))].astype(int)
    return truths, (np.array(truths) ^ (1 - chosen)).tolist(), 2


def one_run(dice: random.Random, truths: list[int], answers: list[list[int]], labels: int) -> Counter[str]:
    flipped = set(dice.sample(range(len(truths)), round(FLIPPED * len(truths))))
    written = [(t + dice.randrange(1, labels)) % labels if n in flipped else t for n, t in enumerate(truths)]
    asked: set[int] = set()

    def answer(input, config):
        asked.add(int(input))
        return f"label {answers[config.params['prompt']][int(input)]}"

    with tempfile.TemporaryDirectory() as output:
        result = evaltune.optimize(
            answer,
            cases=[{"name": str(n), "input": str(n), "expected": f"label {label}"} for n, label in enumerate(written)],
            metrics=["equality"],
            params={"prompt": 0},
            axes={"params.prompt": list(range(len(answers)))},
            max_calls=3 * len(truths),
            seed=dice.randrange(10**6),
            output_dir=output,
        )
        train = set(map(int, json.loads((result.folder / "splits.json").read_text())["train"]))
        path = result.folder / "suspect_labels.jsonl"
        listed = {int(row["name"]) for row in rows(path)} if path.exists() else set()
    met = train & asked
    return Counter(met=len(met & flipped), found=len(listed & flipped), listed=len(listed))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recorded", type=Path, nargs="?")
    parser.add_argument("--runs", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=100)
    arguments = parser.parse_args()
    worlds = {
        f"simulated, {hard:.0%} hard, {confusions} labels confused": partial(
            simulated, hard=hard, confusions=confusions
        )
        for hard, confusions in ((0.01, 0), (0.01, 2), (0.05, 2))
    }
    if arguments.recorded:
        pools = np.load(arguments.recorded / "pools.npz")
        tables = [pools[name] for name in pools if "copa" in name or "subj" in name]
        worlds["recorded"] = lambda dice: recorded(dice, dice.choice(tables))
    for name, world in worlds.items():
        total: Counter[str] = Counter()
        for dice in map(random.Random, range(arguments.first_seed, arguments.first_seed + arguments.runs)):
            total += one_run(dice, *world(dice))
        met, found, listed = (total[key] for key in ("met", "found", "listed"))
        print(f"{name}: {found} of {met} flipped cases are listed ({found / met:.0%}); ", end="")
        print(f"{listed - found} of {listed} listed cases are sound ({1 - found / max(1, listed):.0%})")


if __name__ == "__main__":
    main()
