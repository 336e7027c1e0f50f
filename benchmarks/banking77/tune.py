"""Runs `evaltune run` on the Banking77 suite, with SmolLM2-360M on Ray actors.

    uv run --extra local python benchmarks/banking77/tune.py DATA_DIR OUT_DIR --seeds 0 1 2

Where mipro.py has written its result into OUT_DIR, a seed gets no more calls than MIPROv2 made, and those
include evaltune's gate and test. What ships is then scored on the whole test file, as MIPROv2's result is.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from scoring import accuracy_on_test
from suite import MODEL, TEMPERATURE, build

import evaltune
from evaltune.models import local


def tune(data, out, seed):
    agent = build(data, out / f"suite-{seed}", seed)
    peer = out / f"mipro-{seed}.json"
    cap = ["--max-calls", str(json.loads(peer.read_text())["calls"])] if peer.exists() else []
    command = [sys.executable, "-m", "evaltune", "run", agent, "-o", out / "runs", "--json", *cap]
    summary = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    best = evaltune.load(out / "runs" / summary["run_id"] / "best.yaml")
    demos = [{"input": demo["input"], "output": demo["output"]} for demo in best.demos]
    with local.serve(MODEL, notify=lambda _: None) as server:
        accuracy = accuracy_on_test(
            server, agent.parent, instructions=best.instructions, demos=demos, temperature=TEMPERATURE
        )
    test = {key: summary["test"][key] for key in ("cases", "gain", "low", "high")}
    print(
        json.dumps(
            {"seed": seed, "verdict": summary["verdict"], "calls": summary["calls"], "accuracy": accuracy, "test": test}
        ),
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    arguments = parser.parse_args()
    for seed in arguments.seeds:
        tune(arguments.data, arguments.out, seed)
