"""How `make test` deals the files to its workers."""

from xdist.scheduler import LoadFileScheduling

TOGETHER = {
    "torch": ("torch_adapter/", "benchmarks/test_suite", "test_docs", "test_public_surface"),
    "cuda": ("cuda/",),
}
"""Each of these stays on one worker, or both would pay for its imports and its ranks."""
FIRST = ("sites/test_real_slurm.py", *TOGETHER, "launch/", "released/", "test_packaging")
"""Long ones. Begun late, one would leave the other worker idle. The first mostly waits."""


class LongFirst(LoadFileScheduling):
    def _split_scope(self, nodeid):
        file = super()._split_scope(nodeid).removeprefix("tests/")
        return next((name for name, some in TOGETHER.items() if file.startswith(some)), file)

    def _assign_work_unit(self, node):
        scope = next((s for start in FIRST for s in self.workqueue if s.startswith(start)), None)
        if scope:
            self.workqueue.move_to_end(scope, last=False)
        super()._assign_work_unit(node)
