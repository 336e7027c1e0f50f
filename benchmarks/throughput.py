"""`evaltune eval` against a loopback server: beside a bare SDK loop and Inspect AI, at scale, and throttled.

    python -m benchmarks.throughput [rate] [scale] [throttled] [--inspect PYTHON] [--cases N]

PYTHON is the interpreter of an environment that has inspect-ai and anthropic.
"""

import argparse
import asyncio
import json
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import psutil
from aiohttp import web

from benchmarks.simulated.figures import table
from tests.support.command import EVALTUNE

MODEL, IN_FLIGHT = "claude-haiku-4-5", 128
ANSWER = json.dumps(
    {"id": "m", "type": "message", "role": "assistant", "model": MODEL, "stop_reason": "end_turn"}
    | {"content": [{"type": "text", "text": "yes"}], "usage": {"input_tokens": 30, "output_tokens": 1}}
)
BARE_LOOP = f"""
import asyncio, sys, anthropic

async def main(numbers):
    client = anthropic.AsyncAnthropic(http_client=anthropic.DefaultAioHttpClient())
    async def work():
        for number in numbers:
            message = {{"role": "user", "content": f"case {{number}}"}}
            await client.messages.create(model="{MODEL}", max_tokens=16, system="Say yes.", messages=[message])
    await asyncio.gather(*(work() for _ in range({IN_FLIGHT})))
    await client.close()

asyncio.run(main(iter(range(int(sys.argv[1])))))
"""
INSPECT = f"""
import sys
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.scorer import exact
from inspect_ai.solver import generate, system_message

samples = [Sample(input=f"case {{number}}", target="yes") for number in range(int(sys.argv[1]))]
task = Task(dataset=samples, solver=[system_message("Say yes."), generate()], scorer=exact())
[log] = eval(task, model="anthropic/{MODEL}", max_connections={IN_FLIGHT}, max_tokens=16, display="none")
assert log.status == "success", log.error
"""


