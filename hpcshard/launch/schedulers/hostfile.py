"""Hosts from a file in Open MPI's syntax (`name slots=2`) or MPICH's (`name:2`)."""

import codecs
import re
import time
from collections.abc import Callable
from pathlib import Path

from hpcshard.core.errors import HpcshardError
from hpcshard.launch.placement import Host, survivors_first
from hpcshard.launch.schedulers.base import FixedHosts, say

_LOOK_SECONDS = 0.25
MOST_BYTES = 4 << 20
_HOST = re.compile(r"(?:([\w.-]+)@)?(\w[\w.-]*)(?::(.*))?", re.ASCII)
_SLOTS = ("slots", "cpu", "count")
_LIMITS = ("max_slots", "max-slots")
_FOR_LAUNCHER = ("port", "username", "user", "ifhn", "binding")


class Hostfile(FixedHosts):
    """The hosts in a file. An edit counts once it has stayed the same for `settle` seconds."""

    def __init__(self, path: Path, default_slots: int, settle: float) -> None:
        super().__init__([])
        self._path, self._default_slots, self._settle = path, default_slots, settle
        self._seen: bytes | str = read_hostfile(path)
        self._adopted: bytes | str | None = None
        self._next_look = 0.0
        age = min(max(time.time() - path.stat().st_mtime, 0.0), settle)
        self._seen_since = time.monotonic() - age
        while not self._is_settled():
            time.sleep(_LOOK_SECONDS)
        self._adopt()

    def has_changed(self) -> bool:
        if time.monotonic() < self._next_look:
            return False
        self._next_look = time.monotonic() + _LOOK_SECONDS
        if not self._is_settled() or self._seen == self._adopted:
            return False
        before = self._hosts
        try:
            self._adopt()
        except HpcshardError as error:
            say(f"{error}. Keeping the hosts as they were")
        return self._hosts != before

    def _is_settled(self) -> bool:
        content: bytes | str
        try:
            content = read_hostfile(self._path)
        except HpcshardError as error:  # Some editors remove the file for a moment.
            content = str(error)
        if content != self._seen:
            self._seen, self._seen_since = content, time.monotonic()
        return time.monotonic() - self._seen_since >= self._settle

    def _adopt(self) -> None:
        self._adopted = self._seen
        if isinstance(self._seen, str):
            raise HpcshardError(self._seen)
        listed = parse_hostfile(self._seen, self._path, self._default_slots)
        self._hosts = survivors_first(self._hosts, listed)


def read_hostfile(path: Path, source: str = "--hostfile") -> bytes:
    """`source` is the option or variable that names the file."""
    try:
        if path.exists() and not path.is_file():
            raise HpcshardError(f"{source} {path} is not a regular file. Name one that is")
        with path.open("rb") as file:
            content = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise HpcshardError(f"cannot read {source} {path}: {error.strerror}") from None
    if len(content) > MOST_BYTES:
        raise HpcshardError(f"{source} {path} is over {MOST_BYTES >> 20} MiB, so not a hostfile")
    return content


def parse_hostfile(content: bytes, path: Path, default_slots: int = 1) -> list[Host]:
    remedy = "Write one host a line, as `name`, `name slots=2` or `name:2`"
    return parse_hosts(content, path, lambda entry: _parse_entry(entry, default_slots), remedy)


def parse_hosts(
    content: bytes, path: Path, parse_entry: Callable[[str], Host], remedy: str
) -> list[Host]:
    """A host that is named twice has the slots of both lines. `parse_entry` raises ValueError."""
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = content.decode("utf-16" if is_utf16 else "utf-8", "replace").replace("\ufeff", "")
    hosts: dict[str, Host] = {}
    for number, line in enumerate(text.rstrip("\x1a").splitlines(), start=1):
        if entry := line.partition("#")[0].strip():
            try:
                host = parse_entry(entry)
            except ValueError as error:
                raise HpcshardError(
                    f"{path}, line {number}: {error} in {entry[:80]!r}. {remedy}"
                ) from None
            known = hosts.get(host.name, Host(host.name, 0))
            hosts[host.name] = Host(
                host.name, known.slots + host.slots, known.options or host.options
            )
    return [host for host in hosts.values() if host.slots]


def _parse_entry(entry: str, default_slots: int) -> Host:
    first, *words = re.sub(r" ?([=:]) ?", r"\1", " ".join(entry.split())).split()
    match = _HOST.fullmatch(first)
    if not match:
        raise ValueError("no host name")
    user, name, after_colon = match.groups()
    counts = [] if after_colon is None else [slot_count(after_colon)]
    limits, options = [], []
    for word in words:
        key, _, value = word.partition("=")
        if key.lower() in _SLOTS:
            counts.append(slot_count(value))
        elif key.lower() in _LIMITS:
            limits.append(slot_count(value))
        elif key.lower() in _FOR_LAUNCHER and value:
            options.append(f"{key.lower()}={value}")
        else:
            raise ValueError(f"an unknown or unfinished setting, {word[:40]!r},")
    if len(counts) > 1:
        raise ValueError("two slot counts")
    slots = min(counts + limits, default=default_slots)
    return Host(f"{user}@{name.lower()}" if user else name.lower(), slots, tuple(options))


def slot_count(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,6}", text):
        raise ValueError("a slot count that is not a whole number below a million")
    return int(text)
