"""summary.csv: one row a run, for the user's own analysis."""

import csv
import io
from typing import Any

from ddqn.pages.run_logs import RunLog, printable
from ddqn.pages.variants import setting_text
from ddqn.published import human_normalised

FINAL_COLUMNS = ("episodes", "score_mean", "score_std", "capped")
LAST_COLUMNS = (
    "value_estimate",
    "value_realised",
    "value_bias",
    "value_bias_low",
    "value_bias_high",
)
HEADER_START = b"run,env,variant,seed,status,step,"


def summary_csv(runs: list[RunLog]) -> str:
    return table_csv([_row(run) for run in runs])


def table_csv(rows: list[dict[str, Any]]) -> str:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_cell, columns))
    writer.writerows([_cell(row.get(column)) for column in columns] for row in rows)
    return text.getvalue()


def _row(run: RunLog) -> dict[str, Any]:
    score = run.final.get("score_mean")
    row = {
        "run": run.name,
        "env": run.env,
        "variant": run.variant,
        "seed": run.settings.get("seed"),
        "status": run.status,
        "step": run.step,
        "seconds": run.seconds,
        "best_step": run.best_step,
        **{column: run.final.get(column) for column in FINAL_COLUMNS},
        "human_normalised": None if score is None else human_normalised(run.game, score),
        **{column: run.last.get(column) for column in LAST_COLUMNS},
        "note": " ".join(run.note.split()),
    }
    inputs = run.settings | run.provenance
    return row | {name: value for name, value in inputs.items() if name not in row}


def _cell(value: Any) -> str:
    if value is None:
        return ""
    if not isinstance(value, str):
        return setting_text(value)
    # A spreadsheet would run such text as a formula. An apostrophe is its mark for plain text.
    is_formula = value.lstrip().startswith(("=", "+", "-", "@"))
    return "'" * is_formula + printable(value)
