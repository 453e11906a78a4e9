"""Write docs/reference.md from the command's parser and `Settings`. A test keeps it current."""

import argparse
import json
from pathlib import Path

from ddqn.cli import build_parser
from ddqn.presets import PRESETS
from ddqn.settings import Settings, grouped

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
SHOWN_PRESETS = ("control", "atari", "atari-quick", "paper")

COMMANDS = """\
# Commands and settings

<!-- Written by scripts/write_reference.py. -->

Progress goes to standard error, and results to standard output. A mistake exits with status 2 and
a message; a study with a failed run exits with 1.
"""
SETTINGS = """
## Settings

A setting has one name as a flag (`--learning-rate`), a TOML key and a Python keyword. Later wins:
the env's default preset, `--preset`, `--config`, flags. `ddqn presets NAME` prints a whole preset
as a file that `--config` reads.

- A step is one action in one env; in a game, 4 frames. Counts are summed over all envs, so
  `num_envs` changes no schedule, and `steps` is rounded up to a multiple of it.
- A count can be written `5e6`, `5_000_000` or `5M`.
- A switch is `--dueling`, `--no-dueling` or `--dueling off`. Widths are `--hidden 64 64`.
- `save_every`, `plot_every` and `record_every` each also act once at the end, unless they are 0.
"""


def row(*cells: object) -> str:
    return "| " + " | ".join(str(cell).replace("|", r"\|") for cell in cells) + " |"


def command_lines(name: str, parser: argparse.ArgumentParser) -> list[str]:
    lines = [
        "",
        f"## `ddqn {name}`",
        "",
        parser.description,
        "",
        "| Argument | Meaning |",
        "|---|---|",
    ]
    takes_settings = "--gamma" in parser._option_string_actions
    for action in parser._actions[1:]:
        if not (takes_settings and action.dest in Settings.model_fields):
            words = " ".join(filter(None, [*action.option_strings, action.metavar]))
            lines.append(row(f"`{words}`", action.help))
    return lines + [row("`--SETTING VALUE`", "any of the [settings](#settings)")] * takes_settings


def page() -> str:
    lines = [COMMANDS.rstrip()]
    for name, parser in build_parser()._subparsers._group_actions[0].choices.items():
        lines += command_lines(name, parser)
    lines.append(SETTINGS.rstrip())
    for title, names in grouped().items():
        header = row("Setting", "Meaning", "Limit", *(f"`{name}`" for name in SHOWN_PRESETS))
        lines += ["", f"### {title}", "", header, "|---" * (3 + len(SHOWN_PRESETS)) + "|"]
        lines += map(setting_row, names)
    return "\n".join(lines) + "\n"


def setting_row(name: str) -> str:
    field = Settings.model_fields[name]
    values = (json.dumps(getattr(PRESETS[p].settings, name)).strip('"') for p in SHOWN_PRESETS)
    most = min((rule.le for rule in field.metadata if hasattr(rule, "le")), default=10**12)
    limit = f"{most:,}" if most < 10**12 else ""
    return row(f"`{name}`", field.description, limit, *(v.replace("null", "") for v in values))


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
