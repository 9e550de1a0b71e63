"""Nodes that leave and join."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import ray

from fuzzy_core.errors import InputError


def get_node_id(_):
    return ray.get_runtime_context().get_node_id()


def remove_nodes(cluster, nodes):
    node_ids = {node.node_id for node in nodes}
    for node in nodes:
        cluster.ray_cluster.remove_node(node, allow_graceful=False)
    while any(node["Alive"] for node in ray.nodes() if node["NodeID"] in node_ids):
        time.sleep(0.2)


def test_draining_node_gets_no_shard(cluster, on_cluster):
    on_cluster(shards=1).pool.close()
    busy = ray.remote(num_cpus=0.01)(
        type("Busy", (), {"node": get_node_id})
    ).remote()  # An idle node would exit at once.
    draining = ray.get(busy.node.remote())
    try:
        drain = ["drain-node", f"--address={cluster.address}", f"--node-id={draining}", "--reason-message=test"]
        command = [sys.executable, "-m", "ray.scripts.scripts", *drain, "--reason=DRAIN_NODE_REASON_PREEMPTION"]
        subprocess.run(command, check=True)
        nodes = on_cluster(shards=3).create_shards(range(3)).map(get_node_id)
        assert len(set(nodes)) == 2 and draining not in nodes
    finally:
        remove_nodes(cluster, [node for node in cluster.ray_cluster.worker_nodes if node.node_id == draining])
        cluster.add_node()


def test_call_waits_for_replacement_node_until_timeout(cluster, on_cluster, caplog):
    engine = on_cluster(shards=1, wait_seconds=1)
    shards = engine.create_shards([7]).derive(str)
    remove_nodes(cluster, list(cluster.ray_cluster.worker_nodes))
    try:
        with pytest.raises(InputError, match="No node with CPUs joined"):
            shards.map(int)
        caplog.set_level("INFO", "pipeline")
        caplog.clear()
        with ThreadPoolExecutor(1) as thread:
            future = thread.submit(lambda: on_cluster(shards=1, wait_seconds=120) and shards.map(int))
            while "a node to join" not in caplog.text and not future.done():
                time.sleep(0.1)
            cluster.add_node()
        assert future.result() == [7]
    finally:
        while len(cluster.ray_cluster.worker_nodes) < 3:
            cluster.add_node()
