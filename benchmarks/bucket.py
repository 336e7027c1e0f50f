"""Runs with `-o s3://…` against SeaweedFS on loopback: lost machines, the cost of shipping, and listing.

python -m benchmarks.bucket [--losses 3]
"""

import argparse
import contextlib
import json
import os
import random
import shutil
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path
from unittest import mock

import psutil

import evaltune
from benchmarks.simulated.figures import table
from evaltune.storage.file_store import FileStore
from tests.support.command import EVALTUNE, outcome_of, wait_until
from tests.support.router import DEMOS, HEAT, TEXT, agent, router, write_project
from tests.support.s3 import BUCKET, s3_server
from tests.support.server import ModelServer, Say

CAP, LISTED = 3000, 1000
# A model's time to answer, and what a write to a real bucket might take beyond one on loopback.
CALL_SECONDS, WRITE_SECONDS = 1.0, 0.04


def answering_after(seconds):
    def answer(request):
        reply = router(request)
        return Say(reply if isinstance(reply, str) else json.dumps(reply), delay=seconds)

    return answer


def lose_machines(server, losses):
    """Each job gets a new copy of the project and a new disk, and is killed with its whole Ray."""
    server.handler, url = answering_after(0.05), f"s3://{BUCKET}/lost"
    path = write_project(Path("project"), agent(server.url, axes=TEXT | HEAT | DEMOS, max_cycles=2), 240)
    calm = evaltune.optimize(path, workers=0, output_dir="calm", max_calls=CAP)
    needed, server.requests = Counter(request.key for request in server.requests), []
    for point in [*sorted(random.Random(0).sample(range(1, needed.total()), losses)), None]:
        with tempfile.TemporaryDirectory() as disk:
            node = shutil.copytree("project", f"{disk}/project")
            command = [EVALTUNE, "run", "-q", "-o", url, "--workers", "2", "--max-calls", str(CAP)]
            with subprocess.Popen(
                command, cwd=node, env=os.environ | {"TMPDIR": disk}, stdout=subprocess.DEVNULL
            ) as job:
                if point:
                    wait_until(lambda: len(server.requests) >= point, 600)  # noqa: B023
                    for process in [psutil.Process(job.pid), *psutil.Process(job.pid).children(recursive=True)]:
                        with contextlib.suppress(psutil.NoSuchProcess):
                            process.kill()
    result = evaltune.watch(calm.folder.name, output_dir=url)
    repeated = (Counter(request.key for request in server.requests) - needed).total()
    row = [losses, bool(calm.patch) and outcome_of(result.folder) == outcome_of(calm.folder), needed.total()]
    row += [len(server.requests), repeated, result.summary["unconfirmed"]["calls"], result.summary["calls"], CAP]
    table(["lost", "same result", "undisturbed", "sent", "sent again", "in flight", "counted", "cap"], [row])
    return calm.folder


def shipping_cost(server):
    server.handler = answering_after(CALL_SECONDS)
    path, create, rows = write_project(Path("cost"), agent(server.url, max_cycles=1), 120), FileStore.create, []
    for name, output, delay in (
        ("a local folder", "local", 0),
        ("S3 on loopback", f"s3://{BUCKET}/near", 0),
        (f"S3, each write {1000 * WRITE_SECONDS:.0f} ms slower", f"s3://{BUCKET}/far", WRITE_SECONDS),
    ):
        writes = []

        def slowed(*arguments, delay=delay, writes=writes):
            time.sleep(delay)
            writes.append(arguments[1])
            return create(*arguments)

        with mock.patch.object(FileStore, "create", slowed):
            began = time.monotonic()
            calls = evaltune.optimize(path, workers=0, output_dir=output).summary["calls"]
        rows.append([name, calls, f"{time.monotonic() - began:.1f}", len(writes)])
    table(["output", "calls", "seconds", "writes to the log"], rows)


def listing(folder):
    store = FileStore(url := f"s3://{BUCKET}/many")
    store.each(lambda number: store.write(f"{number:012x}/.status.json", folder / ".status.json"), range(LISTED))
    began = time.monotonic()
    listed = json.loads(subprocess.run([EVALTUNE, "runs", "--json", "-o", url], capture_output=True).stdout)
    print(f"`evaltune runs` lists {len(listed):,} runs in the bucket in {time.monotonic() - began:.1f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--losses", type=int, default=3)
    losses = parser.parse_args().losses
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        s3_server(Path(folder, "s3")) as variables,
        mock.patch.dict(os.environ, variables),
        ModelServer() as server,
    ):
        finished = lose_machines(server, losses)
        shipping_cost(server)
        listing(finished)


if __name__ == "__main__":
    main()
