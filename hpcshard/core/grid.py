"""The shape of a mesh, and where each position lies in it. Pure."""

from dataclasses import dataclass

from hpcshard.core.checks import whole_number
from hpcshard.core.errors import HpcshardError


class UnfitRanksError(HpcshardError):
    """A mesh needs a multiple of `multiple` ranks. That is 0 if it fits only one number."""

    def __init__(self, message: str, multiple: int = 1) -> None:
        super().__init__(message)
        self.multiple = multiple


@dataclass(frozen=True)
class Grid:
    """Positions count through sharding first, then data, then pipeline.

    The data x sharding positions of one stage are its replicas.
    """

    data: int
    sharding: int
    pipeline: int

    @classmethod
    def fit(cls, ranks: int, *, data: int | None, sharding: int | None, pipeline: int) -> "Grid":
        """The grid of `ranks` positions in which the axis left unset takes what remains."""
        axes = {"data": data, "sharding": sharding, "pipeline": pipeline}
        given = {
            name: whole_number(name, length)
            for name, length in axes.items()
            if length is not None or name == "pipeline"
        }
        fixed = given.get("data", 1) * given.get("sharding", 1) * given["pipeline"]
        complete = len(given) == len(axes)
        if ranks % fixed or (complete and ranks != fixed):
            shape = " x ".join(f"{name}={length}" for name, length in given.items())
            need = str(fixed) if complete else f"a multiple of {fixed}"
            raise UnfitRanksError(
                f"a mesh of {shape} needs {need} ranks, but the job has {ranks}. "
                "Launch that many, or change the mesh: an axis left unset takes the remaining "
                "ranks",
                0 if complete else fixed,
            )
        rest = ranks // fixed
        return cls(
            data=given.get("data", rest if "sharding" in given else 1),
            sharding=given.get("sharding", rest),
            pipeline=given["pipeline"],
        )

    @property
    def replicas(self) -> int:
        return self.data * self.sharding

    @property
    def size(self) -> int:
        return self.replicas * self.pipeline

    def slice_of(self, replica: int) -> int:
        """The slice that a reduce-scatter along `sharding` and then `data` leaves a replica."""
        data_index, shard_index = divmod(replica, self.sharding)
        return shard_index * self.data + data_index
