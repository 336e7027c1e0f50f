"""What a HoloDeck project keeps outside its agent file."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from evaltune.errors import InputError
from evaltune.spec.paths import Location, value_at, with_value
from evaltune.spec.variables import dotted
from evaltune.spec.yaml_file import read_yaml

_SHAPES = {"providers": dict, "vectorstores": dict, "execution": dict, "deployment": dict, "mcp_servers": list}
_MODELS: tuple[Location, ...] = (("model",), ("evaluations", "model"))


def user_folder() -> Path:
    # Unlike pathlib, os.path takes a missing or unreadable home, as in many containers, for an empty one.
    return Path(os.path.expanduser("~/.holodeck"))


def with_project_config(agent: dict[str, Any], root: Path) -> dict[str, Any]:
    """The agent with its gaps filled from `config.yaml`. Only the entries that it uses are copied, so
    only their variables have to be set."""
    own_code = "target" in agent
    config = _laid_over(_read_config(user_folder()), _read_config(root, may_be_foreign=own_code))
    for location in _MODELS:
        if isinstance(model := value_at(agent, location), dict):
            defaults = _provider_entry(config.get("providers", {}), model.get("provider"))
            agent = with_value(agent, location, _laid_over(defaults, model))
    if "execution" in config:
        agent = _laid_over({"execution": config["execution"]}, agent)
    tools = agent.get("tools") or []
    if own_code or not isinstance(tools, list):
        return agent
    names = [value_at(tool, ("name",)) for tool in tools]
    tools = [_with_store(tool, config.get("vectorstores", {})) for tool in tools]
    tools += [{"type": "mcp"} | entry for entry in config.get("mcp_servers", []) if entry.get("name") not in names]
    return agent | {"tools": tools} if tools else agent


def config_origin(at: Location, agent: dict[str, Any], own: Mapping[str, Any], root: Path) -> str | None:
    """The `config.yaml` and the key in it that the agent has this value from. `own` are the agent file's keys."""
    value, mine = value_at(agent, at), value_at(own, at)
    for folder in (root, user_folder()) if at and value != mine else ():
        config = _read_config(folder, may_be_foreign=True)
        places = [at] if at[0] == "execution" else []
        for model in (model for model in _MODELS if at[: len(model)] == model):
            entry = _provider_entry(config.get("providers", {}), value_at(agent, (*model, "provider")))
            names = [name for name, other in config.get("providers", {}).items() if other is entry]
            places += [("providers", name, *at[len(model) :]) for name in names]
        if at[0] == "tools" and at[1:] and value_at(own, at[:2]) is None:
            name, servers = value_at(agent, (*at[:2], "name")), enumerate(config.get("mcp_servers", []))
            if found := [("mcp_servers", index, *at[2:]) for index, entry in servers if entry.get("name") == name]:
                return f"{_config_path(folder)}: {dotted(found[0])}"
        for place in places:
            if isinstance(value, dict) and mine is not None and value_at(config, place):
                return f"{_config_path(folder)}: {dotted(place)}, together with the agent file's `{dotted(at)}`"
            if mine is None and value_at(config, place) is not None:
                return f"{_config_path(folder)}: {dotted(place)}"
    return None


def _config_path(folder: Path) -> Path | None:
    return next(filter(os.path.isfile, (folder / "config.yml", folder / "config.yaml")), None)


def _read_config(folder: Path, *, may_be_foreign: bool = False) -> dict[str, Any]:
    path = _config_path(folder)
    try:
        config = path and read_yaml(path)
    except InputError:
        if may_be_foreign:
            return {}
        raise
    # HoloDeck refuses any other key, so such a file belongs to another program.
    if not isinstance(config, dict) or config.keys() - _SHAPES.keys():
        return {}
    config = {key: value for key, value in config.items() if value is not None}
    for key, value in config.items():
        if not isinstance(value, _SHAPES[key]):
            shape = "a list" if _SHAPES[key] is list else "a block of `key: value` lines"
            raise InputError(f"{path}: {key}: this must be {shape}.")
    for key in config.keys() & {"providers", "vectorstores", "mcp_servers"}:
        entries = config[key].values() if isinstance(config[key], dict) else config[key]
        if not all(isinstance(entry, dict) for entry in entries):
            raise InputError(f"{path}: {key}: each entry must be a block of `key: value` lines.")
    return config


def _laid_over(below: dict[str, Any], above: dict[str, Any]) -> dict[str, Any]:
    merged = dict(below)
    for key, value in above.items():
        if isinstance(value, dict) and isinstance(below.get(key), dict):
            merged[key] = _laid_over(below[key], value)
        elif value is not None or key not in below:
            merged[key] = value
    return merged


def _provider_entry(providers: dict[str, dict[str, Any]], provider: Any) -> dict[str, Any]:
    by_field = (entry for entry in providers.values() if entry.get("provider") == provider)
    return providers.get(str(provider)) or next(by_field, {})


def _with_store(tool: Any, stores: dict[str, dict[str, Any]]) -> Any:
    """A store is never contacted, so only its kind matters."""
    name = value_at(tool, ("database",))
    if isinstance(name, str) and name in stores:
        return tool | {"database": {"provider": stores[name].get("provider")}}
    return tool
