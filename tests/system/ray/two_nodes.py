"""A real Ray cluster on this machine. Each node has its own `KCORAL_HOME`."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from subprocess import PIPE
from unittest import mock

import psutil

from tests.support.paths import SUPPORT

_OTHER_JOB = """
import json, sys, time, ray
_, address, node, *shares = sys.argv
ray.init(address, log_to_driver=False)

def ask(share):
    on_node = [{"ray.io/node-id": node}]
    group = ray.util.placement_group([{"GPU": float(share)}], bundle_label_selector=on_node)
    while True:
        found = ray.util.placement_group_table(group)
        if found["stats"]["scheduling_state"] in ("FINISHED", "NO_RESOURCES"):
            return found["state"]
        time.sleep(0.02)

print(json.dumps(list(map(ask, shares))), flush=True)
sys.stdin.read()
"""


def require_namespace():
    """Refuse to go on where Ray could reach anything but loopback."""
    interfaces = {name for name, state in psutil.net_if_stats().items() if state.isup}
    assert interfaces == {"lo"}, "run this through test_ray.py"
    assert (Path.home() / "ray_bootstrap_config.yaml").exists()
    assert os.environ["RAY_USAGE_STATS_ENABLED"] == "0"


class Cluster:
    """`head` declares one H100. `twin` has two cards that a simulated driver describes."""

    def __init__(self, folder):
        require_namespace()
        from ray import cluster_utils

        self._folder, self._nodes = folder, {}
        self._ray = cluster_utils.Cluster(shutdown_at_exit=False)
        self.nvml = folder / "nvml"
        self.nvml.mkdir()
        shutil.copy(SUPPORT / "fake_nvml.py", self.nvml / "pynvml.py")
        self.add("head", 1, "H100", include_dashboard=False)
        self.add("twin", 2, "S80", self.nvml)
        self.address = self._ray.address

    def add(self, name, gpus, accelerator, python_path="", env=(), **options):
        home = str(self._folder / name)
        with mock.patch.dict(os.environ, env, KCORAL_HOME=home, PYTHONPATH=str(python_path)):
            self._nodes[name] = self._ray.add_node(
                node_name=name,
                node_ip_address="127.0.0.1",
                num_gpus=gpus,
                resources={f"accelerator_type:{accelerator}": 1},
                labels={"ray.io/accelerator-type": accelerator},
                **options,
            )

    def remove(self, name):
        """Stop Ray on a node, as `ray stop` or the autoscaler does."""
        self._ray.remove_node(self._nodes.pop(name), allow_graceful=True)

    @contextlib.contextmanager
    def memory_is_full(self):
        """Have this namespace's /proc/meminfo say so. That is what Ray's memory monitor reads."""
        text = Path("/proc/meminfo").read_text()
        text = re.sub(r"((?:MemFree|MemAvailable): *)\d+", r"\g<1>1000", text)
        (full := self._folder / "meminfo").write_text(text)
        subprocess.run(["mount", "--bind", full, "/proc/meminfo"], check=True)
        try:
            yield
        finally:
            subprocess.run(["umount", "--lazy", "/proc/meminfo"], check=True)

    def actors(self):
        """The processes of the server's actors."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if "".join(process.cmdline()).startswith("ray::SlotActor"):
                    found.append(process)
        return found

    def agent_folders(self):
        return list(self._folder.glob("*/seats/*"))

    def agents(self, name=""):
        """They are no one's children."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                is_agent = process.cmdline()[2:4] == ["kcoral_server.ray", "serve"]
                # A process that is exiting has lost its environment, and counts as gone.
                home = process.environ().get("KCORAL_HOME") if is_agent else None
                if home and home.endswith(name):
                    found.append(process)
        return found

    def processes(self, name):
        started = self._nodes[name].all_processes.values()
        roots = [psutil.Process(each.process.pid) for kind in started for each in kind]
        roots += self.agents(name)
        return [each for root in roots for each in (root, *root.children(recursive=True))]

    def signal(self, name, number):
        for process in self.processes(name):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    @contextlib.contextmanager
    def other_job(self, name, *shares):
        """Have another Ray job ask for these shares of a node's GPUs. Gives the state of each."""
        command = [sys.executable, "-c", _OTHER_JOB, self.address, self._nodes[name].node_id]
        with subprocess.Popen([*command, *map(str, shares)], stdin=PIPE, stdout=PIPE) as job:
            yield json.loads(job.stdout.readline())

    def demand(self):
        """What the autoscaler is told cannot be placed."""
        from ray.autoscaler.v2.sdk import get_cluster_resource_state

        pending = get_cluster_resource_state(self._gcs).pending_gang_resource_requests
        return [dict(each.resources_bundle) for group in pending for each in group.requests]

    @property
    def _gcs(self):
        return self._nodes["head"].get_gcs_client()

    def close(self):
        self._ray.shutdown()
