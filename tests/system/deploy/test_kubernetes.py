"""The manifests, against a real API server, scheduler and controller manager."""

import base64
import contextlib
import json
import os
import re
import shutil
import subprocess
import urllib.request
from pathlib import Path

import pytest
import yaml

from tests.support.notebook import BIN
from tests.support.programs import require
from tests.support.server import Server, command
from tests.system.deploy import files
from tests.system.deploy.control_plane import ControlPlane
from tests.system.deploy.files import MANIFESTS, ROOT
from tests.system.deploy.secret_volume import SecretVolume

pytestmark = pytest.mark.xdist_group("kubernetes")

GPU = "nvidia.com/gpu"
STRICT = "--dry-run=server", "--validate=strict"


def node(name, cpus, gpus=0, *, tainted=False):
    room = {"cpu": cpus, "memory": f"{4 * cpus}Gi", "pods": 20, GPU: gpus}
    labels = {"kubernetes.io/hostname": name} | ({f"{GPU}.present": "true"} if gpus else {})
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": labels},
        "spec": {"taints": [{"key": GPU, "effect": "NoSchedule"}] if tainted else []},
        "status": {"capacity": room, "allocatable": room},
    }


def slices():
    (settings,) = files.documents("time-slicing.yaml")[0]["data"].values()
    (shared,) = yaml.safe_load(settings)["sharing"]["timeSlicing"]["resources"]
    assert shared["name"] == GPU
    return shared["replicas"]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """The CPU node is the smallest, so that the scheduler would rather use any other."""
    with contextlib.closing(ControlPlane(tmp_path_factory.mktemp("kubernetes"))) as cluster:
        cluster.start()
        cluster.create(node("cpu", cpus=2))
        cluster.create(node("tainted", cpus=64, gpus=1, tainted=True))
        cluster.create(node("sliced", cpus=64, gpus=slices()))
        yield cluster


@pytest.fixture(scope="module")
def servers(cluster):
    """The nodes that the DaemonSet's pods are bound to."""
    cluster.kubectl("apply", f"--filename={MANIFESTS / 'server.yaml'}")
    wanted = cluster.wait_for(
        lambda: cluster.get("daemonset/kcoral-server")["status"]["desiredNumberScheduled"]
    )
    return bound(cluster, "app.kubernetes.io/name=kcoral-server", wanted)


def bound(cluster, selector, count):
    def nodes():
        pods = cluster.get("pods", f"--selector={selector}")["items"]
        names = sorted(filter(None, (pod["spec"].get("nodeName") for pod in pods)))
        return len(names) >= count and names

    return cluster.wait_for(nodes)


def test_every_manifest_is_valid(cluster):
    cluster.kubectl("create", "namespace", "trial")
    things = [each for path in MANIFESTS.glob("*.yaml") for each in files.documents(path.name)]
    built_in = [thing for thing in things if thing["kind"] != "RayCluster"]
    assert {thing["kind"] for thing in built_in} == {"ConfigMap", "DaemonSet", "Job", "Service"}
    for thing in built_in:
        cluster.create(thing, "--namespace=trial", *STRICT)
    misspelt = json.dumps(built_in).replace("hostPort", "hostport")
    listed = f'{{"apiVersion": "v1", "kind": "List", "items": {misspelt}}}'
    refused = cluster.attempt("create", "--namespace=trial", "--filename=-", *STRICT, stdin=listed)
    assert re.search("unknown field .*hostport", refused.stderr)


def test_the_pods_of_the_ray_cluster_are_valid(cluster):
    """The rest of a RayCluster has no schema until KubeRay is installed."""
    for template in files.ray_templates():
        metadata = {"name": "ray", **template.get("metadata", {})}
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]}
        assert "created" in cluster.create(pod, *STRICT)


def test_each_gpu_node_gets_a_server(servers):
    assert servers == ["sliced", "tainted"]


def test_the_job_goes_to_a_node_with_no_gpu(cluster):
    cluster.kubectl("apply", f"--filename={MANIFESTS / 'job.yaml'}")
    assert bound(cluster, "job-name=kcoral-notebook", 1) == ["cpu"]


def test_the_fourth_pod_waits_for_a_time_slice(cluster, servers):
    def ask_for_a_slice(name):
        container = {"name": "main", "image": "any", "resources": {"limits": {GPU: 1}}}
        metadata = {"name": name, "labels": {"role": "neighbour"}}
        spec = {"containers": [container], "nodeSelector": {"kubernetes.io/hostname": "sliced"}}
        cluster.create({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})

    assert servers.count("sliced") == 1
    ask_for_a_slice("second")
    ask_for_a_slice("third")
    assert bound(cluster, "role=neighbour", 2) == ["sliced"] * 2
    ask_for_a_slice("fourth")
    (verdict,) = cluster.wait_for(lambda: cluster.get("pod/fourth")["status"].get("conditions"))
    assert verdict["reason"] == "Unschedulable" and f"Insufficient {GPU}" in verdict["message"]
    cluster.kubectl("delete", "pod/second", "--force", "--wait=false")
    cluster.wait_for(lambda: cluster.get("pod/fourth")["spec"].get("nodeName") == "sliced")


