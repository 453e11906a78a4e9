"""The `ddqn` command. It checks what it can before the slow imports, and then calls the library."""

import json
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import ddqn
from ddqn import presets
from ddqn.cli import flags, study, tune
from ddqn.errors import Interrupted, UserError, ddqn_command
from ddqn.settings import Settings


def main(argv: Sequence[str] | None = None) -> int:
    parser = build_parser()
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        arguments = vars(parser.parse_args(words or ["-h"]))
        if "typed" in arguments:
            arguments["typed"] = ddqn_command(*words)
        if "env_kwargs" in arguments:
            arguments["env_kwargs"] = flags.env_kwargs(arguments["env_kwargs"])
        return arguments.pop("command")(**arguments) or 0
    except (UserError, OSError) as error:
        print(f"ddqn: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt as stop:
        with suppress(OSError):  # the terminal may be gone
            print(str(stop) or "Stopped.", file=sys.stderr)
        return 128 + (stop.signal if isinstance(stop, Interrupted) else 2)


def build_parser() -> flags.Parser:
    parser = flags.Parser(prog="ddqn", description=ddqn.__doc__)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(function: Any) -> Any:
        name, summary = function.__name__.lstrip("_"), function.__doc__
        added = commands.add_parser(name, help=summary, description=summary)
        added.set_defaults(command=function)
        return added

    def add_env(to: Any) -> None:
        to.add_argument("--env", help="needed where the saved env is in a module")

    def add_workers(to: Any) -> None:
        about = Settings.model_fields["env_workers"].description
        to.add_argument("--env-workers", type=flags.count, metavar="N", help=about)

    def add_model(to: Any) -> None:
        to.add_argument(
            "policy", metavar="RUN_OR_MODEL", help="a run's folder gives its best model"
        )

    def add_playing(to: Any) -> None:
        add_model(to)
        add_env(to)
        flags.add_env_kwargs(to)
        to.add_argument("--seed", type=flags.count, default=0, metavar="N", help="default: 0")
        to.add_argument("--epsilon", type=float, metavar="X", help="chance of a random action")
        to.add_argument(
            "--max-steps",
            type=flags.count,
            metavar="N",
            help="stop each episode here, even before the env's time limit",
        )

    train = command(_train)
    train.usage = (
        "ddqn train ENV [--preset NAME] [--config FILE.toml] [--out DIR] [--SETTING VALUE ...]"
    )
    train.add_argument(
        "env", metavar="ENV", help="Breakout, CartPole-v1, module:Id-v0 or module:function"
    )
    train.add_argument("--eval-env", metavar="ENV", help="evaluate and pick the best model there")
    train.add_argument("--out", metavar="DIR", help="the run's folder; default: a new one in runs/")
    train.add_argument("--init-from", metavar="MODEL", help="start from a saved model's weights")
    flags.add_settings(train)

    resume = command(_resume)
    resume.add_argument("run", metavar="RUN", help="the run's folder")
    resume.add_argument("--steps", type=flags.count, metavar="N", help="the new total")
    resume.add_argument("--stop-at-score", type=float, metavar="X", help="a new score to stop at")
    resume.add_argument("--device", metavar="NAME", help="auto, cpu, cuda or cuda:N")
    resume.add_argument("--threads", type=flags.count, metavar="N", help="CPU threads")
    add_workers(resume)
    add_env(resume)
    resume.add_argument("--eval-env", metavar="ENV", help="likewise for the saved eval_env")

    evaluate = command(_evaluate)
    add_playing(evaluate)
    evaluate.add_argument(
        "--episodes", type=flags.count, metavar="N", help="default: as in the run"
    )
    add_workers(evaluate)
    evaluate.add_argument("--json", dest="as_json", action="store_true", help="print one object")

    record = command(_record)
    add_playing(record)
    record.add_argument("--out", required=True, metavar="FILE", help="ends in .gif or .mp4")
    record.add_argument("--values", action="store_true", help="draw the Q-values beside the game")

    watch = command(_watch)
    add_playing(watch)
    watch.add_argument(
        "--episodes", type=flags.count, metavar="N", help="default: until the window is closed"
    )
    for each in (record, watch):
        each.add_argument("--scale", type=flags.count, metavar="N", help="times to enlarge")

    study.add_arguments(command(study.study))
    tune.add_arguments(command(tune.tune))

    report = command(_report)
    report.add_argument("paths", nargs="+", type=Path, metavar="RUN_OR_STUDY", help="folders")
    report.add_argument(
        "--out", type=Path, metavar="FILE.html", help="default: in the first folder"
    )

    explain = command(_explain)
    explain.add_argument(
        "--out",
        type=Path,
        default="explain.html",
        metavar="FILE.html",
        help="default: explain.html",
    )

    export = command(_export)
    add_model(export)
    export.add_argument("--out", required=True, metavar="FILE.onnx", help="where to write it")

    command(_presets).add_argument("name", nargs="?", metavar="NAME", help="the preset to print")
    return parser


def _check_settings(options: dict[str, Any]) -> None:
    changes = {name: value for name, value in options.items() if name in Settings.model_fields}
    presets.layered(options["preset"] or "control", options["config"], changes)


def _train(**options: Any) -> None:
    """Train one agent."""
    _check_settings(options)
    print(ddqn.train(**options))


def _resume(**options: Any) -> None:
    """Go on from a run's last checkpoint."""
    print(ddqn.resume(**options))


def _evaluate(policy: str, as_json: bool, **options: Any) -> None:
    """Give true scores, and say whether the Q-values can be believed."""
    model = ddqn.load(policy)
    result = ddqn.evaluate(model, **options)
    print(json.dumps(result.as_dict()) if as_json else f"{model}:\n{result}")


def _record(**options: Any) -> None:
    """Record one episode."""
    episode = ddqn.record(**options)
    print(f"Wrote {options['out']}: score {episode.score:,g} in {episode.length:,} steps.")


def _watch(**options: Any) -> None:
    """Play in a window, with the Q-values beside the game."""
    from ddqn.recording.window import require_display

    require_display()
    for number, episode in enumerate(ddqn.watch(**options), start=1):
        print(f"Episode {number:,}: score {episode.score:,g} in {episode.length:,} steps.")


def _report(paths: list[Path], out: Path | None) -> None:
    """Write one page on runs or a study."""
    from ddqn.pages.report import write_report

    report = write_report(paths, out)
    print(*report.verdicts, f"Wrote {report.path}", sep="\n")


def _explain(out: Path) -> None:
    """Write the interactive page on why the max leans high."""
    from ddqn.pages.explain import write_explanation

    print(f"Wrote {write_explanation(out)}. Open it in a browser.")


def _export(**options: Any) -> None:
    """Write an ONNX file from raw observations to Q-values, and check it."""
    print(ddqn.export(**options))


def _presets(name: str | None) -> None:
    """List the presets, or print one as TOML."""
    if name:
        print(presets.named(name).to_toml(), end="")
        return
    for title, preset in presets.PRESETS.items():
        default = f"; the default for {preset.default_for}" if preset.default_for else ""
        print(f"{title:12} {preset.summary}{default}")
