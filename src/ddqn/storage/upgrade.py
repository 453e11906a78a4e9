"""Reading what earlier releases wrote."""

from collections.abc import Mapping
from typing import Any

# Each setting that format 1 lacks, with the value that does what format 1 did. Defaults may
# change, and these never do.
FORMAT_1_BEHAVIOUR: dict[str, Any] = {
    "sticky_actions": None,  # TOML leaves it out
    "stop_at_score": None,
}


def settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of any model, checkpoint, config.toml or study.json, with none missing."""
    return FORMAT_1_BEHAVIOUR | dict(stored)


def counts_for_auto(stored: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Any]:
    """The changes to `now` with which a study that began before "auto" goes on as it began."""
    return {
        name: count
        for name, count in {"eval_episodes": 10, "eval_max_steps": 10_000}.items()
        if now.get(name) == "auto" and stored.get(name) == count
    }
