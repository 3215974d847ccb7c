"""Keeps ranks in agreement: on errors, on settings, and on which collective call they are in."""

from __future__ import annotations

import functools
import time
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np
import xxhash

from hpcshard.comm import communicators
from hpcshard.comm.abort import abort_if_ending_badly
from hpcshard.comm.runtime import before_finalize, mpi, traffic
from hpcshard.core.dtypes import HostArray
from hpcshard.core.errors import HpcshardError, log

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

T = TypeVar("T")

_ROW_LENGTH = 9  # The same for all calls, or ranks in different ones would fail inside MPI.
_ENDED = "the end of the script"
_POLL_SECONDS = 0.002  # Ranks that have ended should leave their cores to those that have not.


class Group:
    """A private communicator and its small collectives, on host arrays. Only `warn` is local."""

    def __init__(self, comm: Intracomm, job_rank: int) -> None:
        self.comm = comm
        self.rank = comm.rank
        self.size = comm.size
        self.job_rank = job_rank
        """This process's `Mesh.rank`: the number that messages name it by."""

    @property
    def spans_job(self) -> bool:
        """False for a mesh on some of the job's ranks, such as a member of an ensemble."""
        return bool(self.size == mpi().COMM_WORLD.size)

    def split(self, color: int, key: int) -> Group:
        """As MPI_Comm_split. The new communicator lasts as long as some rank has its group."""
        return Group(communicators.split(self.comm, color, key), self.job_rank)

    def barrier(self) -> None:
        self.comm.Barrier()

    def broadcast(self, value: T | None, root: int = 0) -> T:
        return cast(T, self.comm.bcast(value, root))

    def gather(self, value: T, root: int = 0) -> list[T]:
        """Every rank's value on the root, and an empty list elsewhere."""
        return self.comm.gather(value, root) or []

    def allgather(self, value: T) -> list[T]:
        return self.comm.allgather(value)

    def all_to_all(self, values: Sequence[T]) -> list[T]:
        """Send each rank its value, and return what each has sent."""
        return self.comm.alltoall(values)

    def allgather_rows(self, row: HostArray) -> HostArray:
        """Every rank's row, stacked. No pickling, so that it is cheap enough for every step."""
        rows = np.empty((self.size, row.size), row.dtype)
        self.comm.Allgather(row, rows)
        return rows

    def sum_in_place(self, values: HostArray) -> None:
        self.comm.Allreduce(mpi().IN_PLACE, values, mpi().SUM)

    def max_in_place(self, values: HostArray) -> None:
        self.comm.Allreduce(mpi().IN_PLACE, values, mpi().MAX)

    def first_rank_with(self, flag: bool) -> int | None:
        """The lowest rank on which `flag` is true."""
        lowest = np.array([self.rank if flag else self.size], np.int64)
        self.comm.Allreduce(mpi().IN_PLACE, lowest, mpi().MIN)
        return int(lowest[0]) if lowest[0] < self.size else None

    def warn(self, message: str) -> None:
        """Log what all ranks know, once."""
        if self.rank == 0:
            log.warning("hpcshard: %s", message)

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """Raise on every rank if the block raises an HpcshardError on any.

        The block must not hold a collective call, which a rank that failed would never reach.
        """
        try:
            yield
        except HpcshardError as error:
            self.raise_if_any(error)
        else:
            self.raise_if_any(None)

    def raise_if_any(self, error: HpcshardError | None) -> None:
        """Raise the error of the lowest rank that has one, on every rank."""
        culprit = self.first_rank_with(error is not None)
        if culprit is None:
            return
        job_rank, shared = self.broadcast((self.job_rank, error), culprit)
        chosen = error if self.rank == culprit else shared
        assert chosen is not None
        if job_rank != 0 and chosen.args:
            chosen.args = (f"on rank {job_rank}: {chosen.args[0]}", *chosen.args[1:])
        raise chosen

    def require_same(self, subject: str, facts: Mapping[str, object]) -> None:
        """Raise on every rank, naming the first difference, unless all give the same facts.

        Facts are compared by their `repr`. While ranks agree, only a hash travels.
        """
        mine = {name: repr(value) for name, value in facts.items()}
        fingerprint = xxhash.xxh3_128_digest(ascii(mine).encode())
        dissenter = self.first_rank_with(fingerprint != self.broadcast(fingerprint))
        if dissenter is None:
            return
        first_rank, first = self.broadcast((self.job_rank, mine))
        other_rank, other = self.broadcast((self.job_rank, mine), dissenter)
        for name in first | other:
            if first.get(name) != other.get(name):
                raise HpcshardError(
                    f"ranks disagree on {subject}: {name} is {first.get(name, 'missing')} on rank "
                    f"{first_rank} but {other.get(name, 'missing')} on rank {other_rank}. "
                    "Give every rank the same"
                )
        name, other_name = next(pair for pair in zip(first, other, strict=True) if len({*pair}) > 1)
        raise HpcshardError(
            f"ranks disagree on the order of {subject}: rank {first_rank} has {name} where rank "
            f"{other_rank} has {other_name}. Build them in one order, not from a set"
        )


