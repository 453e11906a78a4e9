"""`ddqn explain`: one self-contained HTML page on why a max overestimates, and what cures it."""

from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np

from ddqn.errors import UserError
from ddqn.files import write_whole
from ddqn.pages import experiments
from ddqn.pages.experiments import Floats
from ddqn.pages.templating import template

MOST_ACTIONS = 32  # the end of the live experiment's slider; more bars would not fit a phone
_PLOTTED = slice(None, None, 4)  # Figure 2's means need a finer grid than its curves do


def write_explanation(out: Path) -> Path:
    """Write the page to `out`, an HTML file or a folder for explain.html, and return the file."""
    try:
        if out.is_dir() or not out.suffix:
            out = out / "explain.html"
        if out.suffix.lower() not in (".html", ".htm"):
            raise UserError(
                f"The explanation is a web page, and a browser would not open {out} as one. "
                f"Name it {out.with_suffix('.html')}, or give a folder."
            )
        write_whole(out, _render())
    except OSError as error:
        raise UserError(f"Cannot write {out}: {error.strerror}. Choose another place.") from error
    return out


def _render() -> str:
    by_actions = experiments.bias_by_actions()
    fits = experiments.polynomial_fits()
    task = experiments.TwoStateTask()
    left = {
        "single": task.share_going_left(double=False),
        "double": task.share_going_left(double=True),
    }
    page = template("explain.html", signed=_signed, percent="{:.1%}".format, grouped="{:,}".format)
    return page.render(
        verbatim=_verbatim,
        most_actions=MOST_ACTIONS,
        by_actions=by_actions,
        fits=fits,
        task=task,
        left=left,
        data=_for_scripts(by_actions, fits, left),
    )


def _for_scripts(
    by_actions: experiments.BiasByActions,
    fits: list[experiments.PolynomialFits],
    left: dict[str, Floats],
) -> dict[str, Any]:
    return {
        "normalMax": _rounded(experiments.expected_normal_max(np.arange(MOST_ACTIONS + 1)), 6),
        "byActions": {
            "actions": by_actions.actions.tolist(),
            "exact": _rounded(by_actions.exact_max),
            "max": _rounded(by_actions.sampled_max),
            "double": _rounded(by_actions.sampled_double),
        },
        "fits": [
            {
                "states": _rounded(fit.states[_PLOTTED]),
                "truth": _rounded(fit.truth[_PLOTTED]),
                "estimates": _rounded(fit.estimates[:, _PLOTTED]),
                "maxError": _rounded(fit.max_error[_PLOTTED]),
                "doubleError": _rounded(fit.double_error[_PLOTTED]),
            }
            for fit in fits
        ],
        "left": {learner: _rounded(shares) for learner, shares in left.items()},
    }


def _verbatim(name: str) -> str:
    """A style sheet or script as it is, so that Jinja never reads its braces."""
    return (files("ddqn.pages") / "templates" / name).read_text(encoding="utf-8")


def _rounded(values: Floats, digits: int = 3) -> list[Any]:
    return list(values.round(digits).tolist())


def _signed(value: float, digits: int = 2) -> str:
    return f"{value:+z.{digits}f}".replace("-", "\N{MINUS SIGN}")
