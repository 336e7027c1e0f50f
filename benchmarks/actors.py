"""What the workers take off the driver, and how many of them one driver can feed.

python -m benchmarks.actors [work] [feeding]
"""

import argparse
import heapq
import json
import multiprocessing
import random
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from benchmarks.simulated.figures import table
from tests.support.command import EVALTUNE
from tests.support.server import ModelServer, Say
from tests.support.tools import Embeddings, offered, results, write_agent

WORDS = [f"w{number}" for number in range(3000)]
EQUALITY, ROUGE = ({"type": "standard", "metric": name} for name in ("equality", "rouge"))


def text(seed, words):
    return " ".join(random.Random(seed).choices(WORDS, k=words))


def answer(request):
    if tools := offered(request):
        return "yes" if results(request) else Say(tools=((next(iter(tools)), {"query": request.input}),))
    return text(request.input, 800) if request.input.startswith("essay") else "yes"


def serve(addresses):
    with ModelServer(answer, routes=[Embeddings().route]) as server:
        addresses.put(server.url)
        time.sleep(3600)


@contextmanager
def serving():
    addresses = multiprocessing.Queue()
    server = multiprocessing.Process(target=serve, args=(addresses,))
    server.start()
    try:
        yield addresses.get()
    finally:
        server.kill()


def write_suite(folder, url, kind, cases):
    tools = []
    if kind == "retrieval":
        (folder / "docs").mkdir()
        for number in range(200):
            (folder / "docs" / f"{number}.md").write_text("\n\n".join(text(f"{number} {n}", 60) for n in range(100)))
        search = {"search_mode": "keyword", "contextual_embeddings": False, "max_chunk_tokens": 100, "chunk_overlap": 0}
        tools = [{"type": "hierarchical_document", "name": "kb", "description": "Facts.", "source": "docs"} | search]
    if kind in ("essays", "rouge"):
        rows = [{"input": f"essay {number}", "ground_truth": text(-number, 800)} for number in range(cases)]
    else:
        rows = [{"input": text(number, 30), "ground_truth": "yes"} for number in range(cases)]
    (folder / "cases.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    more = {"test_cases_file": "cases.jsonl", "execution": {"parallel_test_cases": 64}}
    write_agent(folder, url, tools, None, metrics=[ROUGE if kind == "rouge" else EQUALITY], **more)


def is_worker(process):
    with suppress(psutil.Error):
        return "Evaltune" in "".join(process.cmdline()[:1])


def evaluate(folder, *flags):
    """Wall seconds, and the CPU seconds of the driver and of its workers."""
    started, driver, workers, found = time.perf_counter(), 0.0, {}, []
    with psutil.Popen([EVALTUNE, "eval", "--quiet", *flags], cwd=folder, stdout=subprocess.DEVNULL) as process:
        while process.status() != psutil.STATUS_ZOMBIE:
            driver = sum(process.cpu_times()[:2])
            # Looking for the workers takes CPU from them, so it is done only until they are found.
            if not found and time.perf_counter() - started > 3.5:
                found = [child for child in process.children(recursive=True) if is_worker(child)]
            with suppress(psutil.Error):
                workers |= {child.pid: sum(child.cpu_times()[:2]) for child in found}
            time.sleep(0.1)
    assert process.returncode == 0
    return time.perf_counter() - started, driver, sum(workers.values())


def measured(kind, cases, *worker_counts):
    """A result for each number of workers, and one for a replay."""
    with serving() as url, tempfile.TemporaryDirectory() as name:
        write_suite(folder := Path(name), url, kind, cases)
        runs = [evaluate(folder, "--workers", str(count), "-o", f"on-{count}") for count in worker_counts]
        return *runs, evaluate(folder, "-o", f"on-{worker_counts[-1]}")


def work(cases):
    rows = []
    for kind, count in (("essays", cases // 4), ("rouge", cases // 4), ("short", cases), ("retrieval", cases)):
        one, two, replay = measured(kind, count, 1, 2)
        figures = one[0], two[0], one[0] / two[0], two[1], two[2], replay[1]
        rows.append([kind, *(f"{figure:.2f}" for figure in figures)])
    table(["suite", "s, 1 worker", "s, 2 workers", "ratio", "driver CPU s", "workers' CPU s", "replay CPU s"], rows)


def simulated_rate(actors, driver_seconds, actor_seconds, in_flight=128, latency=0.25, seconds=20):
    """Rollouts a second. The driver and each actor are queues with one server, and the model adds only latency."""
    dice, driver_free, free, done = random.Random(0), 0.0, [0.0] * actors, 0
    arrivals = [(0.0, actor) for actor in range(actors) for _ in range(in_flight)]
    while (arrival := heapq.heappop(arrivals))[0] < seconds:
        now, actor = arrival
        driver_free = max(driver_free, now) + driver_seconds
        free[actor] = max(free[actor], driver_free + dice.uniform(0.5, 1.5) * latency) + actor_seconds
        done += free[actor] > seconds / 2 and free[actor] <= seconds
        heapq.heappush(arrivals, (free[actor], actor))
    return done / (seconds / 2)


def feeding(cases):
    rows = []
    for kind, count in (("short", 5 * cases), ("retrieval", cases), ("rouge", cases // 5)):
        # The difference between two sizes leaves start-up out.
        (few, _), (many, _) = (measured(kind, size, 2) for size in (count // 5, count))
        driver, actor = ((many[n] - few[n]) / (count - count // 5) for n in (1, 2))
        alone = simulated_rate(1, driver, actor)
        actors = next(n for n in range(2, 999) if simulated_rate(n, driver, actor) < 0.9 * n * alone) - 1
        rate = simulated_rate(actors, driver, actor)
        rows.append([kind, f"{1000 * driver:.2f}", f"{1000 * actor:.1f}", str(actors), f"{rate:,.0f}"])
    table(["suite", "driver ms a rollout", "actor ms a rollout", "actors 90% busy", "rollouts a second"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["work", "feeding"])
    parser.add_argument("--cases", type=int, default=2000)
    arguments = parser.parse_args()
    for part in arguments.parts:
        {"work": work, "feeding": feeding}[part](arguments.cases)
