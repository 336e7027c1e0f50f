"""A real Kubernetes API server on loopback, and stand-ins for the KubeRay operator and a kubelet."""

import contextlib
import copy
import http.server
import json
import os
import secrets
import socket
import ssl
import subprocess
import threading
import time

NAMESPACE = "restricted"
LOG = "the run's progress\n"


class Kubernetes:
    """Its default namespace enforces Pod Security `restricted`. `env` leads kubectl to it, and to no other."""

    def __init__(self, folder):
        self._folder, self._stack = folder, contextlib.ExitStack()
        self.env = {"PATH": os.environ["PATH"], "HOME": str(folder), "KUBECONFIG": str(folder / "config")}
        self.key, self.certificate = folder / "key.pem", folder / "certificate.pem"

    def __enter__(self):
        with self._stack:
            self._start()
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def kubectl(self, *arguments, document=None, check=True):
        command = ["kubectl", *map(str, arguments), *["--validate=strict", "-f", "-"] * bool(document)]
        done = subprocess.run(command, input=json.dumps(document), env=self.env, capture_output=True, text=True)
        assert not (check and done.returncode), done.stderr
        return done

    def until(self, *arguments):
        deadline = time.monotonic() + 300
        while self.kubectl(*arguments, check=False).returncode:
            assert time.monotonic() < deadline, (self._folder / "kube-apiserver.log").read_text()[-2000:]
            time.sleep(2)

    def create(self, kind, name, spec, **metadata):
        version = "batch/v1" if kind == "Job" else "v1"
        document = {"apiVersion": version, "kind": kind, "metadata": {"name": name, **metadata}, "spec": spec}
        return json.loads(self.kubectl("create", "-o", "json", document=document).stdout)

    def refusal_of(self, pod):
        document = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "trial"}, "spec": pod}
        return self.kubectl("create", "--dry-run=server", document=document, check=False).stderr

    def set_status(self, name, **status):
        self.kubectl("patch", name, "--subresource=status", "--type=merge", "-p", json.dumps({"status": status}))

    def _start(self):
        store, peer, port, token = _free_port(), _free_port(), _free_port(), secrets.token_hex(16)
        (self._folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
        subject = ["-subj", "/CN=loopback", "-addext", "subjectAltName=IP:127.0.0.1"]
        files = ["-keyout", self.key, "-out", self.certificate]
        openssl = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject, *files]
        subprocess.run(openssl, check=True, capture_output=True)
        self._serve(
            "etcd",
            f"--data-dir={self._folder}/etcd",
            f"--listen-client-urls=http://127.0.0.1:{store}",
            f"--advertise-client-urls=http://127.0.0.1:{store}",
            f"--listen-peer-urls=http://127.0.0.1:{peer}",
        )
        self._serve(
            "kube-apiserver",
            f"--etcd-servers=http://127.0.0.1:{store}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            f"--secure-port={port}",
            f"--tls-cert-file={self.certificate}",
            f"--tls-private-key-file={self.key}",
            f"--token-auth-file={self._folder}/tokens",
            f"--service-account-key-file={self.key}",
            f"--service-account-signing-key-file={self.key}",
            "--service-account-issuer=loopback",
            "--service-cluster-ip-range=10.96.0.0/24",
            "--endpoint-reconciler-type=none",
        )
        server = [f"--server=https://127.0.0.1:{port}", f"--certificate-authority={self.certificate}"]
        self.kubectl("config", "set-cluster", "own", *server)
        self.kubectl("config", "set-credentials", "own", f"--token={token}")
        self.kubectl("config", "set-context", "own", "--cluster=own", "--user=own", f"--namespace={NAMESPACE}")
        self.kubectl("config", "use-context", "own")
        self.until("get", "--raw=/readyz")
        self.create("Namespace", NAMESPACE, {}, labels={"pod-security.kubernetes.io/enforce": "restricted"})
        self.kubectl("create", "serviceaccount", "default")

    def _serve(self, *command):
        log = self._stack.enter_context((self._folder / f"{command[0]}.log").open("w"))
        process = self._stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log, env=self.env))
        self._stack.callback(process.kill)


def pods_of(job):
    """The pods that KubeRay makes for a RayJob, with the containers that its source adds to them."""
    cluster = copy.deepcopy(job["spec"]["rayClusterSpec"])
    pods = {"head": cluster["headGroupSpec"]["template"]["spec"]}
    image = pods["head"]["containers"][0]["image"]
    if cluster.get("enableInTreeAutoscaling"):
        context = cluster.get("autoscalerOptions", {}).get("securityContext")
        pods["head"]["containers"].append({"name": "autoscaler", "image": image, "securityContext": context})
    for group in cluster["workerGroupSpecs"]:
        pod = pods[group["groupName"]] = group["template"]["spec"]
        inherited = {key: pod["containers"][0].get(key) for key in ("image", "securityContext")}
        pod["initContainers"] = [{"name": "wait-gcs-ready", **inherited}]
    default = {"restartPolicy": "Never", "containers": [{"name": "ray-job-submitter", "image": image}]}
    return pods | {"submitter": job["spec"].get("submitterPodTemplate", {}).get("spec", default)}


def start_job(kubernetes, name, kubelet):
    """Goes slowly through the states of a new RayJob: no Job, a pod whose container is being created, and running."""
    kubernetes.kubectl("wait", "--for=create", "--timeout=2m", f"rayjob/{name}")
    job = json.loads(kubernetes.kubectl("get", f"rayjob/{name}", "-o", "json").stdout)
    kubernetes.set_status(f"rayjob/{name}", jobDeploymentStatus="Initializing")
    time.sleep(3)
    template = kubernetes.create("Job", name, {"template": {"spec": pods_of(job)["submitter"]}})["spec"]["template"]
    kubernetes.create("Pod", name, template["spec"] | {"nodeName": "node"}, labels=template["metadata"]["labels"])
    kubernetes.set_status(f"rayjob/{name}", jobDeploymentStatus="Running")
    time.sleep(5)
    kubelet.started = True
    kubernetes.set_status(f"pod/{name}", phase="Running")
    kubernetes.set_status(f"rayjob/{name}", jobStatus="RUNNING")


@contextlib.contextmanager
def kubelet_of(kubernetes):
    """A node that serves a container's log once `started` is set, and until then refuses as a kubelet does."""

    class Logs(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if server.started else 400)
            self.end_headers()
            self.wfile.write(LOG.encode() if server.started else b"container is waiting to start: ContainerCreating")

        def log_message(self, *_):
            pass

    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(kubernetes.certificate, kubernetes.key)
    with http.server.HTTPServer(("127.0.0.1", 0), Logs) as server:
        server.started, server.socket = False, tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        kubernetes.create("Node", "node", {})
        kubernetes.set_status(
            "node/node",
            addresses=[{"type": "InternalIP", "address": "127.0.0.1"}],
            daemonEndpoints={"kubeletEndpoint": {"Port": server.server_port}},
        )
        yield server
        server.shutdown()


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]
