"""docs/guides/run-on-a-cluster.md on one machine, in a network of its own. `benchmarks.deploy` follows the rest."""

import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import yaml

import evaltune
from tests.cluster.machines import Machines, wait_until
from tests.support import fork_server
from tests.support.command import run_folders
from tests.support.guide import Reader, blocks
from tests.support.held import Held
from tests.support.router import KEY
from tests.support.server import ModelServer
from tests.support.starter_model import starter_model

PAGE = "docs/guides/run-on-a-cluster.md"


@contextmanager
def submitted(provider):
    """The guide's job, once some of its calls are held. Gives its id, and a function that reads on to a text."""

    def read_to(text):
        for line in job.stdout:
            lines.append(line)
            if found := re.search(text, line):
                return found
        raise AssertionError("".join(lines))

    [command] = [block.text for block in blocks(PAGE) if block.text.startswith("ray job submit")]
    provider.handler, lines = Held(starter_model, first=4), []
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(["bash", "-c", command], **pipes) as job:
        try:
            name = read_to(r"raysubmit_\w+")[0]
            wait_until(lambda: provider.handler.holding or job.poll() is not None, 200)
            assert provider.handler.holding, job.stdout.read()
            yield name, read_to
        finally:
            job.kill()


def test_a_submitted_run_is_stopped_both_ways_and_ends_with_nothing_paid_twice(tmp_path, monkeypatch):
    results = tmp_path / "results"
    typed = {"YOUR_KEY": KEY, "/tmp/evaltune-results": str(results)}
    reader = Reader(PAGE, monkeypatch, typed=typed)
    # A forked worker would run outside the head's network.
    monkeypatch.delenv(fork_server.ADDRESS, raising=False)
    with Machines([], start=False) as machines, machines.on_head_network(), ModelServer(None) as provider:
        # The guide makes its own token. The last setting keeps Ray on loopback.
        settings = {name: value for name, value in machines.env.items() if not name.startswith("RAY_AUTH")}
        settings |= {"ANTHROPIC_BASE_URL": provider.url, "PYTHONUNBUFFERED": "1"}
        for name, value in (settings | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}).items():
            monkeypatch.setenv(name, value)
        reader.follow("Make a project", "Start Ray", "Choose a place")
        # A search of the text alone takes far fewer calls.
        project = yaml.safe_load(Path("agent.yaml").read_text())
        search = project["evaluations"]["optimizer"]
        search["axes"] = {"textual": search["axes"]["textual"]}
        Path("agent.yaml").write_text(yaml.safe_dump(project))
        for name in (".env", "cluster.env"):
            Path(name).write_text(f"ANTHROPIC_API_KEY={KEY}\n")

        with submitted(provider) as (job, read_to):
            reader.run(f"ray job stop --address http://127.0.0.1:8265 --no-wait {job}")
            read_to(r"Waiting for \d+ calls? in flight")
            # Past Ray's own 3 s, and the 10 s that a grader gets.
            provider.handler.release(after=11)
            read_to("was stopped")
        [upload] = Path(settings["RAY_TMPDIR"]).glob("ray/session_latest/runtime_resources/working_dir_files/*/")
        assert (upload / "agent.yaml").exists() and not list(upload.glob("*.env"))

        [folder] = run_folders(results)
        typed["RUN_ID"] = folder.name[:6]
        with ThreadPoolExecutor() as terminal, submitted(provider) as (_, read_to):
            stopping = terminal.submit(reader.follow, "Find the run")
            read_to(r"Waiting for \d+ calls? in flight")
            provider.handler.release()
            assert folder.name in stopping.result()
            read_to("exit code 130")

        reader.follow("Submit the run")
        assert "Improved" in reader.follow("Read the result")

    assert run_folders(results) == [folder] and provider.repeated() == 0
    assert evaltune.load("agent.yaml").instructions == evaltune.load(folder / "best.yaml").instructions
