"""The public optimizer for arrays, and what Pipeline shares with it."""

from collections.abc import Collection, Mapping
from typing import Any, SupportsFloat

from hpcshard.comm.mesh import Mesh, comms_of
from hpcshard.core.checks import one_of
from hpcshard.core.errors import HpcshardError
from hpcshard.sharding.engine import Engine, StepResult
from hpcshard.sharding.loss_scale import LossScale
from hpcshard.sharding.params import Params
from hpcshard.sharding.rules import Rule
from hpcshard.sharding.settings import Settings
from hpcshard.sharding.trees import ParamTree, Tree
from hpcshard.sharding.tuning import make_engine


class EngineOwner:
    """The public face of an engine's state."""

    _engine: Engine

    @property
    def params(self) -> Params:
        """Name -> writable view of this stage's weights. An edit made alike on every rank holds."""
        return self._engine.params

    @property
    def loss_scale(self) -> float:
        """The factor that this step's gradients must carry. 1.0 without loss scaling."""
        return self._engine.counters.loss_scale

    @property
    def steps_taken(self) -> int:
        """The number of steps so far, skipped ones and those before a `load` included."""
        return self._engine.steps_taken

    def digest(self) -> str:
        """A hex digest of all stages' weights that does not depend on the layout. Collective."""
        return self._engine.digest()


class ShardedOptimizer(EngineOwner):
    """An optimizer whose gradients and state are split over the ranks of a mesh. Collective.

    Args:
        params: Names and arrays, in the order of the forward pass, or nested dicts and lists of
            arrays, whose names are their paths, as in "layers.0.w". An array may be complex, and
            of any library with DLPack. They are copied from the first replica; train on
            `opt.params` afterwards. Each pipeline stage passes its own.
        rule: An AdamW, Adam, SGD or Muon, or an object of your own with `lr` and `update`.
        mesh: The ranks that share the work.
        clip_norm: Scale the mean gradient down to at most this norm.
        comm_buffer_mb: The largest bucket, in MiB. The default grows with the number of ranks.
            "auto" times a few sizes at start-up.
        stage: 2 reduces every microbatch. 1 keeps a full gradient and reduces once a step.
        reduction: "ordered", or "native" for MPI_Reduce_scatter_block. Only stage 2 with "ordered"
            gives the same bits on every rank count.
        ties: `{alias: name}` gives each further use of a weight its own gradient name.
        groups: `{pattern: rule}` gives the parameters whose names match another rule, and
            `{pattern: {argument: value}}` other settings. A pattern is a name or a glob, and the
            first that matches wins.
        frozen: Patterns of parameters that are not trained. Their gradients are ignored.
        loss_scale: "dynamic", a LossScale or a number. Multiply gradients by `opt.loss_scale`.
        offload: Keep masters and moments in pinned host memory, and update them on the CPU. The
            results are the same. On the CPU device it changes nothing.
        conjugate: True if complex gradients come as jax.grad gives them, and False if they are as
            PyTorch's. None means False, but refuses those of JAX, which could be either.
    """

    def __init__(
        self,
        params: Tree,
        rule: Rule,
        mesh: Mesh,
        *,
        clip_norm: float | None = None,
        comm_buffer_mb: float | str | None = None,
        stage: int = 2,
        reduction: str = "ordered",
        ties: Mapping[str, str] | None = None,
        groups: Mapping[str, Mapping[str, Any] | Rule] | None = None,
        frozen: str | Collection[str] | None = None,
        loss_scale: LossScale | float | str | None = None,
        offload: bool = False,
        conjugate: bool | None = None,
    ) -> None:
        comms = comms_of(mesh)
        comms.check_same_collective("hpcshard.ShardedOptimizer()")
        with comms.world.failing_together():
            settings = Settings.checked(
                rule,
                clip_norm=clip_norm,
                comm_buffer_mb=comm_buffer_mb,
                stage=stage,
                reduction=reduction,
                ties=ties,
                groups=groups,
                frozen=frozen,
                loss_scale=loss_scale,
                offload=offload,
            )
            one_of("conjugate", conjugate, (None, False, True))
            self._tree = ParamTree(conjugate)
            arrays = self._tree.flatten(params)
        comms.world.require_same("the optimizer's settings", {"conjugate": conjugate})
        self._engine = make_engine(arrays, settings, comms)
        with comms.world.failing_together():
            self._tree.attach(self._engine)

    @property
    def params(self) -> Tree:
        """This stage's weights, in the form that they were given in.

        They are writable views, and an edit made alike on every rank holds. JAX's arrays come back
        as JAX's, which no step changes, so read this again after each. `opt.params = tree` copies
        a tree's arrays in.
        """
        return self._tree.get()

    @params.setter
    def params(self, tree: Tree) -> None:
        self._tree.set(tree)

    def accumulate(
        self, grads: Tree, *, weight: float = 1.0, loss: SupportsFloat | None = None
    ) -> None:
        """Add one microbatch's mean gradient to this step.

        Ranks may make different numbers of calls.

        Args:
            grads: A mapping, a tree like `params`, or an iterator of `(name, array)`. An iterator
                in the reverse order of `params` is reduced as it goes. Arrays are not changed, and
                may be reused once the iterator advances or the call returns.
            weight: What the gradient is a mean over, such as the number of samples or tokens.
            loss: The microbatch's mean loss, for the step's result.
        """
        try:
            named = self._tree.gradients(grads)
        except HpcshardError as error:
            self._engine.refuse(error)
        self._engine.accumulate(named, weight, loss)

    def step(self) -> StepResult:
        """Apply the weighted mean over all microbatches of all ranks. Collective."""
        try:
            self._tree.release()
        except HpcshardError as error:
            self._engine.refuse(error)
        try:
            return self._engine.step()
        finally:
            self._tree.end_step()
