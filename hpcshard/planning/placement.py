"""Which device takes which position in a mesh. Pure."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import permutations

import numpy as np

from hpcshard.core.dtypes import HostArray
from hpcshard.core.grid import Grid
from hpcshard.planning.fabric import Fabric
from hpcshard.planning.memory import USABLE
from hpcshard.planning.step_cost import TimeModel

_MOST_TO_TRY_ALL = 8
_MOST_TO_SWAP = 64
_SWEEPS = 4
_ROUNDING = 1e-9


@dataclass(frozen=True)
class PlacementSearch:
    """The search for the best order of the devices on one mesh, never worse than the given one.

    The best fits in memory, then has the shortest step, then keeps the ranks least busy.
    """

    grid: Grid
    fabric: Fabric
    time_model: TimeModel
    needs: HostArray
    """The bytes of memory at each position."""
    keep_first: bool
    """Whether the first device must stay at the first position."""

    def best(self) -> HostArray:
        """Tries all orders of a few devices. Of more, it tries each axis on the fast links."""
        orders = np.array(list({order.tobytes(): order for order in self._nested()}.values()))
        if self.fabric.size <= _MOST_TO_TRY_ALL:
            orders = np.concatenate([orders, self._every_order()])
        return self._best_of(orders)

    def improved(self, order: HostArray) -> HostArray:
        """Swaps pairs of devices while that helps. Only irregular clusters have need of it."""
        fabric = self.fabric
        if fabric.is_regular or not _MOST_TO_TRY_ALL < fabric.size <= _MOST_TO_SWAP:
            return order
        order = np.concatenate([order, np.setdiff1d(np.arange(fabric.size), order)])
        for _ in range(_SWEEPS):
            before = order
            for position in range(self.keep_first, self.grid.size):
                unlike = fabric.symmetry_class[order] != fabric.symmetry_class[order[position]]
                unlike[0] &= not self.keep_first
                partners = np.concatenate([[position], np.flatnonzero(unlike)])
                swapped = np.tile(order, (partners.size, 1))
                swapped[:, position] = order[partners]
                swapped[np.arange(partners.size), partners] = order[position]
                order = self._best_of(swapped)
            if (order == before).all():
                break
        return order[: self.grid.size]

    def _best_of(self, orders: HostArray) -> HostArray:
        """The best order, and among equals the first. Devices beyond the grid's size are spare."""
        used = orders[:, : self.grid.size]
        shortfall = np.maximum(self.needs - USABLE * self.fabric.memory[used], 0).max(axis=1)
        remaining = np.arange(len(orders))
        for scores in (shortfall, *self.time_model.totals(used)):
            remaining = remaining[scores[remaining] <= scores[remaining].min() * (1 + _ROUNDING)]
        best: HostArray = orders[remaining[0]]
        return best

    def _nested(self) -> Iterator[HostArray]:
        """Each nesting of the axes, first with sharding innermost, and then the given order."""
        grid = self.grid
        shape = (grid.pipeline, grid.data, grid.sharding)
        for base in {base.tobytes(): base for base in self._base_orders()}.values():
            for axes in permutations(range(3)):
                block = base[: grid.size].reshape([shape[axis] for axis in axes])
                yield block.transpose(np.argsort(axes)).reshape(-1)
        yield np.arange(grid.size)

    def _base_orders(self) -> Iterator[HostArray]:
        """Orders of all devices that keep neighbours together, with the better nodes first."""
        fabric, near = self.fabric, self.fabric.by_node
        bases = [near, fabric.by_links]
        if not fabric.is_regular:
            for figure in (fabric.node_size, fabric.flops, fabric.memory):
                least = np.full(fabric.node.max() + 1, np.inf)
                np.minimum.at(least, fabric.node, figure)
                bases.append(near[np.argsort(-least[fabric.node[near]], kind="stable")])
        for base in bases:
            if self.keep_first:
                distance = (base != 0).astype(int) + (fabric.node[base] != fabric.node[0])
                base = base[np.argsort(distance, kind="stable")]
            yield base

    def _every_order(self) -> HostArray:
        """All orders, but for those that only swap interchangeable devices."""
        orders = _permutations(self.fabric.size)
        places, symmetry_class = np.argsort(orders, axis=1), self.fabric.symmetry_class
        kept = orders[:, 0] == 0 if self.keep_first else np.ones(len(orders), bool)
        for a, b in zip(
            *np.nonzero(np.triu(symmetry_class[:, None] == symmetry_class, 1)), strict=True
        ):
            kept &= places[:, a] < places[:, b]
        # Of orders that differ only in their spare devices, one will do.
        kept &= (np.diff(orders[:, self.grid.size :], axis=1) > 0).all(axis=1)
        return orders[kept, : self.grid.size]


@functools.cache
def _permutations(count: int) -> HostArray:
    return np.array(list(permutations(range(count))))
