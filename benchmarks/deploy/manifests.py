"""Puts the KubeRay files, and the manual's kubectl commands, through a real API server. Also checks compose.yaml.

    python -m benchmarks.deploy.manifests CRD [--compose docker-compose]

CRD is KubeRay's ray.io_rayjobs.yaml, from ray-operator/config/crd/bases in its repository. It needs openssl, etcd,
kube-apiserver and kubectl on PATH. conda-forge has them as etcd, kubernetes-server and kubernetes-client.
No container runs: the operator and the kubelet are stand-ins.
"""

import argparse
import json
import os
import shlex
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import yaml
from ray.scripts.scripts import start

from benchmarks.deploy.kubernetes import LOG, Kubernetes, kubelet_of, pods_of, start_job
from tests.support.guide import ROOT, blocks

DEPLOY = ROOT / "deploy"
GUIDE, REFERENCE = "docs/guides/run-on-a-cluster.md", "docs/cluster.md"
# These wait for a container, or enter one.
NEED_A_KUBELET = ("kubectl cp", "kubectl rollout", "kubectl wait --for=condition=Ready")


def follow(kubernetes, folder, page, heading):
    """Runs the kubectl commands under a heading as they are written, and gives what the last one printed."""
    lines = []
    for block in blocks(page):
        if heading in block.heading and block.path:
            (folder / block.path).write_text(block.text)
        elif heading in block.heading and block.language == "sh":
            lines += block.text.splitlines()
    lines = [line for line in lines if line.startswith("kubectl") and not line.startswith(NEED_A_KUBELET)]
    assert lines, f"{page} has no kubectl command under {heading}"
    for line in lines:
        shell = ["bash", "-o", "pipefail", "-c", line]
        done = subprocess.run(shell, cwd=folder, env=kubernetes.env, capture_output=True, text=True, timeout=120)
        assert not (done.returncode or done.stderr), f"{line}\n{done.stderr}"
        print(f"ran: {line}")
    return done.stdout


def check_pods(kubernetes, pods):
    for name, pod in pods.items():
        assert not (refusal := kubernetes.refusal_of(pod)), f"{name}: {refusal}"
        print(f"admitted: the {name} pod")


def check_that_faults_show(kubernetes):
    text = (DEPLOY / "kuberay/rayjob.yaml").read_text()
    misspelt = yaml.safe_load(text.replace("envFrom", "envfrom"))
    assert "envfrom" in kubernetes.kubectl("create", "--dry-run=server", document=misspelt, check=False).stderr
    job = yaml.safe_load(text)
    del job["spec"]["submitterPodTemplate"], job["spec"]["rayClusterSpec"]["autoscalerOptions"]
    refused = [name for name, pod in pods_of(job).items() if "PodSecurity" in kubernetes.refusal_of(pod)]
    assert refused == ["head", "submitter"], refused
    print("refused, as they must be: a misspelt key, and KubeRay's default autoscaler and submitter")


def logs_as_soon_as_the_job_exists(kubernetes):
    kubernetes.kubectl("wait", "--for=create", "--timeout=2m", "job/evaltune")
    return kubernetes.kubectl("logs", "--follow", "--pod-running-timeout=2m", "job/evaltune", check=False)


def check_kuberay(definition, folder):
    def stored(name):
        return json.loads(kubernetes.kubectl("get", name, "-o", "json").stdout)

    work = shutil.copytree(DEPLOY / "kuberay", folder / "work")
    with Kubernetes(folder) as kubernetes, kubelet_of(kubernetes) as kubelet, ThreadPoolExecutor() as background:
        print(kubernetes.kubectl("version").stdout.strip())
        kubernetes.kubectl("apply", "--server-side", "-f", definition)
        kubernetes.until("get", "rayjobs.ray.io")
        for path in sorted(work.glob("*.yaml")):
            if not path.stem.endswith("-patch"):
                kubernetes.kubectl("apply", "--dry-run=server", "--validate=strict", "-f", path)
                print(f"valid: {path.name}")
        check_that_faults_show(kubernetes)

        follow(kubernetes, work, GUIDE, "Give the cluster your keys")
        operator = background.submit(start_job, kubernetes, "evaltune", kubelet)
        early = background.submit(logs_as_soon_as_the_job_exists, kubernetes)
        assert follow(kubernetes, work, GUIDE, "Start the job") == LOG
        operator.result()
        assert early.result().returncode, "the stand-ins let a reader of the logs come too early"
        print(f"refused, as it must be: logs after waiting only for the Job: {early.result().stderr.strip()}")
        check_pods(kubernetes, pods_of(stored("rayjob/evaltune")))
        follow(kubernetes, work, GUIDE, "Fetch the result")

        follow(kubernetes, work, REFERENCE, "A volume")
        check_pods(kubernetes, {"head with a volume": (head := pods_of(stored("rayjob/evaltune"))["head"])})
        kubernetes.kubectl("get", "pvc", head["volumes"][0]["persistentVolumeClaim"]["claimName"])

        follow(kubernetes, ROOT, REFERENCE, "vLLM")
        check_pods(kubernetes, {"vLLM": stored("deployment/agent-model")["spec"]["template"]["spec"]})


def check_compose(command):
    settings = {"RAY_AUTH_TOKEN": "a", "POSTGRES_PASSWORD": "b", "EVALTUNE_PROJECT": "/c", "OTEL_SERVICE_NAME": "d"}
    result = subprocess.run(
        [*shlex.split(command), "--file", DEPLOY / "compose.yaml", "config", "--format", "json"],
        env={**os.environ, **settings},
        capture_output=True,
        text=True,
    )
    assert not (result.returncode or result.stderr), result.stderr
    for name in ("head", "worker"):
        service = json.loads(result.stdout)["services"][name]
        assert service["environment"]["OTEL_SERVICE_NAME"] == "d", f"{name} does not get the OTEL_* settings"
        start.make_context("start", service["command"][2:])  # parses, and starts nothing
    print("compose.yaml is valid")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("crd", type=Path)
    parser.add_argument("--compose", default="docker compose", help="the Compose command")
    arguments = parser.parse_args()
    check_compose(arguments.compose)
    with tempfile.TemporaryDirectory() as folder:
        check_kuberay(arguments.crd, Path(folder))


if __name__ == "__main__":
    main()
