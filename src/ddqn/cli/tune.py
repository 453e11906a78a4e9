"""The `tune` command."""

from typing import Any

import ddqn
from ddqn.cli import flags, study
from ddqn.studies import ranges


def add_arguments(parser: flags.Parser) -> None:
    parser.usage = (
        "ddqn tune ENV --trials N [--search SETTING=LOW..HIGH|A,B]... --out DIR [--ray ADDRESS] "
        "[--SETTING VALUE ...]"
    )
    parser.set_defaults(typed="")
    add = parser.add_argument
    add("env", metavar="ENV", help="as for train")
    add("--trials", type=flags.count, required=True, metavar="N", help="in all, with the start")
    add(
        "--search",
        action="append",
        default=[],
        metavar="SETTING=LOW..HIGH|A,B",
        help=f"default: {', '.join(ranges.DEFAULT)}",
    )
    add("--out", required=True, metavar="DIR", help="the same command again goes on there")
    study.add_launching(parser)
    flags.add_settings(parser)


def tune(typed: str, search: list[str], **options: Any) -> None:
    """Search for better settings, and confirm them on fresh seeds."""
    wanted: dict[str, Any] = study.parse_vary(search, "--search")
    for name, values in wanted.items():
        if len(values) == 1 and ".." in (text := "".join(map(str, values[0]))):
            wanted[name] = text
    with study.repeatable(typed):
        print(ddqn.tune(search=wanted, **options))
