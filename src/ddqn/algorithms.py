"""The one place where algorithms differ: who chooses the next action, and who scores it."""

from typing import NamedTuple


class Pass(NamedTuple):
    """One forward pass of an update, which gives (batch, actions) Q-values."""

    target: bool  # with the target network's weights, not the online ones
    next_state: bool
    other: bool = False  # by the other of two networks, which has not seen these transitions

    def network_for(self, member: int) -> int:
        """Which network makes this pass over the transitions that `member` learns from."""
        return 1 - member if self.other else member


Q = Pass(target=False, next_state=False)  # the pass that gradients flow through
TARGET_Q = Pass(target=True, next_state=False)
NEXT_Q = Pass(target=False, next_state=True)
NEXT_TARGET_Q = Pass(target=True, next_state=True)


class Algorithm(NamedTuple):
    chooser: Pass
    scorer: Pass

    @property
    def network_count(self) -> int:
        return 2 if self.chooser.other or self.scorer.other else 1


ALGORITHMS = {
    "double": Algorithm(chooser=NEXT_Q, scorer=NEXT_TARGET_Q),
    # One network does both, so a lucky error is both picked and believed.
    "dqn": Algorithm(chooser=NEXT_TARGET_Q, scorer=NEXT_TARGET_Q),
    "independent": Algorithm(chooser=NEXT_Q, scorer=NEXT_TARGET_Q._replace(other=True)),
}
