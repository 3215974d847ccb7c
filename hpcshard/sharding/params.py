"""A stage's parameters: one flat buffer for each dtype, and each parameter as a view into it."""

import functools
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from hpcshard.comm import routes
from hpcshard.comm.consensus import Group
from hpcshard.comm.process_groups import ProcessGroups
from hpcshard.comm.transport import Request, Transport
from hpcshard.core.checks import listed
from hpcshard.core.digest import model_digest, tensor_digest
from hpcshard.core.dtypes import DTYPES, Array
from hpcshard.core.errors import HpcshardError
from hpcshard.device.interface import Device
from hpcshard.sharding.layout import MAX_IN_FLIGHT, Bucket, Layout, Tensor

_GATHER_TAG = 1
_DIGEST_PIECE = 1 << 22  # Elements brought to the host at a time.


class Params(Mapping[str, Array]):
    """Name -> writable view. Assigning to a name copies into its view."""

    def __init__(self, views: Mapping[str, Array], device: Device) -> None:
        self._views = views
        self._device = device

    def __getitem__(self, name: str) -> Array:
        return self._views[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._views)

    def __len__(self) -> int:
        return len(self._views)

    def __setitem__(self, name: str, value: Array) -> None:
        if name not in self._views:
            raise HpcshardError(f"there is no parameter {name!r}. The names are {listed(self)}")
        view = self._views[name]
        if getattr(value, "shape", None) != view.shape:
            found = getattr(value, "shape", type(value).__name__)
            raise HpcshardError(f"parameter {name!r} needs an array of {view.shape}, not {found}")
        if value is not view:
            self._device.assign(view, value)

    def __repr__(self) -> str:
        return f"Params({listed(self)})"


class FlatParams:
    """The flat buffers, and their allgather. `slices` has the slice that each replica owns."""

    def __init__(
        self,
        layout: Layout,
        comms: ProcessGroups,
        device: Device,
        transport: Transport,
        slices: Sequence[int],
    ) -> None:
        self._layout, self._comms, self.device, self._transport = layout, comms, device, transport
        self.slices, self.slice_index = slices, slices[comms.replicas.rank]
        self._route = functools.cache(
            functools.partial(routes.all_gather, comms.replicas.rank, comms.teams, slices)
        )
        self.flat = {
            dtype: device.zeros(length * layout.replicas, DTYPES[dtype])
            for dtype, length in layout.shard_lengths(layout.stored_buckets).items()
        }
        self._bytes = {b.index: self.whole(b).view(np.uint8) for b in layout.stored_buckets}
        stored = {
            tensor.tie or tensor.name: self._view(index)
            for index, tensor in enumerate(layout.tensors)
            if tensor.stored
        }
        self.params = Params({t.name: stored[t.tie or t.name] for t in layout.tensors}, device)

    def whole(self, bucket: Bucket) -> Array:
        assert bucket.flat_offset is not None
        return self.flat[bucket.dtype][bucket.flat_offset : bucket.flat_offset + bucket.length]

    def owned(self, bucket: Bucket) -> Array:
        start = self.slice_index * bucket.slice_length
        return self.whole(bucket)[start : start + bucket.slice_length]

    def start_from(self, params: Mapping[str, Array]) -> None:
        """Take the first replica's values. Collective."""
        if self._comms.replicas.rank == 0:
            for tensor in self._layout.tensors:
                if not tensor.is_alias:
                    self.device.assign(self.params[tensor.name], params[tensor.name])
        for bucket in self._layout.stored_buckets:
            self._transport.broadcast(self._comms.replicas, self.whole(bucket))

    def all_gather(self, buckets: Iterable[Bucket]) -> None:
        """Bring every replica's own slice of each bucket to all of them. Collective.

        `buckets` may queue the work that fills a slice just before yielding its bucket.
        """
        requests: deque[Request] = deque()
        for bucket in buckets:
            if self._comms.replicas.size > 1:
                requests.append(self.start_all_gather(bucket, self._comms.replicas))
            if len(requests) >= MAX_IN_FLIGHT[self.device.kind]:
                requests.popleft().wait()
        for request in requests:
            request.wait()

    def start_all_gather(self, bucket: Bucket, replicas: Group) -> Request:
        """One bucket's, without waiting. Replicas must start their buckets in one order."""
        whole = self._bytes[bucket.index]
        route = self._route(whole.size // self._layout.replicas)
        return self._transport.start(replicas, route, whole, whole, _GATHER_TAG)

    def invalidate(self, bucket: Bucket) -> None:
        """Fill the other replicas' slices with NaN, until an allgather brings them."""
        whole = self._bytes[bucket.index]
        width = whole.size // self._layout.replicas
        for others in (whole[: self.slice_index * width], whole[(self.slice_index + 1) * width :]):
            if others.size:
                self.device.fill_nan(others)

    def hash_of(self, tensor: Tensor) -> str:
        """Of this rank's copy."""
        flat = self.params[tensor.name].reshape(-1)
        starts = range(0, flat.size, _DIGEST_PIECE)
        pieces = (self.device.download(flat[at : at + _DIGEST_PIECE]) for at in starts)
        return tensor_digest(tensor.dtype, tensor.shape, pieces)

    def hashes(self) -> dict[str, str]:
        """Of this rank's copy of each weight that the stage holds."""
        return {t.tie or t.name: self.hash_of(t) for t in self._layout.tensors if t.stored}

    def digest(self) -> str:
        """Collective. Every rank hashes its own copy, so that copies which differ are caught."""
        mine = self.hashes()
        digests: dict[str, str] = {}
        with self._comms.world.failing_together():
            stages = self._comms.pipeline.allgather(mine)
            self._comms.replicas.require_same(
                "the weights, so an edit was not made alike on all",
                {f"the hash of {name!r}": digest for name, digest in mine.items()},
            )
            for name, digest in (entry for stage in stages for entry in stage.items()):
                if digests.setdefault(name, digest) != digest:
                    raise HpcshardError(
                        f"pipeline stages hold different values of the tied weight {name!r}. "
                        "Make every edit to it on each stage that uses it"
                    )
        return model_digest(digests)

    def _view(self, index: int) -> Array:
        tensor = self._layout.tensors[index]
        bucket, segment = self._layout.places[index][0]
        assert bucket.flat_offset is not None
        start = bucket.flat_offset + segment.offset
        return self.flat[tensor.dtype][start : start + tensor.size].reshape(tensor.shape)
