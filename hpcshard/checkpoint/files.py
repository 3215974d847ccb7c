"""Plain file operations, with errors that say what failed and what to do."""

import errno
import os
import shutil
import stat
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

from hpcshard.core.errors import HpcshardError

PathLike: TypeAlias = str | os.PathLike[str]

_FREE_SPACE = "Free some space, or keep fewer checkpoints"
_PERMISSIONS = "Check the permissions, or use another folder"
_REMEDIES = {
    errno.ENOSPC: _FREE_SPACE,
    errno.EDQUOT: _FREE_SPACE,
    errno.EFBIG: "Raise the file size limit (ulimit -f)",
    errno.EROFS: "Use a folder that this node can write to",
    errno.EACCES: _PERMISSIONS,
    errno.EPERM: _PERMISSIONS,
    errno.ENOENT: "The folder must exist, on a file system that all ranks share",
}
# Any other failure, such as a lack of permission, says nothing about the file.
_SIGNS_OF_DAMAGE = (errno.EBADMSG, errno.ELOOP, errno.ENXIO)
_RETRY_PAUSES = (0.1, 1.0, 4.0)


class DamageError(HpcshardError):
    """A file is not what was written, so that an older checkpoint is the way out."""


class UnreadableError(DamageError):
    """A lasting I/O error: a bad sector, or a file server that is down."""


def damage(path: Path, problem: str) -> DamageError:
    return DamageError(f"the checkpoint is damaged: {path} {problem}")


def path_of(argument: str, value: object) -> Path:
    """An absolute path, so that a later change of directory cannot redirect a background write."""
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or not text or "\0" in text:
        raise HpcshardError(f"{argument} must be a path, not {value!r}")
    return Path(os.path.expanduser(text)).absolute()  # noqa: PTH111  # It never raises.


@contextmanager
def explained(action: str, path: Path) -> Iterator[None]:
    """Turn an OSError into an HpcshardError."""
    try:
        yield
    except OSError as error:
        raise _explanation(action, path, error) from None


def _read_failure(path: Path, error: OSError) -> HpcshardError:
    """The error for a file that a checkpoint must hold, but that cannot be read."""
    # A folder that is gone as a whole was pruned, or is not mounted on this node.
    if error.errno == errno.ENOENT and os.access(path.parent, os.F_OK):
        return damage(path, "is missing")
    if error.errno == errno.EIO:
        return UnreadableError(f"cannot read {path}: {error.strerror}")
    if error.errno in _SIGNS_OF_DAMAGE:
        return damage(path, f"cannot be read ({error.strerror})")
    return _explanation("read", path, error)


def open_regular(path: Path) -> tuple[int, int]:
    """A descriptor to read from, and the file's size. Never blocks on a pipe."""
    try:
        descriptor = _retrying(os.open, path, os.O_RDONLY | os.O_NONBLOCK)
        status = os.fstat(descriptor)
    except OSError as error:
        raise _read_failure(path, error) from None
    if not stat.S_ISREG(status.st_mode):
        os.close(descriptor)
        raise damage(path, "is not a regular file")
    os.set_blocking(descriptor, True)
    return descriptor, status.st_size


def read_into(descriptor: int, path: Path, out: memoryview, at: int) -> None:
    while out:
        try:
            count = _retrying(os.preadv, descriptor, [out], at)
        except OSError as error:
            raise _read_failure(path, error) from None
        if not count:
            raise damage(path, "ends early")
        out, at = out[count:], at + count


@contextmanager
def created(path: Path, tag: str = "") -> Iterator[int]:
    """A descriptor of a new file that takes the name `path` once it is complete and on disk.

    Writers that may share one `path` each need a `tag` of their own.
    """
    partial = path.with_name(f"{path.name}{tag}.partial")
    with explained("write", path):
        descriptor = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o666)
        try:
            try:
                yield descriptor
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
            partial.replace(path)
        except BaseException:
            partial.unlink(missing_ok=True)
            raise


def open_unshared(path: Path) -> int:
    """A descriptor to change a file through. A hard link to it, as from `cp -al`, is left alone."""
    if path.is_file() and (real := path.resolve()).stat().st_nlink > 1:
        draft = real.with_name(f".{real.name}.partial")
        draft.unlink(missing_ok=True)
        shutil.copy(real, draft)
        with draft.open("rb") as copy:
            os.fsync(copy.fileno())
        draft.replace(real)
    return os.open(path, os.O_RDWR | os.O_CREAT, 0o666)


def write_at(descriptor: int, views: Sequence[memoryview], at: int) -> int:
    """Write views of bytes end to end, and return where they end."""
    remaining = list(views)
    while remaining:
        count = os.pwritev(descriptor, remaining, at)
        at += count
        while remaining and count >= len(remaining[0]):
            count -= len(remaining.pop(0))
        if count:
            remaining[0] = remaining[0][count:]
    return at


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Not every file system can.
            raise
    finally:
        os.close(descriptor)


def make_folder(folder: Path) -> None:
    """Create a folder and its parents, so that they outlast a power cut."""
    if not folder.is_dir():
        make_folder(folder.parent)
        if folder.exists():
            if folder.is_dir():
                return
            raise HpcshardError(f"{folder} is a file, but must be a folder. Choose another path")
        folder.mkdir(exist_ok=True)
        sync_folder(folder.parent)


def names_in(folder: Path) -> list[str]:
    return sorted(entry.name for entry in folder.iterdir())


def _retrying(call: Callable[..., int], *arguments: Any) -> int:
    """Repeat a call after I/O errors, which Lustre and NFS give while a client reconnects."""
    for pause in _RETRY_PAUSES:
        try:
            return call(*arguments)
        except OSError as error:
            if error.errno != errno.EIO:
                raise
        time.sleep(pause)
    return call(*arguments)


def _explanation(action: str, path: Path, error: OSError) -> HpcshardError:
    remedy = _REMEDIES.get(error.errno or 0)
    cause = f"cannot {action} {path}: {error.strerror or error}"
    return HpcshardError(f"{cause}. {remedy}" if remedy else cause)