class Deployment:
    """The DaemonSet's command as a process, with the keys that its operator has published."""

    def __init__(self, cluster, folder):
        self._cluster, self._folder = cluster, folder
        self._volume = SecretVolume(folder / "volume")
        pod = files.pod("server.yaml")
        (self.container,) = pod["containers"]
        (self._keys,) = (volume for volume in pod["volumes"] if "secret" in volume)

    def token(self, *args):
        """Run `kcoral-jupyter token` at the operator's desk, and publish the outcome."""
        cluster, home = self._cluster, self._folder / "operator"
        printed = command(home, "token", *args).stdout
        env = cluster.env | {"KCORAL_HOME": str(home)}
        subprocess.run([MANIFESTS / "publish-keys.sh"], env=env, check=True)
        self._volume.update(cluster.get("secret", self._keys["secret"]["secretName"]))
        return printed

    def start(self):
        folder, home = self._folder, self._folder / "home"
        mounts = {each["name"]: Path(each["mountPath"]) for each in self.container["volumeMounts"]}
        target = home / mounts[self._keys["name"]].relative_to(files.image_home())
        self.cli = self._volume.mounted_at(target)
        (folder / "driver").mkdir()
        shutil.copy(ROOT / "tests/support/fake_nvml.py", folder / "driver/pynvml.py")
        flags = *self.container["args"][2:], "--host=127.0.0.1", "--port=0", "--metrics-port=0"
        self.server = Server(home, *flags, cli=self.cli, PYTHONPATH=str(folder / "driver"))
        return self.server


@pytest.fixture
def deployment(cluster, tmp_path, cleanup):
    """`batch` is its first token."""
    deployment = Deployment(cluster, tmp_path)
    deployment.batch = deployment.token("create", "batch")
    cleanup(deployment.start())
    return deployment


def test_the_job_runs_its_notebook_on_the_server(cluster, deployment, tmp_path):
    def value(source):
        ((kind, where),) = source.items()
        text = cluster.get(kind.removesuffix("KeyRef"), where["name"])["data"][where["key"]]
        return base64.b64decode(text).decode() if kind == "secretKeyRef" else text

    # The cards are made up, so torch would be refused on one.
    text = (ROOT / "notebooks/quickstart.ipynb").read_text()
    notebook = tmp_path / "notebook.ipynb"
    notebook.write_text(text.replace('"%kcoral_connect"', '"%kcoral_connect --gpus 0"'))
    cluster.kubectl(
        *("create", "secret", "generic", "kcoral-token", "--from-file=token=/dev/stdin"),
        stdin=deployment.batch,
    )
    cluster.kubectl(
        *("create", "configmap", "kcoral-notebook", f"--from-literal=url={deployment.server.url}"),
        f"--from-file={notebook}",
    )
    pod, inputs, work = files.pod("job.yaml"), tmp_path / "input", tmp_path / "work"
    (container,), (volume,) = pod["containers"], pod["volumes"]
    inputs.mkdir()
    work.mkdir()
    for name, text in cluster.get("configmap", volume["configMap"]["name"])["data"].items():
        (inputs / name).write_text(text)
    mount = container["volumeMounts"][0]["mountPath"]
    program, *args = (word.replace(mount, str(inputs)) for word in container["args"])
    env = {each["name"]: value(each["valueFrom"]) for each in container["env"]}
    env = os.environ | env | {"KCORAL_HOME": str(tmp_path / "client")}

    ran = subprocess.run([BIN / program, *args], cwd=work, env=env, capture_output=True, text=True)

    assert ran.returncode == 0 and "2000 predictions" in ran.stderr, ran.stderr
    assert deployment.batch.strip() not in ran.stdout + ran.stderr + deployment.server.console
    listed = deployment.server.ask("sessions", "--json", token=deployment.batch)
    assert [session["owner"] for session in json.loads(listed.stdout)] == ["batch"]


def test_a_running_server_follows_its_secret(deployment, open_notebook):
    server = deployment.server
    server.token = deployment.token("create", "alice").strip()
    notebook = open_notebook(server)
    cell = notebook.start_remote("import time\nprint('busy')\ntime.sleep(600)", "busy")

    assert "alice" in command(server.home, "token", "list", cli=deployment.cli).stdout
    in_the_pod = command(server.home, "token", "revoke", "alice", cli=deployment.cli)
    assert in_the_pod.returncode == 1 and "revoke it where that is made" in in_the_pod.stderr

    deployment.token("revoke", "batch")
    assert "wrong or revoked" in server.ask("sessions", token=deployment.batch).stderr
    assert list(server.statuses(server.token).values()) == ["active"]
    deployment.token("revoke", "alice")
    assert "revoked" in notebook.finish(cell).traceback


def test_the_probes_pass_and_workers_cannot_see_the_keys(deployment, open_notebook):
    require("bwrap")
    server = deployment.server
    context = re.search(r"Metrics: (\S+)/metrics", server.console)[1]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert direct.open(context + deployment.container[probe]["httpGet"]["path"]).status == 200
    server.token = deployment.batch
    key = server.home / "server" / "key.json"
    assert Path(f"/proc/{server.process.pid}/root{key}").exists()
    looked = open_notebook(server).remote(f"import os\nos.path.exists({str(key)!r})")
    assert looked.result == "False"