def serve(listener, delay, per_second):
    answered, refused, bucket = [], [], [per_second, time.monotonic()]

    async def message(request):
        await request.read()
        if per_second:
            now = time.monotonic()
            bucket[:] = min(per_second, bucket[0] + (now - bucket[1]) * per_second), now
            if bucket[0] < 1:
                refused.append(now)
                return web.json_response({"error": {"type": "rate_limit_error"}}, status=429)
            bucket[0] -= 1
        await asyncio.sleep(delay)
        answered.append(time.monotonic())
        return web.Response(text=ANSWER, content_type="application/json")

    async def tally(_):
        middle = answered[len(answered) // 5 : len(answered) * 4 // 5]
        steady = (len(middle) - 1) / (middle[-1] - middle[0]) if len(middle) > 1 else 0
        span = answered[-1] - answered[0] if answered else 0
        return web.json_response({"answered": len(answered), "refused": len(refused), "steady": steady, "span": span})

    app = web.Application()
    app.add_routes([web.post("/v1/messages", message), web.get("/tally", tally)])
    web.run_app(app, sock=listener, access_log=None, print=None, backlog=1024)


class Bench:
    def __init__(self, folder, url):
        self.folder, self.url = folder, url
        self.environment = os.environ | {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": "none"}

    def tally(self):
        with urllib.request.urlopen(f"{self.url}/tally") as reply:
            return json.load(reply)

    def eval_command(self, cases, *flags):
        rows = (json.dumps({"input": f"case {number}", "ground_truth": "yes"}) for number in range(cases))
        (self.folder / "cases.jsonl").write_text("\n".join(rows))
        agent = {
            "name": "yes",
            "model": {"provider": "anthropic", "name": MODEL, "max_tokens": 16},
            "instructions": {"inline": "Say yes."},
            "test_cases_file": "cases.jsonl",
            "execution": {"parallel_test_cases": IN_FLIGHT},
            "evaluations": {"metrics": [{"type": "standard", "metric": "equality"}]},
        }
        (self.folder / "agent.yaml").write_text(json.dumps(agent))
        return [EVALTUNE, "eval", "--quiet", *flags]

    def run(self, command, kill_after=None):
        """Wall seconds, and the CPU seconds and peak memory of the command's own process."""
        started, cpu, memory = time.perf_counter(), 0.0, 0
        with psutil.Popen(command, cwd=self.folder, env=self.environment, stdout=subprocess.DEVNULL) as process:
            while process.status() != psutil.STATUS_ZOMBIE:
                cpu, memory = sum(process.cpu_times()[:2]), max(memory, process.memory_info().rss)
                if kill_after and self.tally()["answered"] >= kill_after:
                    process.kill()
                time.sleep(0.25 if kill_after else 0.05)
        assert process.returncode == (-signal.SIGKILL if kill_after else 0)
        return {"seconds": time.perf_counter() - started, "cpu": cpu, "memory": memory} | self.tally()


@contextmanager
def bench(delay, per_second=0):
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener, tempfile.TemporaryDirectory() as folder:
        server = multiprocessing.Process(target=serve, args=(listener, delay, per_second))
        server.start()
        try:
            yield Bench(Path(folder), f"http://127.0.0.1:{listener.getsockname()[1]}")
        finally:
            server.kill()


def rate(inspect_python, cases):
    clients = {
        "bare SDK loop": lambda _: [sys.executable, "-c", BARE_LOOP, str(cases)],
        "evaltune, on Ray": lambda b: b.eval_command(cases),
        "evaltune, --workers 0": lambda b: b.eval_command(cases, "--workers", "0"),
    }
    if inspect_python:
        clients["Inspect AI"] = lambda _: [inspect_python, "-c", INSPECT, str(cases)]
    rows = []
    for name, command in clients.items():
        with bench(0.25) as b:
            r = b.run(command(b))
        rates = (f"{r['steady']:.0f}", f"{r['answered'] / r['seconds']:.0f}", f"{1000 * r['cpu'] / r['answered']:.2f}")
        rows.append([name, f"{r['answered']:,}", *rates])
    table(["client", "cases", "steady calls/s", "with start-up", "its own CPU, ms a call"], rows)


def scale():
    rows = []
    for cases in (10_000, 100_000):
        with bench(0.0) as b:
            r = b.run(b.eval_command(cases))
        figures = (
            f"{r['seconds']:.1f}",
            f"{r['steady']:.0f}",
            f"{1000 * r['cpu'] / cases:.2f}",
            f"{r['memory'] / 1e6:.0f}",
        )
        rows.append([f"{cases:,}", *figures])
    table(["cases", "seconds", "steady calls/s", "driver CPU, ms a call", "driver MB"], rows)
    with bench(0.0) as b:
        command = b.eval_command(100_000)
        killed = b.run(command, kill_after=97_000)
        r = b.run(command)
    again = r["answered"] - 100_000
    print(f"Killed at {killed['answered']:,} of 100,000: done in {r['seconds']:.1f} s, {again} calls paid again.\n")


def throttled():
    with bench(0.25, per_second=50) as b:
        r = b.run(b.eval_command(2000, "--workers", "4"))
    refused = r["refused"] / (r["answered"] + r["refused"])
    print(
        f"An unstated 50/s, 4 actors, 2,000 cases: {r['steady'] / 50:.0%} used once steady, "
        f"{r['answered'] / r['span'] / 50:.0%} overall, {refused:.1%} refused.\n"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["rate", "scale", "throttled"])
    parser.add_argument("--inspect", metavar="PYTHON")
    parser.add_argument("--cases", type=int, default=20_000, help="for `rate`")
    arguments = parser.parse_args()
    for part in arguments.parts:
        {"rate": lambda: rate(arguments.inspect, arguments.cases), "scale": scale, "throttled": throttled}[part]()


if __name__ == "__main__":
    main()
