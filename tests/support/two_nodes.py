"""Two nodes on a slow network: as a cluster file, and as what ranks of this machine believe."""

import json
from unittest import mock


def cluster_file(memory=64, nodes=2, devices=2):
    machine = {
        "devices": [{"count": devices, "type": "CPU", "memory": memory, "sp_gflops": 100}],
        "interconnect": {"bandwidth": 50, "latency_us": 1},
        "network": {"bandwidth": 1, "latency_us": 20},
    }
    return json.dumps({"nodes": nodes, "machine": machine})


def cyclic():
    """In this block, meshes find the even ranks on one node and the odd ones on another."""
    return mock.patch("hpcshard.comm.mesh.place_on_node", lambda group: divmod(group.rank, 2))
