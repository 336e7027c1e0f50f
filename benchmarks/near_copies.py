"""Whether near-copies are found, whether real suites keep their cases apart, and what that costs at load.

python -m benchmarks.near_copies DATA [kept] [found] [load] [--cases 1000000] [--against PYTHON]

DATA holds banking77, gsm8k, xquad, trec and facility. PYTHON is the interpreter of another installation to time.
"""

import argparse
import csv
import json
import random
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks.simulated.figures import table
from evaltune.spec.case_files.rows import parse_cases
from evaltune.spec.files import MAX_FILE_BYTES
from evaltune.spec.splits import clustered
from tests.support.variants import CHANGES

LOAD = """
import resource, sys, time
from pathlib import Path
import evaltune.run.project
from evaltune.spec.agent_file import AgentFile
from evaltune.spec.suite import Suite
file = AgentFile.read(Path("agent.yaml"))
start = time.process_time()
cases = Suite.of(file).cases
seconds = time.process_time() - start
print(seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20, len({case.group for case in cases}))
"""
AGENT = """
name: load
model: {provider: ollama, name: none}
instructions: {inline: Answer.}
test_cases_file: cases.jsonl
evaluations: {metrics: [{type: standard, metric: equality}]}
"""


def suites(data):
    """Each as pairs of an input and its expected answer."""

    def rows(name):
        with (data / name).open(newline="") as file:
            return [tuple(row) for row in csv.reader(file)][1:]

    sums = [json.loads(line) for line in (data / "gsm8k/test.jsonl").read_text().splitlines()]
    articles = json.loads((data / "xquad/xquad.en.json").read_text())["data"]
    asked = [
        (paragraph["context"], question["question"], question["answers"][0]["text"])
        for article in articles
        for paragraph in article["paragraphs"]
        for question in paragraph["qas"]
    ]
    emails = json.loads((data / "facility/dataset.json").read_text())
    return {
        "Banking77, test": rows("banking77/test.csv"),
        "Banking77, all": rows("banking77/train.csv") + rows("banking77/test.csv"),
        "GSM8K": [(row["question"], row["answer"].split("#### ")[1]) for row in sums],
        "XQuAD": [(question, answer) for _, question, answer in asked],
        "XQuAD with paragraphs": [(f"{passage}\n\n{question}", answer) for passage, question, answer in asked],
        "TREC": rows("trec/questions.csv"),
        "facility": [(row["fields"]["input"], row["answer"]) for row in emails],
    }


def clusters(pairs):
    rows = [{"input": text, "ground_truth": answer} for text, answer in pairs]
    return [case.group for case in clustered(parse_cases(rows, "benchmark", base=Path()))]


def kept(real):
    rows = []
    for name, pairs in real.items():
        row = [name, f"{len(pairs):,}"]
        for version in (pairs, [(text, None) for text, _ in pairs]):
            sizes = list(Counter(clusters(version)).values())
            row += [f"{sizes.count(1) / len(pairs):.1%}", max(sizes)]
        rows.append(row)
    table(["suite", "cases", "on their own", "largest cluster", "with no expected answers", "largest cluster"], rows)


def found(real):
    """The share of variants that are in their question's largest cluster, with 30 questions in 10 variants."""
    names, rows = ["Banking77, test", "GSM8K", "XQuAD", "TREC", "facility"], []
    for change, vary in CHANGES.items():
        rows.append([change])
        for name in names:
            together = 0
            for seed in range(5):
                chance = random.Random(seed)
                questions = chance.sample(real[name], 30)
                groups = clusters([(vary(text, chance), answer) for text, answer in questions for _ in range(10)])
                together += sum(max(Counter(groups[at : at + 10]).values()) for at in range(0, 300, 10))
            rows[-1].append(f"{together / 1500:.0%}")
    table(["variants differ by", *names], rows)


def large_suites(real, count):
    chance = random.Random(0)

    def spliced(name):
        """New texts, each from thirds of three real ones."""
        texts = [(text.split(), answer) for text, answer in real[name]]
        while True:
            (first, answer), (second, _), (third, _) = chance.choices(texts, k=3)
            middle = second[len(second) // 3 : -len(second) // 3]
            yield " ".join(first[: len(first) // 3 + 1] + middle + third[-len(third) // 3 :]), answer

    def copies(name, change):
        for text, answer in spliced(name):
            yield from ((CHANGES[change](text, chance), answer) for _ in range(10))

    return {
        "distinct, short": spliced("Banking77, all"),
        "distinct, long": spliced("GSM8K"),
        "templated": ((f"Ticket <{n}> is about topic{'abcdef'[n % 6]}.", "abcdef"[n % 6]) for n in range(count)),
        "copies by number": copies("Banking77, all", "an order number"),
        "copies by typo": copies("Banking77, all", "a typo"),
        "copies by typo, long": copies("GSM8K", "a typo"),
    }


def load(real, count, pythons, wanted):
    rows = []
    for name, pairs in large_suites(real, count).items():
        if wanted and name not in wanted:
            continue
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "agent.yaml").write_text(AGENT)
            with Path(folder, "cases.jsonl").open("w") as file:
                written = size = 0
                for text, answer in pairs:
                    size += file.write(json.dumps({"input": text, "ground_truth": answer}) + "\n")
                    written += 1
                    if written == count or size > 0.99 * MAX_FILE_BYTES:
                        break
            rows.append([name, f"{written:,}"])
            for python in pythons:
                seconds, memory, units = subprocess.check_output([python, "-c", LOAD], cwd=folder).split()
                rows[-1].append(f"{float(seconds):.1f} s, {float(memory):.1f} GB, {int(units):,} clusters")
    table(["suite", "cases", *["CPU and peak memory", "the other installation"][: len(pythons)]], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", default=["kept", "found", "load"])
    parser.add_argument("--cases", type=int, default=1_000_000)
    parser.add_argument("--against")
    parser.add_argument("--suites", nargs="+", help="only these rows of the load table")
    arguments = parser.parse_args()
    real = suites(arguments.data)
    if "kept" in arguments.parts:
        kept(real)
    if "found" in arguments.parts:
        found(real)
    if "load" in arguments.parts:
        load(real, arguments.cases, [sys.executable, *filter(None, [arguments.against])], arguments.suites)


if __name__ == "__main__":
    main()
