"""What a script must leave as it was when the optimizer was sharded."""

from collections.abc import Sequence

from hpcshard.core.checks import listed
from hpcshard.core.errors import HpcshardError
from hpcshard.sharding.rules import Rule, moments_of
from hpcshard.sharding.settings import Settings
from hpcshard.torch.groups import ParamGroups
from hpcshard.torch.inventory import Inventory


class Terms:
    def __init__(self, inventory: Inventory, groups: ParamGroups, settings: Settings) -> None:
        self._inventory, self._settings = inventory, settings
        self._members = _members(groups)
        held, frozen = {key for keys in self._members for key in keys}, set(settings.frozen)
        parameters = inventory.parameters.items()
        self.trained = {name: p for name, p in parameters if name not in frozen}
        self._dormant = {name: p for name, p in parameters if name in frozen and id(p) in held}
        """Those that a serial optimizer would start to train if they were unfrozen."""
        self.knows_scale = False
        """Whether the script has asked for the loss scale in this step."""

    def check_backward(self) -> None:
        self._inventory.check()
        if self._settings.loss_scale != 1 and not self.knows_scale:
            raise HpcshardError(
                "loss_scale is set, but this loss was not scaled. Call opt.backward(loss) in "
                "place of loss.backward(), or multiply the loss by opt.loss_scale"
            )

    def check_step(self, groups: ParamGroups, rules: Sequence[Rule]) -> None:
        self._inventory.check()
        if thawed := [name for name, parameter in self._dormant.items() if parameter.requires_grad]:
            raise HpcshardError(
                f"{listed(thawed, 3)} had requires_grad=False at sharding, and so got no optimizer "
                "state. To unfreeze weights later, freeze them after shard instead of before"
            )
        if _members(groups) != self._members:
            raise HpcshardError(
                "the optimizer's groups hold other parameters than at sharding. "
                "Shard a new optimizer for the same model instead"
            )
        if not self._settings.moments and moments_of(rules):
            raise HpcshardError(
                "SGD had momentum=0 at sharding, and so got no momentum buffer. Give it a "
                "momentum, or make the scheduler that sets one before shard"
            )


def _members(groups: ParamGroups) -> list[list[int]]:
    return [list(map(id, group["params"])) for group in groups]
