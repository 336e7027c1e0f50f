"""Starts and stops the child process that serves a model."""

import json
import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

from evaltune.errors import EvaltuneError, InputError
from evaltune.extras import install_advice

DEFAULT_EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"


@dataclass(frozen=True)
class LocalServer:
    base_url: str
    api_key: str = field(repr=False)
    slots: int
    """How many calls it works on at once. Further calls wait their turn."""
    context_tokens: int
    """The most that one call may hold, prompt and answer together."""


def check_installed() -> None:
    if not all(find_spec(module) for module in ("gguf", "huggingface_hub", "xllamacpp")):
        raise InputError(f"Local models need the 'local' extra. {install_advice('local')}")


def serve(name: str, *, notify: Callable[[str], None]) -> AbstractContextManager[LocalServer]:
    """Serve chat completions from a hub repo, a `repo:file.gguf`, or the path of a GGUF file."""
    return _serve(name, notify, embeddings=False)


def serve_embeddings(
    name: str = DEFAULT_EMBEDDING_MODEL, *, notify: Callable[[str], None]
) -> AbstractContextManager[LocalServer]:
    """Serve unit-length embeddings. A text longer than `context_tokens` is embedded by its beginning."""
    return _serve(name, notify, embeddings=True)


def label_grammar(labels: Iterable[str]) -> str:
    """The value of a request's `grammar` field that holds the answer to one bare label."""
    return "root ::= " + " | ".join(json.dumps(label, ensure_ascii=False) for label in labels)


@contextmanager
def _serve(name: str, notify: Callable[[str], None], *, embeddings: bool) -> Iterator[LocalServer]:
    check_installed()
    from evaltune.models.local.weights import find_weights

    weights = find_weights(name, notify, embeddings=embeddings)
    notify(f"Loading {name}")
    api_key = secrets.token_urlsafe(32)
    settings = {"weights": str(weights), "api_key": api_key, "embeddings": embeddings}
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(
            [sys.executable, "-P", str(Path(__file__).with_name("child.py"))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            # Threads that spin for long starve the workers on their cores; ones that never spin write slowly.
            env={"GOMP_SPINCOUNT": "3000", **os.environ},
            # Ctrl-C must reach only the parent, which still wants the answers in flight.
            start_new_session=True,
        ) as child,
    ):
        try:
            assert child.stdin and child.stdout
            print(json.dumps(settings), file=child.stdin, flush=True)
            if not (ready := child.stdout.readline()):
                status = child.wait()
                log.seek(0)
                raise _failure_to_start(name, status, log.read())
            yield LocalServer(api_key=api_key, **json.loads(ready))
        finally:
            child.kill()


def _failure_to_start(name: str, status: int, log: str) -> EvaltuneError:
    lines = log.strip().splitlines()
    if cause := next((line for line in lines if "error loading model" in line), None):
        return InputError(
            f"The local model '{name}' cannot be loaded ({cause.partition('error loading model: ')[2]}). "
            "Download the file again, or name another model."
        )
    return EvaltuneError(
        f"The server for '{name}' ended with status {status} as it started. "
        f"If memory is short, name a smaller model. Its last words: {' '.join(lines[-3:]) or 'none'}"
    )
