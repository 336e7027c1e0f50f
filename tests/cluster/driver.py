"""A small driver in a process of its own, and `Driver`, through which tests talk to it.

It takes one JSON job a line and answers with one JSON event a line.
"""

import asyncio
import json
import os
import signal
import subprocess
import sys
from pathlib import Path


class Worker:
    def __init__(self, place, needs, secret):
        self.place, self.needs = place, needs

    async def prepare(self):
        return None if self.needs in os.environ else f"{self.needs} is not set."

    async def run(self, job):
        if "touch" in job:
            Path(job["touch"]).touch()
        while "until" in job and not Path(job["until"]).exists():
            await asyncio.sleep(0.02)
        await asyncio.sleep(job.get("sleep", 0))
        folder = self.place.folders["project"]
        return {
            "name": self.place.name,
            "pid": os.getpid(),
            "remote": self.place.remote,
            "home": os.environ["HOME"],
            "sees": Path(job.get("sees", "/")).exists(),
            "files": {str(f.relative_to(folder)): f.read_text() for f in folder.rglob("*") if f.is_file()},
        }

    async def aclose(self):
        pass


def say(**event):
    print(json.dumps(event), flush=True)


async def drive(workers=None, address=None, max_wait=60, needs="PATH", files=()):
    from evaltune_cluster.errors import ClusterError, WorkerLostError
    from evaltune_cluster.pool import Folder
    from evaltune_cluster.start import open_pool

    async def answer(job):
        try:
            say(done=await (pool.rate_shares(job["usage"]) if "usage" in job else pool.run(job)))
        except WorkerLostError as error:
            say(lost=str(error))
        except ClusterError as error:
            say(error=str(error))

    async def recipe(remote):
        return lambda place: Worker(place, needs, secret)

    signal.signal(signal.SIGINT, lambda *_: say(note="interrupted"))
    secret = os.environ.get("SECRET")
    try:
        pool = await open_pool(
            recipe,
            None,
            workers=workers,
            address=address,
            folders={"project": Folder(Path.cwd(), lambda: map(Path, files))},
            max_wait=max_wait,
            notify=lambda message: say(note=message),
        )
    except ClusterError as error:
        say(error=str(error))
        return
    say(open=pool.size)
    tasks = []
    while line := await asyncio.to_thread(sys.stdin.readline):
        tasks.append(asyncio.create_task(answer(json.loads(line))))
    await asyncio.gather(*tasks)
    await pool.aclose()


class Driver:
    def __init__(self, folder, *, wrap=list, env=None, **options):
        self.notes = []
        self.process = subprocess.Popen(
            wrap([sys.executable, "-P", __file__, json.dumps(options)]),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=folder,
            env={**os.environ, **(env or {})},
            text=True,
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self.process:
            self.process.kill()

    def send(self, **job):
        print(json.dumps(job), file=self.process.stdin, flush=True)

    def next(self):
        """The next event that is not a note."""
        while "note" in (event := json.loads(self.process.stdout.readline())):
            self.notes.append(event["note"])
        return event

    def run(self, **job):
        self.send(**job)
        return self.next()["done"]

    def wait_for_note(self, text):
        while not any(text in note for note in self.notes):
            self.notes.append(json.loads(self.process.stdout.readline())["note"])
        self.notes.clear()


if __name__ == "__main__":
    asyncio.run(drive(**json.loads(sys.argv[1])))
