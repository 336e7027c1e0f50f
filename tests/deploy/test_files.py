"""What the files of deploy/ must agree on. `benchmarks.deploy` runs them through real tools."""

import re
from pathlib import Path

import yaml

from benchmarks.deploy.kubernetes import pods_of
from evaltune.spec.schema.agent import Execution

DEPLOY = Path(__file__).parents[2] / "deploy"
DOCKERFILE = (DEPLOY / "Dockerfile").read_text()
STOP_WAIT = "RAY_JOB_STOP_WAIT_TIME_S"


def documents(name):
    return list(yaml.safe_load_all((DEPLOY / name).read_text()))


[JOB], [COMPOSE] = documents("kuberay/rayjob.yaml"), documents("compose.yaml")


def test_every_way_to_stop_waits_longer_than_a_call_can_take():
    pods, services = pods_of(JOB), COMPOSE["services"]
    settings = {entry["name"]: entry["value"] for entry in pods["head"]["containers"][0]["env"]}
    in_image = re.search(rf"^ENV {STOP_WAIT}=(\d+)", DOCKERFILE, re.MULTILINE)[1]
    seconds = [in_image, settings[STOP_WAIT], services["head"]["environment"][STOP_WAIT]]
    for pod, service in ((pods["head"], services["head"]), (pods["workers"], services["worker"])):
        seconds += [pod["terminationGracePeriodSeconds"], service["stop_grace_period"].removesuffix("s")]
        hook = pod["containers"][0]["lifecycle"]["preStop"]["exec"]["command"]
        assert hook == service["entrypoint"] == ["evaltune-drain"]
    assert min(map(int, seconds)) >= Execution().llm_timeout + 30


def test_every_pod_meets_pod_security_restricted():
    [files], [vllm, _] = documents("kuberay/files.yaml"), documents("kuberay/vllm.yaml")
    for pod in (*pods_of(JOB).values(), files["spec"], vllm["spec"]["template"]["spec"]):
        assert pod["securityContext"]["runAsNonRoot"]
        assert pod["securityContext"]["seccompProfile"] == {"type": "RuntimeDefault"}
        for container in pod["containers"] + pod.get("initContainers", []):
            assert container["securityContext"] == {
                "allowPrivilegeEscalation": False,
                "capabilities": {"drop": ["ALL"]},
            }


def test_the_image_has_the_ray_and_the_extra_that_the_rayjob_needs():
    arguments = dict(re.findall(r"^ARG (\w+)=(.*)", DOCKERFILE, re.MULTILINE))
    assert arguments["RAY"] == JOB["spec"]["rayClusterSpec"]["rayVersion"]
    assert " -o s3://" in JOB["spec"]["entrypoint"] and "s3" in arguments["EXTRAS"].split(",")
