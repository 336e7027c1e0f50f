"""The axes of a search, checked against the agent before anything is spent."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from evaltune.errors import InputError
from evaltune.spec.agent_file import AgentFile
from evaltune.spec.candidate import DEMOS
from evaltune.spec.paths import Location, value_at
from evaltune.spec.schema.agent import AgentSpec
from evaltune.spec.schema.search import Axes, NumericAxis, TextualAxis
from evaltune.spec.variables import SECRET_KEYS

# What belongs to the agent. Tuning anything else would change the measure and not the thing measured.
_TUNABLE = (
    "model",
    "instructions",
    "prompt",
    "demos",
    "tools",
    "params",
    "steps",
    "response_format",
    "target",
    "claude",
    "openai",
)
_SAMPLING = (("model", "temperature"), ("model", "top_p"))


@dataclass(frozen=True)
class Space:
    axes: Axes
    # The original's value on each path that the search can move.
    original: Mapping[str, Any]
    # Patches that between them reach every model and tool that a candidate can use.
    extremes: list[dict[str, Any]] = field(default_factory=list)

    @classmethod
    def of(cls, file: AgentFile) -> "Space":
        search = file.spec.evaluations.optimizer
        axes, extremes = search.axes, []
        original: dict[str, Any] = {}
        listed: list[NumericAxis | TextualAxis] = [*axes.numeric, *axes.textual]
        for axis in listed:
            with _blaming(file, f"axes: {axis.path}"):
                if file.locate(axis.path) in map(file.locate, original):
                    raise InputError("this path is an axis twice. Keep one.")
                original[axis.path] = tunable_value(file, axis.path)
                if isinstance(axis, TextualAxis):
                    _check_text(original[axis.path], file.locate(axis.path))
                else:
                    extremes += _checked_extremes(file, axis)
        for index, candidate in enumerate(search.candidates):
            with _blaming(file, f"candidates[{index}]"):
                original |= {path: tunable_value(file, path) for path in candidate.patch}
                file.resolve(candidate.patch)
                extremes.append(candidate.patch)
        if axes.demos:
            original[DEMOS] = file.written.get(DEMOS) or []
        return cls(axes, original, extremes)


def tunable_value(file: AgentFile, path: str) -> Any:
    location = file.locate(path)
    if location[0] != "params" and SECRET_KEYS.intersection(location):
        raise InputError("this setting can hold a secret, so it cannot be tuned. Remove it from the search.")
    if location[0] not in _TUNABLE:
        raise InputError(f"only the agent's own settings can be tuned: those under {', '.join(_TUNABLE[:7])}.")
    if location[0] == "steps" and location[2:] not in (("instructions",), ("model",), ("temperature",)):
        raise InputError("of a step, `instructions`, `model` and `temperature` can be tuned.")
    if location[0] == "response_format" and isinstance(file.written.get("response_format"), str):
        raise InputError("a schema in a file cannot be tuned. Write it inline under response_format.")
    if location[0] == "tools" and len(location) > 1 and value_at(file.own_keys, location[:2]) is None:
        raise InputError("this tool comes from config.yaml. To tune it, copy it into the agent's `tools`.")
    return file.value(path)


def _check_text(text: Any, location: Location) -> None:
    if not isinstance(text, str):
        raise InputError("a textual axis needs text, and this holds none. List it under `numeric`.")
    # A model must never write the address that a key is sent to, or a command that is run.
    is_setting = location[0] in ("model", "tools", "target") and not {"description", "body"}.intersection(location)
    if is_setting or location[::2] == ("steps", "model"):
        raise InputError("this is no text for a model to rewrite. List its choices in a categorical axis.")


def _checked_extremes(file: AgentFile, axis: NumericAxis) -> list[dict[str, Any]]:
    location = file.locate(axis.path)
    patches = [{axis.path: float(value) if axis.type == "float" else value} for value in axis.range]
    for patch in patches:
        _check_has_effect(file.resolve(patch), location)
    default = value_at(file.spec.model_dump(), location)
    if axis.type == "float" and type(default) is int and location[0] != "params":
        raise InputError("this setting is a whole number. Use `type: int`.")
    return patches


def _check_has_effect(spec: AgentSpec, location: tuple[str | int, ...]) -> None:
    if location not in _SAMPLING or spec.model is None or spec.target:
        return
    if spec.model.refuses_sampling:
        raise InputError(
            f"{spec.model.name} takes no {location[1]}. Tune model.effort instead:\n"
            "  {path: model.effort, type: categorical, range: [low, medium, high]}"
        )
    if spec.model.is_claude and location[1] == "temperature" and spec.model.top_p is not None:
        raise InputError("Anthropic takes temperature or top_p, not both. Remove model.top_p.")


@contextmanager
def _blaming(file: AgentFile, key: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        cause = str(error).removeprefix(f"{file.source}: ").removeprefix(f"{key.rpartition(' ')[2]}: ")
        raise InputError(f"{file.source}: evaluations.optimizer.{key}: {cause}") from None
