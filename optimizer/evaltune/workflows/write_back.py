"""What `apply` changes in the user's own program, so that it sends what was proved for its steps."""

import re
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import orjson

from evaltune.errors import InputError
from evaltune.gateway.ledger import LEDGER
from evaltune.report.run_folder import STEPS, RunFolder
from evaltune.report.tuned_files import as_match, written_texts
from evaltune.run.files import matrix_of
from evaltune.spec.agent_file import AgentFile
from evaltune.spec.paths import Location, value_at
from evaltune.spec.step_templates import variables
from evaltune.spec.variables import VARIABLE, expand_text, unescape
from evaltune.spec.yaml_edit import set_values
from evaltune.spec.yaml_file import parse_yaml
from evaltune.user_code.dependencies import read_uses
from evaltune.user_code.standalone.audit import FILE
from evaltune.workflows.source.files import SourceFile, Sources
from evaltune.workflows.source.places import NotWritableError
from evaltune.workflows.source.settings import Setting, is_set, write_setting
from evaltune.workflows.source.texts import StepTexts

_OTHER_CALLS = "calls that belong to no step"


class ByHand(NamedTuple):
    """A proven value that the person must put into the program."""

    step: str
    key: str
    value: Any
    reason: str

    @property
    def headline(self) -> str:
        what = "text" if self.key == "instructions" else self.key
        return f"The {what} of the step {self.step} cannot be written into your program: {self.reason}."

    def __str__(self) -> str:
        if self.key != "instructions":
            return f"{self.headline}\nSet it to: {self.value}"
        names = ", ".join(f"{{{{{name}}}}}" for name in dict.fromkeys(variables(self.value)))
        note = f" Where it has {names}, your program puts in the same as before." * bool(names)
        return f"{self.headline}\nMake the step send the text between these lines.{note}\n-----\n{self.value}\n-----"


@dataclass
class WriteBack:
    # Each changed file as it is, and as it should be.
    edits: dict[Path, tuple[SourceFile, SourceFile]] = field(default_factory=dict)
    # The file that each value goes into, by the value's path.
    written: dict[str, Path] = field(default_factory=dict)
    by_hand: list[ByHand] = field(default_factory=list)
    # The `match` of each step whose text changes. None where the program has the new text.
    matches: dict[str, str | list[str] | None] = field(default_factory=dict)


def write_back(file: AgentFile, folder: RunFolder, patch: Mapping[str, Any], applied: Collection[str]) -> WriteBack:
    """It writes nothing. `applied` are the paths of the values that an earlier `apply` put into the program."""
    matrix, original = matrix_of(folder), folder.manifest["original"]
    new = {**matrix, **{file.locate(path): value for path, value in patch.items()}}
    old = {at: value_at(file.own_keys, at) for at in new}
    old |= {at: original[path] for path in patch if (at := file.locate(path)) not in matrix and path in original}
    changes = {at: (old[at], new[at]) for at in new if at[0] == "steps" and at[2:] and old[at] != new[at]}
    return _Planner(file, folder, changes, applied).plan() if changes else WriteBack()


