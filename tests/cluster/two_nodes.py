"""A real Ray cluster on this machine. Each node has its own `KCORAL_HOME`."""

import contextlib
import os
import shutil
from pathlib import Path

import psutil


class Cluster:
    """`head` declares one H100. `twin` has two cards that a simulated driver describes."""

    def __init__(self, folder):
        interfaces = {name for name, state in psutil.net_if_stats().items() if state.isup}
        assert interfaces == {"lo"}, "run this through test_ray.py"
        assert (Path.home() / "ray_bootstrap_config.yaml").exists()
        assert os.environ["RAY_USAGE_STATS_ENABLED"] == "0"
        from ray import cluster_utils

        self._folder, self._nodes = folder, {}
        self._ray = cluster_utils.Cluster(shutdown_at_exit=False)
        self.nvml = folder / "nvml"
        self.nvml.mkdir()
        shutil.copy(Path(__file__).parents[1] / "support/fake_nvml.py", self.nvml / "pynvml.py")
        self.add("head", 1, "H100", include_dashboard=False)
        self.add("twin", 2, "S80", self.nvml)
        self.address = self._ray.address

    def add(self, name, gpus, accelerator, python_path="", **options):
        os.environ.update(KCORAL_HOME=str(self._folder / name), PYTHONPATH=str(python_path))
        try:
            self._nodes[name] = self._ray.add_node(
                node_name=name,
                node_ip_address="127.0.0.1",
                num_gpus=gpus,
                resources={f"accelerator_type:{accelerator}": 1},
                labels={"ray.io/accelerator-type": accelerator},
                **options,
            )
        finally:
            del os.environ["KCORAL_HOME"], os.environ["PYTHONPATH"]

    def seats(self):
        return list(self._folder.glob("*/seats/*"))

    def agents(self, name=""):
        """They are no one's children."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                is_agent = process.cmdline()[2:4] == ["kcoral_server.cluster", "serve"]
                if is_agent and process.environ()["KCORAL_HOME"].endswith(name):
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

    def plan(self, **groups):
        """Tell Ray of node groups, as its autoscaler does."""
        from ray.core.generated.autoscaler_pb2 import ClusterConfig

        config = ClusterConfig()
        for name, resources in groups.items():
            config.node_group_configs.add(name=name, resources=resources, max_count=1)
        self._gcs.report_cluster_config(config.SerializeToString())

    def demand(self):
        """What the autoscaler is told cannot be placed."""
        from ray.autoscaler.v2.sdk import get_cluster_resource_state

        pending = get_cluster_resource_state(self._gcs).pending_resource_requests
        return [dict(each.request.resources_bundle) for each in pending]

    @property
    def _gcs(self):
        return self._nodes["head"].get_gcs_client()

    def close(self):
        self._ray.shutdown()
