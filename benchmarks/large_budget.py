"""A simulated suite of 50,000 judged cases at $0.004 a call, under a cap of $200 and then of $300.

python -m benchmarks.large_budget [--cases 50000] [--max-usd 200]
"""

import argparse
import json
import tempfile
from collections import Counter
from pathlib import Path

import evaltune
from tests.support import judges
from tests.support.metered import learner
from tests.support.router import chance, write_project
from tests.support.server import ModelServer, Say

USD_PER_CALL, _OUTPUT_TOKENS = 0.004, 50
# Each step in the instructions, up to the last that helps, adds half a point out of ten on average.
_STEP, _HELPFUL_STEPS = 0.5, 6


class Provider:
    def __init__(self) -> None:
        self.asked: Counter[int] = Counter()
        self._judge = judges.Judge(noise=0.3)

    def __call__(self, request):
        self.asked[hash(request.key)] += 1
        return Say(self._answer(request), usage=(len(request.text) // 4, 0, 0, _OUTPUT_TOKENS))

    def _answer(self, request) -> str:
        if request.model == judges.JUDGE:
            return json.dumps(self._judge(request))
        if request.role != "agent":
            return learner(request)
        steps = min(_HELPFUL_STEPS, request.system.count("Step."))
        quality = 2 + _STEP * steps + 3 * chance(request.input) + 2 * chance(request.input, request.system)
        return f"About {request.input}, here is what I can tell you. [quality {quality:.1f}]"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=50_000)
    parser.add_argument("--max-usd", type=float, default=200)
    arguments = parser.parse_args()
    with ModelServer() as server, tempfile.TemporaryDirectory() as folder:
        price = {"input": 0, "output": 1e6 * USD_PER_CALL / _OUTPUT_TOKENS}
        agent = judges.agent(
            server.url,
            rivals=(),
            axes={"textual": [{"path": "instructions.inline"}]},
            budget={"prices": dict.fromkeys(("claude-haiku-4-5", judges.JUDGE), price)},
        )
        del agent["test_cases"]
        agent |= {"test_cases_file": "cases.jsonl", "execution": {"parallel_test_cases": 64}}
        path = write_project(Path(folder), agent, judges.questions(arguments.cases))
        earlier: Counter[int] = Counter()
        for cap in (arguments.max_usd, 1.5 * arguments.max_usd):
            server.handler, server.requests = (provider := Provider()), []
            result = evaltune.optimize(path, workers=0, max_usd=cap, output_dir=Path(folder, "out"))
            billed, again = provider.asked.total() * USD_PER_CALL, (provider.asked & earlier).total()
            print(f"Cap ${cap:g}: the server billed ${billed:.2f}; {again} requests were the earlier run's.")
            print(result, flush=True)
            earlier = provider.asked


if __name__ == "__main__":
    main()
