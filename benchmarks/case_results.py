"""How long the page of `eval` takes to open and to search in Chromium, and how fast each case format is read.

    python -m benchmarks.case_results [--cases 10000] [--screenshot FILE]

The agent is a function that gets one field wrong on every seventh invoice.
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from pathlib import Path

import pandas as pd

import evaltune
from benchmarks.report import OPENINGS, PAINTED
from evaltune.spec.case_files.reading import read_cases
from tests.support.invoices import invoice
from tests.support.programs import chromium

COLUMNS = {"input": {"number": "inputs.number", "text": "inputs.text"}, "ground_truth": "outputs"}
WORDS = [f"{stem}{end}" for stem in ("pay", "ship", "bill", "tax", "net", "due") for end in range(200)]


def row(number: int) -> dict:
    text = " ".join(random.Random(number).choices(WORDS, k=120))
    return {"inputs": {"number": number, "text": text}, "outputs": invoice(number), "tags": [f"shop {number % 5}"]}


def answer(number, text):
    steps = [{"name": "read", "found": text[:200]}]
    return {"output": invoice(int(number)) | ({} if int(number) % 7 else {"date": "March"}), "steps": steps}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=10_000)
    parser.add_argument("--screenshot", type=Path)
    arguments = parser.parse_args()
    rows = [row(number) for number in range(arguments.cases)]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "cases.jsonl").write_text("\n".join(map(json.dumps, rows)))
        pd.DataFrame(rows).to_parquet(Path(folder, "cases.parquet"))
        for path in sorted(Path(folder).iterdir()):
            started = time.perf_counter()
            read_cases(path, columns=COLUMNS)
            print(f"{path.name} is read in {time.perf_counter() - started:.2f} s")
        started = time.perf_counter()
        result = evaltune.evaluate(answer, cases=rows, columns=COLUMNS, metrics=["json_fields"], output_dir=folder)
        print(f"eval takes {time.perf_counter() - started:.1f} s")
        path, opened, searched = result.folder / "report.html", [], []
        with chromium() as browser:
            for _ in range(OPENINGS):
                page = browser.new_page(viewport={"width": 1000, "height": 1300})
                page.goto(path.as_uri())
                opened.append(page.evaluate(PAINTED) / 1000)
                if arguments.screenshot:
                    page.screenshot(path=arguments.screenshot)
                started = time.perf_counter()
                page.fill("#search", "vendor 7007")
                page.evaluate(PAINTED)
                searched.append(time.perf_counter() - started)
                page.close()
        print(
            f"The page has {path.stat().st_size / 1e6:.1f} MB, opens in {statistics.median(opened):.2f} s "
            f"({min(opened):.2f} to {max(opened):.2f}), and is searched in {statistics.median(searched):.2f} s"
        )


if __name__ == "__main__":
    main()
