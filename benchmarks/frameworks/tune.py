"""Takes each program from `init --discover` through `run` to `apply`, and checks what it then sends by itself.

    python -m benchmarks.frameworks.tune ENVIRONMENT [PROGRAM ...] [--workers 2]

The frameworks are installed in the folder ENVIRONMENT if they are not there yet. That takes uv and npm, and is the
only use of the network. The model is simulated, behind a loopback server that keeps its own bill.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.frameworks.desk import MISSING, Desk, step_of
from benchmarks.simulated.figures import table
from evaltune.spec.step_templates import values_in
from tests.support.command import EVALTUNE, run_folders
from tests.support.providers import KEY, ProviderServer

HERE = Path(__file__).parent
# The step that lacks a sentence, by program. `--faulty` takes the other.
FAULTY = {
    "langgraph": "decide",
    "pydantic-ai": "triage",
    "openai-agents": "decide",
    "anthropic": "decide",
    "google-genai": "triage",
    "node": "decide",
}
NO_TELEMETRY = {
    "LANGSMITH_TRACING": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LOGFIRE_SEND_TO_LOGFIRE": "false",
    "RAY_USAGE_STATS_ENABLED": "0",
}


def install(environment):
    if not (environment / ".venv").exists():
        subprocess.run(["uv", "venv", "--python", sys.executable, environment / ".venv"], check=True)
        requirements = ["--compile-bytecode", "-r", HERE / "requirements.txt"]
        subprocess.run(["uv", "pip", "install", "--python", environment / ".venv", *requirements], check=True)
    if not (environment / "node_modules").exists():
        shutil.copy(HERE / "programs/node/package.json", environment)
        subprocess.run(["npm", "install", "--no-audit", "--no-fund"], cwd=environment, check=True)


def copy_program(name, folder, environment, desk):
    shutil.copytree(HERE / "programs" / name, folder)
    packages = "node_modules" if name == "node" else ".venv"
    (folder / packages).symlink_to(environment / packages)
    (folder / "orders.json").write_text(json.dumps(desk.orders))
    (folder / "cases.jsonl").write_text("".join(json.dumps(case) + "\n" for case in desk.cases))


def variables(server):
    """No real key or address gets through."""
    return {
        **{name: os.environ[name] for name in ("PATH", "HOME")},
        **NO_TELEMETRY,
        **{f"{name}_API_KEY": f"{KEY}-{name}" for name in ("OPENAI", "ANTHROPIC", "GEMINI")},
        "OPENAI_BASE_URL": server.endpoint("openai"),
        "ANTHROPIC_BASE_URL": server.endpoint("anthropic"),
        "GOOGLE_GEMINI_BASE_URL": server.endpoint("gemini"),
    }


def tune(name, folder, arguments):
    desk = Desk(arguments.faulty or FAULTY[name], arguments.cases)
    copy_program(name, folder, arguments.environment, desk)
    program = ["node", "app.js"] if name == "node" else [".venv/bin/python", "app.py"]
    target = "node app.js {{input}}" if name == "node" else "app.py:answer"
    with ProviderServer(desk, key=None) as server:

        def run(*command):
            """What it printed, and the requests that it made."""
            before = len(server.requests)
            done = subprocess.run(command, cwd=folder, env=variables(server), capture_output=True, text=True)
            if arguments.verbose or done.returncode:
                print("$", *command, f"\n{done.stderr}{done.stdout}", file=sys.stderr)
            assert done.returncode == 0, f"{command[1]} exited with {done.returncode}"
            return done.stdout.strip(), server.requests[before:]

        hard = desk.cases[0]
        assert run(*program, hard["input"])[0] != hard["ground_truth"], "the program has no fault to mend"
        _, discovery = run(EVALTUNE, "init", "--cases", "cases.jsonl", "--target", target, "--discover")
        _, tuning = run(EVALTUNE, "run", "--workers", str(arguments.workers), "--max-cycles", "1")
        [result] = run_folders(folder / "results/optimizer")
        summary = json.loads((result / "summary.json").read_text())
        assert summary["verdict"] == "improved", f"the verdict is {summary['verdict']}"
        run(EVALTUNE, "apply", str(result), "--yes")
        answer, sent = run(*program, hard["input"])

    # The proposer learns from a refusal, which is free, what a server at an unknown address does not take.
    refused = [request.refusal for request in server.requests if request.refusal and request.role == "agent"]
    assert not refused, refused[0]
    assert {r.key for r in discovery if step_of(r.system) == "triage"}.isdisjoint(r.key for r in tuning), "paid twice"
    [proved] = [text for path, text in summary["patch"].items() if path.endswith(".instructions")]
    prompts = {request.system for request in sent if step_of(request.system) == desk.faulty}
    assert MISSING[desk.faulty] in proved
    assert prompts and all(values_in(prompt, proved) is not None for prompt in prompts), f"it sends {prompts}"
    assert {request.system for request in sent} <= {request.system for request in tuning}, "it sends an untried prompt"
    assert answer == hard["ground_truth"], f"it answers {answer!r}"
    billed = sum(request.usd for request in tuning)
    assert abs(summary["usd"] - billed) < 1e-9, f"${summary['usd']} was reported, and ${billed} billed"
    assert not any(KEY.encode() in path.read_bytes() for path in result.rglob("*") if path.is_file()), "a key is stored"
    return {
        "program": name,
        "APIs": ", ".join(sorted({request.api for request in sent})),
        "faulty step": desk.faulty,
        "test gain": f"{100 * summary['test']['gain']:+.1f}",
        "model calls": sum(not request.refusal for request in tuning),
        "reported": f"${summary['usd']:.6f}",
        "billed": f"${billed:.6f}",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("environment", type=lambda path: Path(path).resolve())
    parser.add_argument("programs", nargs="*", metavar="PROGRAM", help=f"any of {', '.join(FAULTY)}; all by default")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--cases", type=int, default=72)
    parser.add_argument("--faulty", choices=MISSING)
    parser.add_argument("--keep", type=Path, help="leave the projects in this folder")
    parser.add_argument("--verbose", action="store_true", help="show what each command prints")
    arguments = parser.parse_intermixed_args()
    install(arguments.environment)
    rows, failures = [], []
    with tempfile.TemporaryDirectory() as temporary:
        for name in arguments.programs or FAULTY:
            try:
                rows.append(tune(name, Path(arguments.keep or temporary).resolve() / name, arguments))
            except AssertionError as error:
                failures.append(f"{name} failed: {error}")
    if rows:
        table(list(rows[0]), [row.values() for row in rows])
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
