"""Names for a task's variants that say how they differ."""

import re
from collections.abc import Collection, Sequence

from ddqn.pages.run_logs import printable
from ddqn.settings import SHARES
from ddqn.storage.identity import without_folders

LONGEST_LABEL, LONGEST_VALUE = 48, 40
UNLESS_GIVEN = {"network": "built-in", "objective": "built-in", "init_from": "none"}
FOLLOW_STEPS = (*SHARES, "replay_capacity", "eval_max_steps")


def variant_labels(variants: Sequence[dict[str, str]], varied: Collection[str]) -> list[str]:
    """Each of `variants` has its algorithm and the settings that differ. A study set `varied`."""
    names = [name for name in variants[0] if len({each[name] for each in variants}) > 1]
    shown = {name: _short_values({each[name] for each in variants}) for name in names}

    def label(variant: dict[str, str], chosen: Sequence[str]) -> str:
        words = [
            variant[name] if name == "algorithm" else f"{printable(name)}={shown[name][value]}"
            for name, value in variant.items()
            if name in chosen and value != UNLESS_GIVEN.get(name)
        ]
        return ", ".join(words) or variant["algorithm"]

    chosen, more = names, ""
    if "preset" in names or max(len(label(each, names)) for each in variants) > LONGEST_LABEL:
        chosen = _telling_apart(variants, names, varied)
        rest = set(names).difference(chosen, FOLLOW_STEPS if "steps" in chosen else ())
        if rest and "preset" not in chosen:
            more = f" (+{len(rest)} more)"
    labels = [label(variant, chosen) + more for variant in variants]
    return [
        text if labels.count(text) == 1 else f"{text} #{labels[: place + 1].count(text)}"
        for place, text in enumerate(labels)
    ]


def _telling_apart(
    variants: Sequence[dict[str, str]], names: list[str], varied: Collection[str]
) -> list[str]:
    """What the user chose to vary, and as few other settings as leave no two variants alike."""

    def kinds(chosen: list[str]) -> int:
        return len({tuple(variant[name] for name in chosen) for variant in variants})

    chosen = [name for name in names if name in (*varied, *UNLESS_GIVEN, "algorithm")]
    while kinds(chosen) < len(variants):
        chosen.append(max(names, key=lambda name: kinds([*chosen, name])))
    return chosen


def _short_values(values: Collection[str]) -> dict[str, str]:
    """Long values, and paths that end alike, are cut down to the words in which they differ."""
    short = {value: without_folders(value) for value in values}
    words = {value: re.findall(r"[\w.+-]+", value) for value in values}
    shared = set.intersection(*map(set, words.values()))
    alike = len(set(short.values())) < len(values)
    for value, text in short.items():
        if alike or len(text) > LONGEST_VALUE:
            own = "…".join([word for word in words[value] if word not in shared][-2:])
            short[value] = f"…{(own or text)[-LONGEST_VALUE:]}"
    return short
