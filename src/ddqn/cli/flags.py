"""Settings as command-line flags."""

import argparse
import json
from typing import Any, Literal, NoReturn, get_args, get_origin

from ddqn.errors import UserError, suggestion
from ddqn.settings import NAMES_ELSEWHERE, Settings, grouped, parse_count


class Parser(argparse.ArgumentParser):
    """Reads --learning_rate as --learning-rate, and answers a misspelt flag with the nearest."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        words = [_hyphenated(word) for word in args]
        known = self._option_string_actions
        for flag in (word.partition("=")[0] for word in words if word.startswith("--")):
            if flag not in known and flag != "--" and self._subparsers is None:
                ours = NAMES_ELSEWHERE.get(flag[2:].replace("-", "_"))
                nearest = suggestion(_hyphenated(f"--{ours}") if ours else flag, known)
                self.error(f"There is no flag {flag}.{nearest}")
        return super().parse_known_args(words, namespace)

    def error(self, message: str) -> NoReturn:
        sentence = message[0].upper() + message[1:] + "." * (message[-1] not in ".?")
        if "required: ENV" in message:  # --hidden or --dueling may have taken it as a value
            sentence += " Put it before the flags."
        raise UserError(f"{sentence} See {self.prog} --help.")


def _hyphenated(word: str) -> str:
    flag, equals, value = word.partition("=")
    return flag.replace("_", "-") + equals + value if word.startswith("--") else word


def count(text: str) -> int:
    try:
        return parse_count(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text} {error}") from None


def add_env_kwargs(parser: Any) -> None:
    parser.add_argument(
        "--env-kwargs",
        nargs="+",
        action="extend",
        metavar="KEY=VALUE",
        default=argparse.SUPPRESS,
        help=Settings.model_fields["env_kwargs"].description,
    )


def add_settings(parser: Parser) -> None:
    parser.add_argument("--preset", metavar="NAME", help="see ddqn presets; default: by the env")
    parser.add_argument("--config", metavar="FILE.toml", help="settings that override the preset")
    note: str | None = (
        "Flags override the preset and --config. `ddqn presets NAME` shows the values."
    )
    for title, names in grouped().items():
        group, note = parser.add_argument_group(title, note), None
        for name in names:
            _add_setting(group, name)


def _add_setting(group: Any, name: str) -> None:
    field = Settings.model_fields[name]
    flag = f"--{name.replace('_', '-')}"
    kind: Any = field.annotation
    common: dict[str, Any] = {"default": argparse.SUPPRESS}
    common["help"] = str(field.description).replace("%", "%%")
    if name == "env_kwargs":
        add_env_kwargs(group)
    elif kind is bool:
        group.add_argument(flag, nargs="?", const=True, metavar="on|off", **common)
        group.add_argument(
            f"--no-{flag[2:]}",
            dest=name,
            action="store_false",
            default=argparse.SUPPRESS,
            help=argparse.SUPPRESS,
        )
    elif get_origin(kind) is tuple:
        group.add_argument(flag, nargs="*", metavar="N", **common)
    else:
        choices = "|".join(get_args(kind)) if get_origin(kind) is Literal else None
        choices = "N|auto" if kind is int and field.default == "auto" else choices
        group.add_argument(
            flag, metavar=choices or {int: "N", str: "NAME"}.get(kind, "X"), **common
        )


def env_kwargs(words: list[str]) -> dict[str, Any]:
    """KEY=VALUE pairs, or one JSON object. A value is JSON if it can be, and otherwise text."""
    if len(words) == 1 and isinstance(whole := _value(words[0]), dict):
        return whole
    for word in words:
        if "=" not in word:
            raise UserError(f"--env-kwargs takes KEY=VALUE, such as is_slippery=false; got {word}.")
    return {key: _value(text) for key, _, text in (word.partition("=") for word in words)}


def _value(text: str) -> Any:
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except ValueError:
        return text
