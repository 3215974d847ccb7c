"""Frozen weights are written once. Later checkpoints take hard links to the same files.

So each checkpoint is still a whole folder, which outlives the others and can be copied.
"""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from hpcshard.checkpoint.files import DamageError
from hpcshard.checkpoint.folders import Destination
from hpcshard.checkpoint.index import Index, file_name
from hpcshard.checkpoint.reader import Reader
from hpcshard.core.errors import HpcshardError, log
from hpcshard.sharding.engine import Engine
from hpcshard.sharding.owners import assign_owners

_by_engine: "WeakKeyDictionary[Engine, FrozenFiles]" = WeakKeyDictionary()


def frozen_files_of(engine: Engine) -> "FrozenFiles":
    return _by_engine.setdefault(engine, FrozenFiles())


def frozen_hashes(engine: Engine) -> dict[str, str]:
    """This replica's share of them. They are taken at each save, since scripts may edit weights."""
    tensors = [t for t in engine.layout.tensors if t.frozen and not t.is_alias]
    sizes, replicas = [tensor.size for tensor in tensors], engine.comms.replicas
    owners = zip(tensors, assign_owners(sizes, sizes, replicas.size), strict=True)
    return {t.name: engine.hash_of(t) for t, owner in owners if owner == replicas.rank}


class FrozenFiles:
    """The files of frozen weights that an optimizer last saved or loaded."""

    def __init__(self) -> None:
        self._latest: tuple[Path, Index] | None = None
        self._is_damaged = False

    def remember(self, folder: Path, index: Index) -> None:
        """Only rank 0's call counts."""
        entries = {name: index.parameters[name] for name in index.frozen}
        parts = {entry.part: index.parts[entry.part] for entry in entries.values()}
        parts = {name: replace(part, id=part.id or index.id) for name, part in parts.items()}
        bare = replace(index, buffers={}, arrays={}, state={}, extra=None, run=None, attachments=())
        self._latest = folder, replace(bare, parts=parts, parameters=entries)

    def link(
        self, engine: Engine, hashes: dict[str, str], to: Destination, *, verify: bool
    ) -> "Links | None":
        """Link the files if they hold the weights that have rank 0's `hashes`. Collective.

        Returns None if they must be written: they changed, are gone or damaged, or the file system
        has no such links. Without `verify`, only their metadata are checked here.
        """
        world, latest = engine.comms.world, self._latest
        found = world.broadcast(latest if latest and latest[1].frozen == hashes else None)
        if found is None:
            return None
        links = Links(self, *found, to, world.rank, world.size)
        has_failed = self._is_damaged or not links.make() or (verify and not links.verify())
        self._is_damaged = False
        if world.first_rank_with(has_failed) is None:
            return links
        links.remove()
        world.barrier()  # Other ranks are about to write files of these names.
        return None

    def note_damage(self, error: DamageError) -> None:
        self._is_damaged = True
        log.warning(
            "hpcshard: %s. Earlier checkpoints share that file, so the frozen weights will be "
            "written anew",
            error,
        )


class Links:
    """One rank's share of a new checkpoint's links. `index` has only the frozen weights."""

    def __init__(
        self, files: FrozenFiles, source: Path, index: Index, to: Destination, rank: int, ranks: int
    ) -> None:
        self._files, self.index, self._to = files, replace(index, suffix=to.suffix), to
        self._paths = {
            file: (source / file_name(*file, index.suffix), to.folder / file_name(*file, to.suffix))
            for file in list(index.files())[rank::ranks]
        }

    def make(self) -> bool:
        try:
            for source, target in self._paths.values():
                os.link(source, target)
                os.utime(target)  # Scratch file systems purge files by their age.
        except OSError:
            return False
        return self._passes(Reader.check, [self._to.folder])

    def verify(self) -> bool:
        """Read every byte. Damage would otherwise be handed on until a resume needs the files."""
        # The commit waits only for ranks that write, so it may rename the folder meanwhile.
        return self._passes(Reader.verify, [self._to.folder, self._to.path])

    def remove(self) -> None:
        for _, target in self._paths.values():
            with contextlib.suppress(OSError):
                target.unlink()

    def _passes(self, check: Callable[[Reader, str, int], None], folders: list[Path]) -> bool:
        """Whether all files pass, in the first of the folders where they can be read."""
        for folder in folders:
            try:
                with contextlib.closing(Reader(folder, self.index)) as reader:
                    for file in self._paths:
                        check(reader, *file)
            except DamageError as error:
                self._files.note_damage(error)
                return False
            except HpcshardError:
                if os.access(folder, os.F_OK):
                    return False
            else:
                return True
        return False
