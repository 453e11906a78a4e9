"""What makes two runs the same experiment."""

import os

from ddqn.envs.names import Source


def provenance(
    source: Source, network: object, objective: object, init_from: str | os.PathLike | None
) -> dict[str, str]:
    """A name for each input of a run that its settings do not hold, where it has one."""
    given = {"network": network, "objective": objective, "init_from": init_from}
    return {name: type(value).__name__ for name, value in given.items() if value is not None}
