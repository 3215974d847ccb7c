"""Splits a pass of validation, test or prediction over the ranks, with the serial results."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import BasePredictionWriter, ThroughputMonitor
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature

from hpcshard.comm.mesh import Mesh, comms_of
from hpcshard.core.errors import HpcshardError
from hpcshard.core.microbatch import Microbatch
from hpcshard.torch.dealing import ELSEWHERE, dealt_batches, gathered
from hpcshard.torch.lightning.batches import Transfer
from hpcshard.torch.lightning.effects import Effect, Recorder
from hpcshard.torch.lightning.options import own_hooks
from hpcshard.torch.seeding import seeded


class Evaluation:
    """Runs the batches in rounds of one for each rank.

    Lightning's loop visits every position on every rank. At a round's first, each rank computes its
    own batch, and all exchange the results. Each position then gets its own.
    """

    def __init__(self, trainer: Trainer, mesh: Mesh) -> None:
        self._trainer, self._mesh, self._comms = trainer, mesh, comms_of(mesh)
        self.transfer = Transfer(trainer)
        self._position: int | None = None
        """The one that was fetched and has yet to be computed."""
        self._own: Microbatch | None = None
        self._results: list[tuple[list[Effect], Any]] = []

    def batches(self, loader: Any, number: int, seed: int) -> Iterator[Any]:
        """One pass. `number` counts those before it."""
        dealt = dealt_batches(
            loader, self._mesh, accumulation=None, first_step=number, seed=seed, asked=len(loader)
        )
        self._recorder = Recorder(self._trainer.lightning_module)
        while round := list(itertools.islice(dealt, self._mesh.size)):
            own = next((pair for pair in round if pair[1] is not ELSEWHERE), (None, ELSEWHERE))
            self._results, self._count = [], len(round)
            for microbatch, _ in round:
                if self._position is not None:
                    raise HpcshardError(
                        'only a CombinedLoader with mode="sequential" can be split over the ranks. '
                        "Pass split_evaluation=False to the Strategy"
                    )
                self._position, self._own = microbatch.number, own[0]
                self.transfer.begin(self._own)
                yield own[1]
                own = None, ELSEWHERE

    def step(self, compute: Callable[..., Any], *args: Any) -> Any:
        """What `compute(*args)` gives in the serial run."""
        position, self._position = self._position, None
        if position is None:  # This loader is not split.
            return compute(*args)
        if not self._results:
            own = {}
            if self._own:
                batch, *indices = args
                effects: list[Effect] = []
                indices[:1] = [self._own.number] if self._takes_batch_idx(compute) else indices[:1]
                with seeded(self._own), self._recorder.recording(batch, effects):
                    own[self._own.number] = effects, compute(batch, *indices)
            self._comms.check_same_collective("the end of a round of evaluation")
            device = self._trainer.strategy.root_device
            self._results = gathered(self._comms.world, own, self._count, device)
        effects, output = self._results[position % self._mesh.size]
        self._recorder.replay(effects)
        return output

    def _takes_batch_idx(self, compute: Callable[..., Any]) -> bool:
        step = getattr(self._trainer.lightning_module, compute.__name__)
        return is_param_in_hook_signature(step, "batch_idx", min_args=2)


def needs_every_batch(trainer: Trainer) -> list[str]:
    """The hooks that may read the batches of the evaluation which is being set up."""
    stage = "predict" if trainer.predicting else "test" if trainer.testing else "validation"
    kinds = (ThroughputMonitor, BasePredictionWriter) if trainer.predicting else ThroughputMonitor
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    readers = [type(one).__name__ for one in callbacks if isinstance(one, kinds)]
    return readers + own_hooks(trainer, f"on_{stage}_batch_start", f"on_{stage}_batch_end")