class CollectiveCheck:
    """Turns a collective call that only some ranks make into an error instead of a hang.

    Every public collective opens with an allgather in which each rank says which call it is in. A
    rank whose script has ended keeps answering until all have. Construction is collective.
    """

    def __init__(self, group: Group) -> None:
        self._group, self._owes_messages = group, False
        if group.size > 1:
            # It may have to answer at exit, for a peer that still has the mesh. So it outlives
            # `group` on a handle of its own, until all have dropped that.
            own = communicators.split(group.comm, 0, group.rank, owner=group)
            self._group = Group(own, group.job_rank)
            checks = _answered_at_exit()
            checks[:] = [*(check for check in checks if check._group.comm), self]

    def require(self, call: str) -> None:
        """Raise on all ranks unless all are in `call`."""
        if self._group.size > 1:
            self.exchange(call, ())

    def exchange(self, call: str, numbers: Sequence[float]) -> HostArray:
        """Like `require`, and returns every rank's `numbers`, up to eight, a row each."""
        if self._owes_messages:
            raise HpcshardError(
                f"{call} cannot follow a step that an exception interrupted, since other ranks "
                "still wait for this one. Let such exceptions end the job, and resume from a "
                "checkpoint"
            )
        request, rows = self._post(call, numbers)
        request.Wait()
        traffic.count += 1
        if error := self._disagreement(call, rows):
            raise error
        return rows[:, 1 : 1 + len(numbers)]

    def suspend(self) -> None:
        """Peers now expect other messages. Until `resume`, a check or an exit is a failure."""
        self._owes_messages = True

    def resume(self) -> None:
        self._owes_messages = False

    def _post(self, call: str, numbers: Sequence[float] = ()) -> tuple[Any, HostArray]:
        rows = np.empty((self._group.size, _ROW_LENGTH))
        padding = (0,) * (_ROW_LENGTH - 1 - len(numbers))
        rows[self._group.rank] = (zlib.crc32(call.encode()), *numbers, *padding)
        return self._group.comm.Iallgather(mpi().IN_PLACE, rows), rows

    def _disagreement(self, call: str, rows: HostArray) -> HpcshardError | None:
        dissenters = np.flatnonzero(rows[:, 0] != rows[0, 0])
        if not dissenters.size:
            return None
        (first, first_call), (other, other_call) = (
            self._group.broadcast((self._group.job_rank, call), root)
            for root in (0, int(dissenters[0]))
        )
        return HpcshardError(
            f"rank {first} has reached {first_call}, but rank {other} has reached {other_call}. "
            "All ranks must make the same collective calls and leave loops together: look for "
            "one that depends on the rank, as under `if mesh.rank == 0:`"
        )


@functools.cache
def _answered_at_exit() -> list[CollectiveCheck]:
    """The checks that this rank answers before MPI is finalized."""
    checks: list[CollectiveCheck] = []

    def answer_until_all_have_ended() -> None:
        abort_if_ending_badly(in_mid_round=any(check._owes_messages for check in checks))
        pending = {check: check._post(_ENDED) for check in checks if check._group.comm}
        while pending:
            for check, (request, rows) in list(pending.items()):
                if request.Test():
                    del pending[check]
                    if check._disagreement(_ENDED, rows):
                        pending[check] = check._post(_ENDED)
            time.sleep(_POLL_SECONDS)

    before_finalize(answer_until_all_have_ended)
    return checks
