"""How a Python target that takes 50 ms of CPU scales from one Ray worker to two.

python -m benchmarks.python_target
"""

import statistics
import tempfile
import time
from pathlib import Path

import yaml

import evaltune

CASES, ROUNDS = 160, 3
AGENT = """
import time

def answer(input, config):
    end = time.thread_time() + 0.05
    while time.thread_time() < end:
        pass
    return "yes"
"""


def calls_per_second(folder: Path, workers: int) -> float:
    """From the first call's start to the last one's end, which leaves out Ray's start."""
    spans: list[tuple[float, float]] = []

    def note(event) -> None:
        if event.name == "call":
            spans.append((event.data["outcome"].started, time.time()))

    evaltune.evaluate(folder / "agent.yaml", workers=workers, output_dir=folder / "results", on_event=note)
    return len(spans) / (spans[-1][1] - min(spans)[0])


def main() -> None:
    agent = {
        "name": "busy",
        "target": {"python": "app.py:answer"},
        "test_cases": [{"input": f"case {number}", "ground_truth": "yes"} for number in range(CASES)],
        "evaluations": {"metrics": [{"type": "standard", "metric": "equality"}]},
    }
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "app.py").write_text(AGENT)
        (folder / "agent.yaml").write_text(yaml.safe_dump(agent))
        rates = [(calls_per_second(folder, 1), calls_per_second(folder, 2)) for _ in range(ROUNDS)]
    for one, two in rates:
        print(f"1 worker: {one:.1f} calls/s   2 workers: {two:.1f} calls/s")
    gains = [two / one for one, two in rates]
    print(f"Speed-up {statistics.median(gains):.2f}x ({min(gains):.2f} to {max(gains):.2f}, {ROUNDS} rounds)")


if __name__ == "__main__":
    main()
