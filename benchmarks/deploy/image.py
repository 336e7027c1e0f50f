"""Builds the image and the guide's project image with Buildah, and runs the RayJob's entrypoint in them.

    python -m benchmarks.deploy.image build FOLDER [--stand-in-base]
    python -m benchmarks.deploy.image run FOLDER

FOLDER holds the images. It needs root, Buildah and SeaweedFS's `weed`. Where no registry can be reached,
--stand-in-base makes the base from Debian and conda-forge's Python, with debootstrap and micromamba.

`run` starts three new containers in turn, each a Ray cluster of one node. The first is evicted, the second gets
`evaltune stop`, and the third finishes the run. The model is simulated, and nothing but loopback is needed.
"""

import argparse
import os
import re
import secrets
import shutil
import ssl
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import yaml

import evaltune
from tests.support.command import cli, wait_until
from tests.support.guide import ROOT, blocks
from tests.support.held import Held
from tests.support.s3 import BUCKET, s3_server
from tests.support.server import ModelServer
from tests.support.starter_model import starter_model

DOCKERFILE = ROOT / "deploy/Dockerfile"
JOB = yaml.safe_load((ROOT / "deploy/kuberay/rayjob.yaml").read_text())["spec"]
PROJECT_IMAGE = "router"


class Buildah:
    def __init__(self, folder):
        self.command = ["buildah", f"--root={folder}/images", f"--runroot={folder}/state", "--storage-driver=vfs"]

    def __call__(self, *arguments):
        done = subprocess.run([*self.command, *map(str, arguments)], check=True, stdout=subprocess.PIPE, text=True)
        return done.stdout.strip()

    def build(self, tag, *arguments):
        subprocess.run([*self.command, "bud", "--isolation=chroot", f"--tag={tag}", *arguments], check=True)

    @contextmanager
    def container(self, image):
        name = self("from", "--pull-never", image)
        try:
            yield name
        finally:
            self("rm", name)


def make_stand_in_base(buildah):
    tag, version = re.search(r"^FROM (python:([\d.]+)\S*)", DOCKERFILE.read_text(), re.MULTILINE).groups()
    with buildah.container("scratch") as container:
        root = Path(buildah("mount", container))
        subprocess.run(["debootstrap", "--variant=minbase", "bookworm", root], check=True, stdout=subprocess.DEVNULL)
        shutil.rmtree(root / "usr/local")
        place = [f"--prefix={root}/usr/local", "--relocate-prefix=/usr/local", "--always-copy"]
        packages = ["--channel=conda-forge", f"python={version}", "pip"]
        subprocess.run(["micromamba", "create", "--yes", "--quiet", *place, *packages], check=True)
        # pip then trusts what this machine trusts.
        shutil.copy(ssl.get_default_verify_paths().cafile, root / "etc/trusted.pem")
        path = "PATH=/usr/local/bin:/usr/local/sbin:/usr/sbin:/usr/bin:/sbin:/bin"
        buildah("config", "--env=PIP_CERT=/etc/trusted.pem", "--env=LANG=C.UTF-8", f"--env={path}", container)
        buildah("commit", "--quiet", container, f"docker.io/library/{tag}")


def build(folder, stand_in):
    buildah = Buildah(folder)
    if stand_in and "library/python" not in buildah("images"):
        make_stand_in_base(buildah)
    buildah.build("evaltune", *["--pull-never"] * stand_in, f"--file={DOCKERFILE}", ROOT)
    shutil.rmtree(project := folder / "router", ignore_errors=True)
    assert cli("init", project).returncode == 0
    (project / ".env").write_text("ANTHROPIC_API_KEY=never-in-the-image\n")
    for block in blocks("docs/guides/run-on-a-cluster.md"):
        if block.path:
            (project / block.path).write_text(block.text)
    buildah.build(PROJECT_IMAGE, "--pull-never", project)
    print(buildah("images"))


@contextmanager
def head_pod(buildah, settings, entrypoint):
    """A new container with processes of its own. It submits the job, and then runs the hook that it reads."""
    script = f"""
        set -e
        test "$(id -u)" = 1000 && test -z "$(find /project -name '*.env')"
        ray kuberay-autoscaler --help >/dev/null
        ray start --head --num-cpus=1 --object-store-memory=100000000 >/dev/null
        ray job submit --address=http://127.0.0.1:8265 -- {entrypoint} &
        read hook
        wget -q -O- http://127.0.0.1:8265/api/gcs_healthz | grep -q success
        $hook
        wait $!
    """
    # The last setting keeps Ray on loopback.
    ray = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(16), "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    options = ["--isolation=chroot", *(f"--env={name}={value}" for name, value in (settings | ray).items())]
    own_processes = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with buildah.container(PROJECT_IMAGE) as container:
        command = [*own_processes, *buildah.command, "run", *options, container, "--", "bash", "-lc", script]
        with subprocess.Popen(command, **pipes) as pod:
            try:
                yield pod
            finally:
                pod.kill()


def run(folder):
    def attempt(ending, expected):
        provider.handler = Held(starter_model, first=4) if ending else starter_model
        with head_pod(Buildah(folder), settings, entrypoint) as pod:
            hook = "true"
            if ending:
                wait_until(lambda: provider.handler.holding or pod.poll() is not None, 900)
                assert provider.handler.holding, pod.stdout.read()
                provider.handler.release(after=20)
            if ending == "evicted":
                hook = "evaltune-drain"
            elif ending == "stopped":
                evaltune.stop(evaltune.runs(output)[0].folder)
            said, _ = pod.communicate(f"{hook}\n", 900)
        assert re.search(expected, said, re.DOTALL), said
        [listed] = evaltune.runs(output)
        print(f"{ending or 'left alone'}: the run is {listed.state} after {len(provider.requests)} calls")
        return listed

    output = f"s3://{BUCKET}/evaltune"
    entrypoint = JOB["entrypoint"].replace("s3://my-bucket/evaltune", output)
    with tempfile.TemporaryDirectory() as data, s3_server(Path(data)) as settings, ModelServer(None) as provider:
        os.environ |= settings
        settings |= {"ANTHROPIC_API_KEY": "made-up-key-0123456789", "ANTHROPIC_BASE_URL": provider.url}
        attempt("evicted", "failed with exit code 143")
        attempt("stopped", "stopped [0-9a-f]{12}.*Job '\\w+' succeeded")
        finished = attempt(None, "Improved.*Job '\\w+' succeeded")
        assert finished.calls == len(provider.requests) and provider.repeated() == 0
        applied = cli("apply", finished.id, "-o", output, "--yes", cwd=folder / "router", env=os.environ | settings)
        assert applied.returncode == 0, applied.stderr
    print("No call was repeated, and the result was applied outside the containers.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", choices=["build", "run"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--stand-in-base", action="store_true")
    arguments = parser.parse_args()
    if arguments.step == "build":
        build(arguments.folder.resolve(), arguments.stand_in_base)
    else:
        run(arguments.folder.resolve())


if __name__ == "__main__":
    main()
