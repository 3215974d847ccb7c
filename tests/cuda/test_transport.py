"""Point-to-point messages of host and GPU arrays, as pipelines use them."""

import numpy as np

import hpcshard as hs
from hpcshard.comm.mesh import comms_of
from hpcshard.comm.transport import transport_for
from support import gpu


def test_requests_finish_in_any_order_and_see_late_work(ranks, path):
    def swap():
        with gpu.using(path):
            comms = comms_of(hs.Mesh(device="cuda"))
            group, device = comms.world, comms.device
            link, peer = transport_for(device, group), 1 - group.rank
            inboxes = [gpu.to_gpu(np.zeros((300, 200))), np.zeros(3), gpu.to_gpu(np.full(2, 7.0))]
            # Started first, and waited for while the sends that the peer needs are still unposted.
            receives = [link.receive(group, peer, inbox, tag=5) for inbox in inboxes]
            gpu.delay_stream()
            late = gpu.to_gpu(np.ones((300, 200))) * (group.rank + 1)
            messages = [late, np.full(3, group.rank + 1.0), device.empty(0, late.dtype)]
            sends = [link.send(group, peer, array, tag=5) for array in messages]
            del late, messages
            for receive in receives:
                receive.wait()
            assert [receive.filled() for receive in receives] == [[True], [True], [False]]
            while not all(send.test() for send in reversed(sends)):
                pass
            return [np.unique(gpu.to_host(inbox)).tolist() for inbox in inboxes]

    assert ranks(2, swap) == [[[2], [2], [7]], [[1], [1], [7]]]
