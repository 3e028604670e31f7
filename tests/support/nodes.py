"""A head and a worker node from `ray start`, with one CPU each."""

import contextlib
import subprocess
import tempfile
from pathlib import Path

import psutil

from tests.support.processes import free_port, wait_until

# `ray start --address` refuses to run while Ray is held to loopback. This lifts only the refusal.
_COMMAND = """#!{folder}/python
import types
from ray.scripts import scripts
constants = vars(scripts.ray_constants) | {{"ENABLE_RAY_CLUSTER": True}}
scripts.ray_constants = types.SimpleNamespace(**constants)
scripts.main()
"""


def write_ray_command(folder):
    (folder / "ray").write_text(_COMMAND.format(folder=folder))
    (folder / "ray").chmod(0o755)
    return folder / "ray"


@contextlib.contextmanager
def started_nodes(ray, env):
    """Yield the dashboard's address. Only the processes started here are ended."""
    gcs, dashboard, nodes = free_port(), free_port(), []

    def start(*options):
        ports = [f"--dashboard-agent-listen-port={free_port()}"]
        small = ["--num-cpus=1", "--num-gpus=0", "--object-store-memory=100000000"]
        with tempfile.NamedTemporaryFile() as log:
            command = [ray, "start", "--block", *small, *ports, *options]
            nodes.append(subprocess.Popen(command, env=env, stdout=log, stderr=log))
            said = Path(log.name).read_text
            wait_until(lambda: "--block" in said() or nodes[-1].poll() is not None, timeout=200)
            assert nodes[-1].poll() is None, said()

    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        env = env | {"RAY_TMPDIR": folder, "PYTHONUNBUFFERED": "1"}
        try:
            client = f"--ray-client-server-port={free_port()}"
            start("--head", f"--port={gcs}", f"--dashboard-port={dashboard}", client)
            start(f"--address=127.0.0.1:{gcs}")
            yield f"http://127.0.0.1:{dashboard}"
        finally:
            for node in [node for node in reversed(nodes) if node.poll() is None]:
                parent = psutil.Process(node.pid)
                for process in [parent, *parent.children(recursive=True)]:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.kill()
                node.wait()
