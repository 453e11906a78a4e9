"""A search's trials.csv and its page."""

from pathlib import Path

from ddqn.digits import number_text
from ddqn.files import write_whole
from ddqn.pages.search_verdict import Candidate, Finding, Trial
from ddqn.pages.summary_csv import table_csv
from ddqn.pages.templating import template
from ddqn.pages.variants import setting_text
from ddqn.storage import layout


def write(
    folder: Path,
    env: str,
    trials: list[Trial],
    candidates: list[Candidate],
    finding: Finding,
    importances: dict[str, float],
) -> None:
    confirmed = {each.trial.number: each.mean for each in candidates}
    rows = [
        {"trial": one.number, "status": one.status, "step": one.step, "score": one.score}
        | {"confirmed_score": confirmed.get(one.number), **one.values, "note": one.note}
        for one in trials
    ]
    write_whole(folder / layout.TRIALS, table_csv(rows))
    scores = [trial.score for trial in trials if trial.score is not None]
    lowest, spread = min(scores), max(scores) - min(scores)
    page = template("search.html", number=number_text, setting=setting_text).render(
        env=env,
        trials=trials,
        candidates=candidates,
        finding=finding,
        importances=importances,
        share=lambda score: (score - lowest) / spread if spread else 1,
    )
    write_whole(folder / layout.REPORT, page)
