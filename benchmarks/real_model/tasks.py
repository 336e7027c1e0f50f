"""Two classification tasks, each cut into cases to develop on, to search on, and to measure the truth on.

TREC: Li and Roth (2002), "Learning Question Classifiers", as trec/questions.csv with the columns question and label.
Banking77 (CC BY 4.0): Casanueva, Temcinas, Gerz, Henderson and Vulic (2020), "Efficient Intent Detection with Dual
Sentence Encoders", as the published banking77/train.csv. Its ten intents with "transfer" in their name are used.
"""

import csv
import random
from dataclasses import dataclass

HELD_OUT, TRAIN, VALIDATION = 200, 250, 150
# Seeds from here on draw from cases that no reported run sees.
FIRST_DEVELOPMENT_SEED = 100
_SOURCES = {
    "trec": ("trec/questions.csv", "", "Classify the question by the type of its answer, as one of these labels"),
    "banking": ("banking77/train.csv", "transfer", "Classify the bank customer's message as one of these labels"),
}
TASKS = tuple(_SOURCES)


@dataclass(frozen=True)
class Task:
    name: str
    seed: int
    labels: list[str]
    first_draft: str
    # Each case is (input, label).
    train: list[tuple[str, str]]
    validation: list[tuple[str, str]]
    held_out: list[tuple[str, str]]


def load(data, name, seed):
    """Seeds share their held-out cases, and divide the others between train and validation in their own way."""
    file, word, request = _SOURCES[name]
    with (data / file).open(newline="", encoding="utf-8") as lines:
        _, *rows = csv.reader(lines)
    cases = list({text.strip(): label for text, label in rows if word in label}.items())
    labels = sorted({label for _, label in cases})
    random.Random(0).shuffle(cases)
    size = HELD_OUT + TRAIN + VALIDATION
    cases = cases[size : 2 * size] if seed >= FIRST_DEVELOPMENT_SEED else cases[:size]
    held_out, pool = cases[:HELD_OUT], cases[HELD_OUT:]
    random.Random(seed).shuffle(pool)
    first_draft = f"{request}: {', '.join(labels)}. Reply with the label only."
    return Task(name, seed, labels, first_draft, pool[:TRAIN], pool[TRAIN:], held_out)
