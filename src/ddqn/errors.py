"""The errors that end a command with a message in place of a traceback."""

import difflib
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path


class UserError(Exception):
    """A mistake that the user can mend. The message names the cause and the mend."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C or another signal stopped the work. The message says how to go on."""

    def __init__(self, message: str, signal: int = 2) -> None:
        super().__init__(message)
        self.signal = signal


def suggestion(word: str, choices: Iterable[str]) -> str:
    """' Did you mean X?' for the choice nearest to `word`, or nothing if none is near."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[nearest[0]]}?" if nearest else ""


def command_line(*words: str) -> str:
    """The words, quoted for this system's shell."""
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def ddqn_command(*words: str) -> str:
    """What to type. `make train` starts a ddqn that is not on the PATH."""
    is_hidden = Path(sys.argv[0]).name == "ddqn" and not shutil.which("ddqn")
    return command_line(sys.argv[0] if is_hidden else "ddqn", *words)


def missing_extra(purpose: str, extra: str) -> UserError:
    return UserError(
        f"{purpose} needs the {extra} extra. In your clone of ddqn, run make {extra}, or install "
        f'it as ".[{extra}]".'
    )
