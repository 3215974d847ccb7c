"""Tells a file system that has gone away from a folder that was removed, and waits for it.

What is left of an unmounted one is an empty mount point, in which a run would start from step 0.
The supervisor uses this too, so it imports neither MPI nor NumPy.
"""

import contextlib
import errno
import os
import re
import time
from collections.abc import Callable
from pathlib import Path

from hpcshard.core.errors import log
from hpcshard.core.records import Status

LONGEST_SECONDS = 600.0
"""For which a job waits."""
LOOK_SECONDS = 0.5
SIGNS = (errno.EIO, errno.ESTALE, errno.ENOTCONN, errno.ESHUTDOWN, errno.ETIMEDOUT)
_STEP = re.compile(r"step-([0-9]+)(\.damaged.*)?")
_OCTAL = re.compile(rb"\\([0-7]{3})")


def mount_of(path: Path) -> str:
    """Names the mounted file system that holds `path`, alike after a remount and on other nodes."""
    real, deepest, name = Path(os.path.realpath(path)), 0, b""
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
            mount, _, system = (part.split(b" ") for part in line.partition(b" - "))
            point = Path(os.fsdecode(_OCTAL.sub(lambda code: bytes([int(code[1], 8)]), mount[4])))
            if real.is_relative_to(point) and len(point.parts) >= deepest:
                deepest, name = len(point.parts), b" ".join([*system[:2], *mount[3:5]])
    return os.fsdecode(name)


def is_cut_off(path: Path, mount: str) -> bool:
    """Whether `path` is out of reach because its file system, once `mount`, is."""
    try:
        path.stat()
    except OSError as error:
        return error.errno in SIGNS or mount_of(path) != mount
    return False


def is_away(status: Status) -> bool:
    """Whether a run's folder is not what it was when the run posted `status`, or is read-only."""
    folder, saved = Path(status.folder), status.checkpoint or 0
    if not isinstance(status.mount, str):  # An earlier release posted it.
        return False
    try:
        steps = [
            int(match[1]) for path in folder.iterdir() if (match := _STEP.fullmatch(path.name))
        ]
    except FileNotFoundError:
        steps, is_behind = [], True
    except OSError:
        return True
    else:
        if not os.access(folder, os.W_OK):
            return True
        is_behind = max(steps, default=0) < saved
    # A script may remove a run that it is done with, and a user the newest checkpoints.
    is_done = status.state == "finished" or (status.state == "left" and not folder.exists())
    is_lost = bool(saved) and not steps and not is_done
    return is_lost or (is_behind and mount_of(folder) != status.mount)


def wait_out(path: Path, is_gone: Callable[[], bool], gives_up: Callable[[], bool] = bool) -> bool:
    """Wait while `is_gone`, with a warning about `path`. Returns whether it is there in the end."""
    if not is_gone():
        return True
    log.warning("hpcshard: %s is out of reach. Waiting for up to %g s", path, LONGEST_SECONDS)
    give_up = time.monotonic() + LONGEST_SECONDS
    while time.monotonic() < give_up and not gives_up():
        time.sleep(LOOK_SECONDS)
        if not is_gone():
            log.warning("hpcshard: %s is back", path)
            return True
    return False
