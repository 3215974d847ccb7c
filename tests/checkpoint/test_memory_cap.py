"""Junk of any size is refused with a clear error, under a cap on memory."""

import subprocess
import sys

from support import launcher

SCRIPT = """
import resource, sys
from pathlib import Path

from hpcshard import HpcshardError
from hpcshard.checkpoint.index import INDEX_NAME, read_index, sealed
from hpcshard.planning.cluster_file import read_cluster

folder = Path(sys.argv[1])
resource.setrlimit(resource.RLIMIT_AS, (1_200_000_000,) * 2)
for item in (b"{}", b"[[[]]]", b'"ab"', b'{"devices":[{"type":"NIC"}],"hostname":"some-host"}'):
    junk = b'"machines": [' + (item + b",") * (60_000_000 // (len(item) + 1)) + b"1]}"
    (folder / "cluster.json").write_bytes(b"{" + junk)
    (folder / INDEX_NAME).write_bytes(sealed(junk))
    del junk
    for read, path in ((read_cluster, folder / "cluster.json"), (read_index, folder)):
        try:
            read(path)
        except HpcshardError as error:
            print(error)
"""


def test_60_mb_of_junk_as_a_cluster_file_or_an_index(tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT, tmp_path],
        env=launcher.environment(),
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == 0, done.stderr
    messages = done.stdout.splitlines()
    assert ["in the cluster file" in message for message in messages] == [True, False] * 4
    assert all("is not a valid index" in message for message in messages[1::2])
    for path in tmp_path.iterdir():
        path.unlink()
