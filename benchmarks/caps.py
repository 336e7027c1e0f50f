"""Randomized runs under a cap, with 64 calls in flight, kills and retries, against the server's own bill.

python -m benchmarks.caps [--runs 200]
"""

import argparse
import json
import multiprocessing
import random
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import evaltune
from tests.support.command import run_folders
from tests.support.metered import Meter
from tests.support.router import agent, write_project
from tests.support.server import ModelServer

# About what a call of this agent takes, in each unit.
_PER_CALL = {"max_calls": 1, "max_tokens": 110, "max_usd": 0.00025}
# Each process is forked from one that has imported these.
_IMPORTS = [
    *("tests.support.metered", "evaltune.run.api", "evaltune.models.clients.anthropic", "anthropic.resources.beta"),
    *("anthropic._vendor.httpx_aiohttp"),
    *("genai_prices.data", "scipy.stats", "jinja2", "httpcore2"),
]


class Result(NamedTuple):
    cap: str
    # The server's bill, as a share of the cap.
    used: float
    kills: int
    troubled: bool
    # The summary's dollars less the server's.
    overstated: float
    summary: dict


def _work(path: Path) -> None:
    evaltune.optimize(path, workers=0, output_dir=path.parent / "out")


def one_run(seed: int, calls: tuple[int, int] = (150, 700)) -> Result:
    dice = random.Random(seed)
    cap, size = dice.choice(sorted(_PER_CALL)), dice.randint(*calls)
    limit, disturbed = size * _PER_CALL[cap], seed % 4 > 0
    meter = Meter(trouble=dice.choice([0, 0.05, 0.2]) * disturbed, delay=0.02, seed=seed)
    kill_at = sorted(dice.sample(range(1, size), dice.randint(1, 3) * disturbed))
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(_IMPORTS)
    with ModelServer(meter) as server, tempfile.TemporaryDirectory() as folder:
        top = {"execution": {"parallel_test_cases": 64}}
        path = write_project(Path(folder), agent(server.url, top=top, seed=seed, budget={cap: limit}), 600)
        kills = 0
        while True:
            process = processes.Process(target=_work, args=(path,))
            process.start()
            while process.is_alive() and not (kill_at and len(server.requests) >= kill_at[0]):
                time.sleep(0.01)
            process.kill()
            process.join()
            if process.exitcode >= 0:
                break
            kills, kill_at = kills + 1, kill_at[1:]
        assert process.exitcode == 0, f"seed {seed} failed"
        summary = json.loads((run_folders(Path(folder, "out"))[0] / "summary.json").read_text())
    overstated = summary["usd"] - meter.bill["max_usd"]
    return Result(cap, meter.bill[cap] / limit, kills, meter.trouble > 0, overstated, summary)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(one_run, range(parser.parse_args().runs)))
    calm = [result for result in results if not (result.kills or result.troubled)]
    print(f"{len(results)} runs, {sum(result.kills for result in results)} kills")
    print(f"over the cap: {sum(result.used > 1 + 1e-9 for result in results)}")
    print(f"most used: {max(result.used for result in results):.2%}")
    print(f"reported less than was billed: {sum(result.overstated < -1e-9 for result in results)}")
    print(f"largest error in {len(calm)} undisturbed runs: ${max(abs(r.overstated) for r in calm):.2g}")
    moved = [result.summary for result in results if result.summary["verdict"] != "unchanged"]
    print(f"leads that reached the gate: {sum(bool(s['validation']) for s in moved)} of {len(moved)}")
    ended = [result for result in calm if result.summary["stop_reason"] == result.cap]
    # Only a lead needs the third that is set aside for the gate and the test.
    groups = {cap: [r for r in ended if r.cap == cap and r.summary["accepted"]] for cap in sorted(_PER_CALL)}
    groups["any cap, with no lead"] = [result for result in ended if not result.summary["accepted"]]
    for name, group in groups.items():
        if used := [result.used for result in group]:
            print(
                f"{name}: {len(used)} undisturbed runs ended by it and used {statistics.mean(used):.1%} "
                f"(least {min(used):.1%}; {sum(share < 0.85 for share in used)} under 85%)"
            )


if __name__ == "__main__":
    main()
