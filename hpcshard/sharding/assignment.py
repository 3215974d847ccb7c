"""On which replica, and in which round, each microbatch of a step runs. Pure."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Assignment:
    """Deals microbatches to replicas in turn. A round is one microbatch on each replica.

    Gradients are added in the order of their microbatches' numbers, which no dealing changes.
    """

    replicas: int

    def number(self, replica: int, round: int) -> int:
        """The microbatch that a replica computes in a round."""
        return round * self.replicas + replica

    def numbers(self, replica: int, microbatches: int) -> list[int]:
        """A replica's share of a step, round by round."""
        dealt = (self.number(replica, round) for round in range(self.rounds(microbatches)))
        return [number for number in dealt if number < microbatches]

    def rounds(self, microbatches: int) -> int:
        return -(-microbatches // self.replicas)

    def summation_order(self) -> list[int]:
        """The replicas, in the order in which their gradients of any one round are added."""
        return sorted(range(self.replicas), key=lambda replica: self.number(replica, 0))
