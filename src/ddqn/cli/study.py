"""The `study` command."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, get_origin

import ddqn
from ddqn.cli import flags
from ddqn.errors import Interrupted, UserError
from ddqn.settings import ENV_KWARG, Settings
from ddqn.studies import grid


def add_arguments(parser: flags.Parser) -> None:
    parser.usage = (
        "ddqn study ENV... --seeds N [--vary SETTING=A,B]... --out DIR [--ray ADDRESS] "
        "[--SETTING VALUE ...]"
    )
    parser.set_defaults(typed="")
    add = parser.add_argument
    add("envs", nargs="+", metavar="ENV", help="as for train, or atari49 or atari57")
    add(
        "--seeds",
        type=flags.count,
        default=10,
        metavar="N",
        help="counted from --seed; default: 10",
    )
    add(
        "--vary",
        action="append",
        default=[],
        metavar="SETTING=A,B",
        help="as in n_step=1,3 or hidden=64x64,256; "
        "several make a grid; default: dqn against double",
    )
    add("--out", metavar="DIR", help="the study's folder; the same command again finishes it")
    add_launching(parser)
    add("--dry-run", action="store_true", help="only list the runs, with time, memory and disk")
    flags.add_settings(parser)


def add_launching(parser: flags.Parser) -> None:
    add = parser.add_argument
    add("--workers", type=flags.count, metavar="N", help="runs at a time; default: all that fit")
    add("--ray", metavar="ADDRESS", help="a Ray cluster's HOST:PORT, or auto")


@contextmanager
def repeatable(typed: str) -> Iterator[None]:
    """After an interrupt, say that the same command goes on."""
    try:
        yield
    except Interrupted as stop:
        raise Interrupted(f"{stop}\nGo on with: {typed}", stop.signal) from None


def study(typed: str, vary: list[str], **options: Any) -> int:
    """Compare settings over many seeds, and write the report."""
    if not options["out"] and not options["dry_run"]:
        raise UserError("A study needs a folder. Add --out DIR.")
    axes = parse_vary(vary)
    changes = {name: value for name, value in options.items() if name in Settings.model_fields}
    variants = grid.variants(axes, options["preset"], options["config"], changes)
    grid.seed_count(options["seeds"], len(variants))
    with repeatable(typed):
        result = ddqn.study(vary=axes, **options)
    print(result)
    return 0 if options["dry_run"] or not result.failed else 1


def parse_vary(words: list[str], flag: str = "--vary") -> dict[str, list[Any]]:
    axes = {}
    for word in words:
        name, _, values = (part.strip() for part in word.partition("="))
        setting, dot, key = name.partition(".")
        name = setting.lstrip("-").replace("-", "_") + dot + key
        texts = [text.strip() for text in re.split(r",(?![^\[]*\])", values)]  # not within [...]
        if not name or not all(texts):
            raise UserError(f"{flag} takes SETTING=A,B, such as n_step=1,3; got {word}.")
        if name in axes:
            raise UserError(f"{name} is varied twice. Give all its values in one {flag}.")
        axes[name] = [_value(name, text) for text in texts]
    return axes


def _value(name: str, text: str) -> Any:
    if name.startswith(ENV_KWARG):
        return flags.env_kwargs([f"key={text}"])["key"]
    if (
        name in Settings.model_fields
        and get_origin(Settings.model_fields[name].annotation) is tuple
    ):
        return [] if text == "none" else re.findall(r"[^\s,x\[\]]+", text)
    return text