class _Planner:
    def __init__(
        self, file: AgentFile, folder: RunFolder, changes: Mapping[Location, tuple[Any, Any]], applied: Collection[str]
    ) -> None:
        self._file, self._folder, self._changes, self._applied = file, folder, changes, applied
        self._sources, self._result = Sources(file, _was_read(file, folder)), WriteBack()
        # By step: the texts that the program may be sending, as the agent file writes them.
        self._texts = {step: written_texts(file, step) for step in file.spec.steps}
        for step, own in self._texts.items():
            own += changes.get(("steps", step, "instructions"), ())

    def plan(self) -> WriteBack:
        for at, (_, new) in self._changes.items():
            _, step, key = map(str, at)
            try:
                self._write_text(step, new) if key == "instructions" else self._write_setting(step, key)
            except NotWritableError as problem:
                self._result.by_hand.append(
                    ByHand(step, key, unescape(new) if isinstance(new, str) else new, str(problem))
                )
        return self._result

    def _write_text(self, step: str, new: str) -> None:
        texts, path = self._step_texts(), f"steps.{step}.instructions"
        earlier = [text for text in dict.fromkeys(self._texts[step]) if text != new]
        standing = [text for text in earlier if texts.holding(self._plain(text))]
        has_new = any(self._sources.was_read(place.file.path) for place in texts.holding(self._plain(new)))
        self._result.matches[step] = as_match(standing or earlier)
        if standing or not (has_new or path in self._applied):
            if any(VARIABLE.search(text.replace("$${", "")) for text in (new, *earlier)):
                raise NotWritableError("it holds a variable of the agent file, whose value may be a secret")
            self._keep(texts.write(step, self._plain((standing or earlier)[-1]), self._plain(new)), [path])
        self._result.matches[step] = None

    def _write_setting(self, step: str, key: str) -> None:
        texts, path = self._step_texts(), f"steps.{step}.{key}"
        settings = {}
        for name in self._texts:
            value = value_at(self._file.own_keys, ("steps", name, key))
            old, new = self._changes.get(("steps", name, key), (value, value))
            settings[name] = Setting(old, new, texts.of_step(name))
        if path in self._result.written or is_set(self._sources, key, step, settings, by_us=path in self._applied):
            return
        for model in self._models_of_other_calls():
            value = model if key == "model" else None
            if value in (None, settings[step].old):
                settings[_OTHER_CALLS] = Setting(value, value, ())
        edited, steps = write_setting(self._sources, key, step, settings)
        self._keep(edited, [f"steps.{name}.{key}" for name in steps])

    def _keep(self, edited: SourceFile, paths: list[str]) -> None:
        before = self._result.edits.get(edited.path, (self._sources.files[edited.path],))[0]
        self._result.edits[edited.path], self._sources.files[edited.path] = (before, edited), edited
        self._result.written |= dict.fromkeys(paths, edited.path)

    def _step_texts(self) -> StepTexts:
        plain = {step: [*dict.fromkeys(map(self._plain, own))] for step, own in self._texts.items()}
        return StepTexts(self._sources, plain)

    def _plain(self, text: str) -> str:
        return expand_text(text, self._file.environment, self._file.source)

    def _models_of_other_calls(self) -> Iterator[str]:
        path = self._folder.path / STEPS
        for line in path.read_bytes().splitlines() if path.is_file() else ():
            yield from (call["model"] for call in orjson.loads(line)["original"]["steps"] if call["name"] is None)


def _was_read(file: AgentFile, folder: RunFolder) -> Callable[[Path], bool]:
    """Tells whether the program read a file during the run. Yes, where that could not be seen."""
    items = [item for uses in read_uses(folder.path / LEDGER).values() for item in uses if item.kind == FILE]
    read = {(file.root / item.name).resolve() for item in items}
    is_command = bool(file.spec.target and file.spec.target.command)

    def is_watched(path: Path) -> bool:
        return bool(read) and (not is_command or (sys.platform == "linux" and path.is_relative_to(file.root)))

    return lambda path: path in read or not is_watched(path)


def with_matches(text: str, matches: Mapping[str, str | list[str] | None]) -> str:
    """The agent file with each step's `match` set, or taken out."""
    for step, match in matches.items():
        at = ("steps", step, "match")
        if match is not None:
            text = set_values(text, {at: match})
        elif value_at(parse_yaml(text, "the agent file"), at) is not None:
            text = _without_null(set_values(text, {at: None}), step)
    return text


def _without_null(text: str, step: str) -> str:
    """Without the step's `match: null`, if that leaves all else as it is."""
    wanted = parse_yaml(text, "the agent file")
    del wanted["steps"][step]["match"]
    for found in re.finditer(r"(?m)^ *match: null *(\r?\n|\Z)|, *match: null|match: null, *", text):
        with suppress(InputError):
            if parse_yaml(edited := text[: found.start()] + text[found.end() :], "the agent file") == wanted:
                return edited
    return text
