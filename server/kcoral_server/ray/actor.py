"""All that runs inside Ray's own processes.

The module is sent by value and imports nothing of ours, so a node that lacks us can say so.
"""

import contextlib
import os
import subprocess
import sys
import tempfile

import ray

Answer = tuple[bytes, str, bool]
"""The line that was printed, or else why there was none, and whether our code can be imported."""


class SlotActor:
    """A Ray actor that starts a slot's agent.

    Until the server has connected to it, the agent lives only while the pipe kept here is open.
    """

    def open(self, config: bytes) -> tuple[str, list[str], Answer]:
        """Start the agent. Returns the node, the GPUs that Ray chose, and the agent's answer."""
        self._agent, answer = _run(config, "serve", ray.util.get_node_ip_address())
        return ray.get_runtime_context().get_node_id(), list(map(str, ray.get_gpu_ids())), answer


def probe(config: bytes) -> Answer:
    """A Ray task that asks what its node has. The answer is a `NodeInfo`."""
    return _run(config, "survey")[1]


def _run(config: bytes, *arguments: str) -> tuple["subprocess.Popen[bytes]", Answer]:
    """Run `python -m kcoral_server.ray` with `config` as its input, and read its answer."""
    with tempfile.TemporaryFile() as errors:
        process = subprocess.Popen(
            [sys.executable, "-m", "kcoral_server.ray", *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            bufsize=0,
            cwd="/",
            env=_environment(),
            start_new_session=True,
        )
        assert process.stdin and process.stdout
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(config + b"\n")
        line = process.stdout.readline()
        status = process.wait()
        stderr = os.pread(errors.fileno(), 1 << 20, 0).decode(errors="replace")
    check = [sys.executable, "-c", "import kcoral_server.ray.agent"]
    is_installed = bool(line) or not subprocess.run(check, cwd="/", capture_output=True).returncode
    last_error = stderr.strip().rpartition("\n")[2] or f"exit status {status}"
    return process, (line, last_error, is_installed)


def _environment() -> dict[str, str]:
    """This process's environment, less Ray's token and debugger, and its limit of one thread."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    env.pop("PYTHONBREAKPOINT", None)
    if env.get("OMP_NUM_THREADS") == "1":
        del env["OMP_NUM_THREADS"]
    return env
