"""What recording adds to each model call of the user's program, as the program sees it.

python -m benchmarks.proxy_overhead [--workers 0]

One program makes calls one after another to a server that answers at once, with `record` on and off in turn.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

import evaltune
from tests.support.own_code import project
from tests.support.providers import KEY, ProviderServer

CASES, CALLS, ROUNDS = 4, 150, 3
PROGRAM = """
import json, time, openai
client = openai.OpenAI(base_url="{url}", api_key="{key}")

def answer(question):
    seconds = []
    for number in range({calls}):
        messages = [dict(role="system", content="Be brief. " * 150), dict(role="user", content=question + str(number))]
        began = time.perf_counter()
        client.chat.completions.create(model="gpt-4o-mini", messages=messages, max_tokens=100)
        seconds.append(time.perf_counter() - began)
    print(json.dumps(seconds[10:]), file=open("times.jsonl", "a"))
    return "yes"
"""


def milliseconds(server: ProviderServer, workers: int, *, record: bool) -> float:
    """The median call, as the program sees it."""
    with tempfile.TemporaryDirectory() as name:
        path = project(
            PROGRAM.format(url=server.endpoint("openai"), key=KEY, calls=CALLS),
            folder=name,
            cases=CASES,
            target={"record": record} if record else {"record": False, "cost_max": 1},
            steps={"only": {"instructions": "Be brief. " * 150}} if record else {},
            execution={"parallel_test_cases": 1},
        )
        evaltune.evaluate(path, workers=workers, output_dir=Path(name, "out"), max_usd=100)
        lines = Path(name, "times.jsonl").read_text().splitlines()
        return 1000 * statistics.median(seconds for line in lines for seconds in json.loads(line))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=0)
    workers = parser.parse_args().workers
    with ProviderServer(lambda _: "A short answer. " * 10) as server:
        rounds = [[milliseconds(server, workers, record=record) for record in (False, True)] for _ in range(ROUNDS)]
    for direct, recorded in rounds:
        print(f"direct {direct:.2f} ms   recorded {recorded:.2f} ms")
    added = sorted(recorded - direct for direct, recorded in rounds)
    print(f"Recording adds {statistics.median(added):.2f} ms a call ({added[0]:.2f} to {added[-1]:.2f}).")


if __name__ == "__main__":
    main()
