"""Check deploy/ without a container engine or Kubernetes.

    python -m benchmarks.validate_deploy FOLDER [--compose docker-compose]

FOLDER holds KubeRay's ray.io_rayjobs.yaml, from ray-operator/config/crd/bases in its repository.
"""

import argparse
import copy
import importlib.metadata
import json
import os
import shlex
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jsonschema
import yaml

DEPLOY = Path(__file__).parent.parent / "deploy"


def closed(schema: Any) -> Any:
    """The schema, made to refuse the unknown keys that Kubernetes would drop."""
    for child in (*schema.get("properties", {}).values(), schema.get("items"), schema.get("additionalProperties")):
        if isinstance(child, dict):
            closed(child)
    if "properties" in schema and not schema.get("x-kubernetes-preserve-unknown-fields"):
        schema.setdefault("additionalProperties", False)
    return schema


def faults(document: Any, schema: Any) -> list[str]:
    errors = jsonschema.Draft4Validator(schema).iter_errors(document)
    return [f"{error.json_path}: {error.message}" for error in errors]


def find(schema: Any, *keys: str) -> Any:
    for key in keys:
        schema = schema["properties"][key]
        schema = schema.get("items", schema)
    return schema


def check_kuberay(folder: Path) -> Iterator[str]:
    definition = yaml.safe_load((folder / "ray.io_rayjobs.yaml").read_text())
    version = next(version for version in definition["spec"]["versions"] if version["name"] == "v1")
    schema = closed(version["schema"]["openAPIV3Schema"])
    # The definition embeds Kubernetes' own schemas of a pod and a claim.
    pod = find(schema, "spec", "rayClusterSpec", "headGroupSpec", "template", "spec")
    claim = find(pod, "volumes", "ephemeral", "volumeClaimTemplate", "spec")
    job, files, volume = (
        yaml.safe_load((DEPLOY / "kuberay" / f"{name}.yaml").read_text()) for name in ("rayjob", "files", "volume")
    )
    yield from faults(job, schema) + faults(files["spec"], pod) + faults(volume["spec"], claim)

    misspelt = copy.deepcopy(job)
    misspelt["spec"]["rayClusterSpec"]["workerGroupSpecs"][0]["template"]["spec"]["containers"][0]["envfrom"] = []
    if not any("envfrom" in fault for fault in faults(misspelt, schema)):
        yield "the schema lets a misspelt key pass"
    stated, installed = job["spec"]["rayClusterSpec"]["rayVersion"], importlib.metadata.version("ray")
    if stated.split(".")[:2] != installed.split(".")[:2]:
        yield f"rayVersion is {stated}, but the package installs {installed}"


def check_compose(command: str) -> Iterator[str]:
    import click
    from ray.scripts.scripts import start

    settings = {"RAY_AUTH_TOKEN": "a", "POSTGRES_PASSWORD": "b", "EVALTUNE_PROJECT": "/c", "OTEL_SERVICE_NAME": "d"}
    result = subprocess.run(
        [*shlex.split(command), "--file", DEPLOY / "compose.yaml", "config", "--format", "json"],
        env={**os.environ, **settings},
        capture_output=True,
        text=True,
    )
    if result.returncode or result.stderr:
        yield result.stderr
        return
    for name in ("head", "worker"):
        service = json.loads(result.stdout)["services"][name]
        if service["environment"].get("OTEL_SERVICE_NAME") != "d":
            yield f"{name} does not get the OTEL_* settings"
        try:
            start.make_context("start", service["command"][2:])  # parses, and starts nothing
        except click.UsageError as error:
            yield f"{name}: {error}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--compose", default="docker compose", help="the Compose command")
    arguments = parser.parse_args()
    if found := [*check_kuberay(arguments.folder), *check_compose(arguments.compose)]:
        sys.exit("\n".join(found))
    print("The KubeRay manifests and compose.yaml are valid.")


if __name__ == "__main__":
    main()
