"""Reading what earlier releases wrote."""

from collections.abc import Mapping
from typing import Any

from ddqn.settings import FORMAT_1_BEHAVIOUR


def settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of any model, checkpoint, config.toml or study.json, with none missing."""
    return FORMAT_1_BEHAVIOUR | dict(stored)


def checkpoint(header: dict[str, Any], tensors: list[str]) -> dict[str, Any]:
    """A checkpoint's header as it would be written today. `tensors` are their names."""
    if header["format_version"] > 1:
        return header
    progress, learner = header["progress"], header["learner"]
    networks = {
        network: {
            name.removeprefix(f"{network}."): {"$tensor": name}
            for name in tensors
            if name.startswith(f"{network}.")
        }
        for network in ("online", "target")
    }
    progress["last_row"]["loss"] = progress["last_row"].pop("loss_sum", 0.0)
    state = {
        "weights": {**networks, "moments": {"$tensor": "moments"}},
        "learner": {**learner, "totals": {"loss": learner["loss_sum"]}, "normalizer": {}},
        "replay": {
            "count": progress["blocks"][-1]["stop"],
            "rounds": progress["step"] // len(header["envs"]),
            "newest": {"$array": "newest"},
            "priorities": {"$array": "priorities"},
        },
        "explorer": {},
        "envs": [
            {**past, "actions": {"$array": f"actions.{env}"}}
            for env, past in enumerate(header["envs"])
        ],
        "episodes": progress.pop("tally"),
    }
    return {**header, "state": state}
