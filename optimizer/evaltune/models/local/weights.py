"""Turns a model's name into a GGUF file on disk. The hub is asked only the first time."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote

import httpx2
import huggingface_hub as hub
from filelock import FileLock
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

from evaltune.errors import EvaltuneError, InputError, suggest
from evaltune.models.local import convert

NAME_FORMS = (
    "Name a Hugging Face repo such as HuggingFaceTB/SmolLM2-360M-Instruct, "
    "a file in one as owner/repo:file.gguf, or the path of a .gguf file."
)
PREFERRED_QUANTIZATIONS = ("q8_0", "q4_k_m")


def find_weights(name: str, notify: Callable[[str], None], *, embeddings: bool) -> Path:
    repo, _, file = name.partition(":")
    is_repo = re.fullmatch(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", repo)
    if name.lower().endswith(".gguf") and not (is_repo and file):
        return _checked_file(Path(name).expanduser())
    if not is_repo:
        raise InputError(f"'{name}' is not the name of a local model. {NAME_FORMS}")

    # Beside the hub's own cache, so that HF_HOME moves both.
    folder = hub.cached_assets_path("evaltune", subfolder="embeddings" if embeddings else "chat")
    cached = folder / f"{quote(name, safe='')}.gguf"
    if not cached.exists():
        with FileLock(f"{cached}.lock"), _hub_errors_explained(name):
            if not cached.exists():
                # Under the lock the name can be fixed, so what a killed process left gets cleared.
                partial = Path(f"{cached}.partial")
                partial.unlink(missing_ok=True)
                _fetch(repo, file, partial, notify, embeddings=embeddings)
                os.replace(partial, cached)
    return cached


def _checked_file(path: Path) -> Path:
    if not path.is_file():
        raise InputError(f"The model file {path} does not exist. {NAME_FORMS}")
    with path.open("rb") as weights:
        if weights.read(4) != b"GGUF":
            raise InputError(f"{path} is not a GGUF file. Download it again, or name another model.")
    return path


def _fetch(repo: str, file: str, target: Path, notify: Callable[[str], None], *, embeddings: bool) -> None:
    try:
        files, cached = [entry.rfilename for entry in hub.model_info(repo).siblings or []], None
        notify(f"Downloading {repo} (only this once)")
    except (hub_errors.OfflineModeIsEnabled, httpx2.TransportError):
        cached, files = _in_hub_cache(repo)
        if not cached or not _hold_a_model(files, file):
            raise

    def path_of(name: str, **options: Any) -> Path:
        return cached / name if cached else Path(hub.hf_hub_download(repo, name, **options))

    if file or any(name.endswith(".gguf") for name in files):
        target.symlink_to(path_of(_choose_gguf(repo, file, files)).resolve())
        return

    if not _hold_a_model(files, file):
        raise InputError(f"{repo} has no GGUF file, nor safetensors with a tokenizer.json. {NAME_FORMS}")
    # Settings come first, so that a model that cannot be converted is refused before the large download.
    folder = cached or Path(hub.snapshot_download(repo, allow_patterns=convert.SETTINGS_FILES))
    write = convert.converter(repo, folder, embeddings=embeddings)
    shards = [path_of(name, revision=folder.name) for name in _tensors(files)]
    notify(f"Converting {repo} to GGUF (only this once)")
    write(shards, target)


def _in_hub_cache(repo: str) -> tuple[Path | None, list[str]]:
    """What any program has downloaded of the repo."""
    try:
        # Asking for no file accepts a partial download.
        folder = Path(hub.snapshot_download(repo, local_files_only=True, ignore_patterns="*"))
    except hub_errors.LocalEntryNotFoundError:
        return None, []
    return folder, sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def _tensors(files: list[str]) -> list[str]:
    return [name for name in files if re.fullmatch(r"model[-\w]*\.safetensors", name)]


def _hold_a_model(files: list[str], wanted: str) -> bool:
    if wanted or any(name.endswith(".gguf") for name in files):
        return not wanted or wanted in files
    tensors = _tensors(files)
    shards = max((int(count) for count in re.findall(r"-of-(\d+)", " ".join(tensors))), default=1)
    return len(tensors) >= shards and {"config.json", "tokenizer.json"} <= set(files)


def _choose_gguf(repo: str, wanted: str, files: list[str]) -> str:
    # A model cut into several files, or the vision half of one, does not load by itself.
    whole = [name for name in files if name.endswith(".gguf") and not re.search(r"\d-of-\d|mmproj", name)]
    if not whole:
        raise InputError(f"{repo} has no GGUF file that holds a whole model. {NAME_FORMS}")
    if wanted:
        if wanted not in whole:
            raise InputError(f"{repo} has no whole model in a file '{wanted}'. {suggest(wanted, whole)}")
        return wanted
    for marker in (*PREFERRED_QUANTIZATIONS, ".gguf"):
        if len(matches := [name for name in whole if marker in name.lower()]) == 1:
            return matches[0]
    raise InputError(f"{repo} has several GGUF files. Name one as {repo}:FILE, from: {', '.join(whole)}.")


@contextmanager
def _hub_errors_explained(name: str) -> Iterator[None]:
    try:
        with disable_progress_bars():
            yield
    except hub_errors.HFValidationError as error:
        raise InputError(f"'{name}' is not the name of a local model. {NAME_FORMS}") from error
    except (httpx2.HTTPError, OSError) as error:
        if isinstance(error, hub_errors.HfHubHTTPError) and error.response.status_code in (401, 403, 404):
            raise InputError(
                f"Hugging Face has no model '{name}' that you may read. Check the spelling; "
                "for a private or gated model, set HF_TOKEN."
            ) from error
        raise EvaltuneError(
            f"Could not fetch '{name}': {error}. Its first use needs the network and disk space; "
            "try again, or name the path of a .gguf file."
        ) from error
