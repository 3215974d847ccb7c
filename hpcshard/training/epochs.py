"""Groups a run's steps into epochs, for `run.epochs`."""

import itertools
from collections.abc import Iterator

from hpcshard.core.errors import HpcshardError
from hpcshard.sharding.engine import Engine
from hpcshard.training.batching import Batching
from hpcshard.training.replay import Replay
from hpcshard.training.sampler import Dealer


def require_whole_epochs(dealer: Dealer) -> None:
    """Raise if some epoch would have no step of its own."""
    batching = dealer.batching
    if batching.largest > batching.n and "drop_last" not in dealer.settings:
        raise HpcshardError(
            f"a batch of {batching.largest} spans several epochs of {batching.n} samples. "
            "Pass drop_last=False to the Sampler"
        )


def by_epoch(
    steps: Iterator[int],
    batching: Batching,
    engine: Engine,
    replay: Replay,
    resumed_step: int | None,
) -> Iterator[tuple[int, Iterator[int]]]:
    """Each epoch with its part of `steps`, all of which the script must take."""

    def rest_of_epoch(first: int, stop: int) -> Iterator[int]:
        replay.undo(after_loop=False)
        yield first
        yield from itertools.islice(steps, stop - first - 1)

    for step in steps:
        epoch = batching.span(step).epoch
        stop = batching.first_step(epoch + 1)
        if step == resumed_step and step > batching.first_step(epoch):
            replay.hold()  # The code before the epoch's steps runs again.
        yield epoch, rest_of_epoch(step, stop)
        if engine.steps_taken < stop:
            raise HpcshardError(
                f"epoch {epoch} was left at step {engine.steps_taken}, but ends at "
                f"{stop}. Take all its steps, or break out of both loops"
            )
