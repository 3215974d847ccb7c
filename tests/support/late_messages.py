"""The worst case for `overlap=True`: no weight arrives until something waits for it."""

import contextlib
from unittest import mock

from hpcshard.comm.transport import HostTransport
from hpcshard.sharding.params import FlatParams


@contextlib.contextmanager
def late_gathers():
    """Overlapped gathers really run, but into a copy of the bucket, which a wait copies back."""
    start = FlatParams.start_all_gather
    keep_moving = HostTransport.keep_moving

    class Late:
        def __init__(self, request, target, copy):
            self.request, self.target, self.copy = request, target, copy

        def wait(self):
            self.request.wait()
            self.target[...] = self.copy

    def start_late(flat, bucket, replicas):
        if replicas is flat._comms.replicas:
            return start(flat, bucket, replicas)
        target = flat._bytes[bucket.index]
        with mock.patch.dict(flat._bytes, {bucket.index: (copy := target.copy())}):
            return Late(start(flat, bucket, replicas), target, copy)

    def moving(transport, request):
        keep_moving(transport, getattr(request, "request", request))

    with (
        mock.patch.object(FlatParams, "start_all_gather", start_late),
        mock.patch.object(HostTransport, "keep_moving", moving),
    ):
        yield
