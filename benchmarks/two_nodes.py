"""A Ray cluster of two nodes on 127.0.0.1, for a script that has called `stay_on_loopback`."""

import os
import socket
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil


@contextmanager
def two_nodes():
    """Yield the cluster's address. Each node has room for one worker."""
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp") as home:  # Its sockets need a short path.
        # Without this file Ray asks the clouds' metadata services where it runs, even with usage statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ |= {"HOME": home, "RAY_TMPDIR": home, "RAY_USAGE_STATS_ENABLED": "0"}
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # On any system, this keeps Ray to 127.0.0.1.
        os.environ |= {"RAY_worker_niceness": "0"}  # On a busy machine, workers would otherwise get next to no time.
        from ray.cluster_utils import Cluster

        cluster = Cluster()
        try:
            for _ in range(2):
                cluster.add_node(num_cpus=1, node_ip_address="127.0.0.1", include_dashboard=False)
            yield cluster.address
        finally:
            cluster.shutdown()


@contextmanager
def killing_a_worker(out, after_parts):
    """Kill a busy worker once `out` has so many parts. Yields a list, which then holds the worker's process id."""
    killed, ended = [], threading.Event()

    def watch():
        while not (killed or ended.is_set()):
            time.sleep(0.02)
            for child in psutil.Process().children(True) if len(list(out.glob("*.parquet"))) >= after_parts else ():
                with suppress(psutil.Error):
                    # Ray adds the method to a worker's title while that runs.
                    if not killed and "(Worker)).submit" in " ".join(child.cmdline()):
                        child.kill()
                        killed.append(child.pid)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield killed
    finally:
        ended.set()
        watcher.join()
