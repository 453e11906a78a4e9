"""One self-contained page on any set of runs, with its figures and summary.csv beside it."""

import base64
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from ddqn import published
from ddqn.errors import UserError
from ddqn.files import write_whole
from ddqn.pages import diagnostic_plots, outputs, plots, report_figures, statistics
from ddqn.pages.answers import Answer, answer_games, answer_task
from ddqn.pages.chart_style import look, png_bytes
from ddqn.pages.report_figures import Looks
from ddqn.pages.run_logs import Planned, RunLog, planned_runs, printable, read_runs
from ddqn.pages.summary_csv import summary_csv
from ddqn.pages.templating import template
from ddqn.pages.variants import Task, group_runs
from ddqn.pages.verdicts import Suite, Verdict, judge_games, judge_task, number
from ddqn.storage import layout
from ddqn.storage.diagnosis import Diagnosis
from ddqn.storage.identity import without_folders
from ddqn.storage.tables import Table, read_table

MOST_CAUSES = 10  # that are printed; the page has all
DPI = 180
# The most tasks, and variants of a task, that can be taken in at once, in words or in a picture.
FEW_TASKS, FEW_VARIANTS = 6, 4


@dataclass(frozen=True)
class Report:
    path: Path
    verdicts: list[str]  # plain text, one line each
    summary: Path
    figures: list[Path]


@dataclass(frozen=True)
class Picture:
    filename: str
    description: str
    content: bytes
    narrow: Picture | None = None  # drawn again for a phone, if this is wider than a panel

    @property
    def data_uri(self) -> str:
        kind = self.filename.rpartition(".")[2]
        return f"data:image/{kind};base64,{base64.b64encode(self.content).decode()}"


@dataclass
class Section:
    task: Task
    answer: Answer
    verdicts: list[Verdict]
    results: list[Picture] = field(default_factory=list)
    values: list[Picture] = field(default_factory=list)
    diagnostics: list[Picture] = field(default_factory=list)

    @property
    def is_grid(self) -> bool:
        return len(self.task.variants) > FEW_VARIANTS

    @property
    def diagnosed(self) -> list[tuple[RunLog, Diagnosis]]:
        runs = [run for variant in self.task.variants for run in variant.runs]
        return [(run, run.diagnosis) for run in runs if run.diagnosis and run.status == "finished"]

    @property
    def against_random(self) -> str:
        """One sentence on all of the task's runs."""
        if not (found := [diagnosis for _, diagnosis in self.diagnosed]):
            return ""
        score = number(float(np.mean([each.random_score for each in found])))
        behind = sum(not each.is_better for each in found)
        outcome = f"allowing for chance, {behind:,} of {len(found):,} runs did no better"
        return f"Random play scores {score}" + (f"; {outcome}." if behind else ".")


def write_report(paths: Sequence[Path], out: Path | None = None) -> Report:
    """Report on the runs in or under `paths`. The page goes to `out`, or into the first folder."""
    paths = [Path(path) for path in paths]
    runs = read_runs(paths)
    planned = planned_runs(paths, runs)
    page = outputs.page_path(paths, None if out is None else Path(out))

    tasks = group_runs(runs)
    sections = [Section(task, answer_task(task), judge_task(task)) for task in tasks]
    suite = judge_games(tasks)
    overall = answer_games(suite) if suite else None
    labels = dict.fromkeys(variant.label for task in tasks for variant in task.variants)
    looks = {label: look(index) for index, label in enumerate(labels)}
    only_run = runs[0] if planned.runs == 1 and tasks else None

    if only_run:
        _draw_run(sections[0], only_run)
        extras = {}
    else:
        for index, section in enumerate(sections, start=1):
            _draw_task(section, index, looks)
        extras = _draw_across_tasks(tasks, suite, looks)

    table = summary_csv(runs).encode()
    html = template("report.html", number=number, shortened=without_folders).render(
        mark=outputs.mark(page, paths, table),
        planned=planned,
        statistics=statistics,
        citation=published.CITATION,
        np=np,
        runs=runs,
        sections=sections,
        has_few_tasks=len(tasks) <= FEW_TASKS,
        overall=overall,
        suite=suite,
        suite_picture=extras.get("suite"),
        looks=looks,
        only_run=only_run,
        recording=_latest_recording(only_run.folder) if only_run else None,
    )
    pictures = [one for each in sections for one in each.results + each.values + each.diagnostics]
    try:
        summary = outputs.summary_path(page)
        contents = {each.filename: each.content for each in (*pictures, *extras.values())}
        figures = outputs.write_figures(page, contents)
        write_whole(summary, table)
        write_whole(page, html.encode(errors="replace"))
    except OSError as error:
        raise UserError(f"Cannot write {page} ({error}). Choose another --out.") from error
    lines = _answer_lines(overall, sections) + _verdict_lines(runs, planned, sections, suite)
    return Report(page, lines, summary, figures)


def _answer_lines(overall: Answer | None, sections: list[Section]) -> list[str]:
    lines = overall.lines() if overall else []
    for each in sections:
        if len(sections) > FEW_TASKS:
            lines.append(each.answer.lines()[0])
        else:
            lines += each.answer.lines() + _table_lines(each) * (len(each.task.variants) > 2)
    return lines


def _table_lines(section: Section) -> list[str]:
    lines = [f"  {'Rank':>4} {'Score':>9} {'Bias':>9}  {'Standing':<11}  Variant"]
    for rank, variant in enumerate(section.task.ranked, start=1):
        score = number(variant.score.value) if variant.score else "-"
        bias = number(variant.bias.value, signed=True) if variant.bias else "-"
        standing = section.answer.standings.get(variant.label, "-")
        lines.append(f"  {rank:>4} {score:>9} {bias:>9}  {standing:<11}  {variant.label}")
    return lines


def _verdict_lines(
    runs: list[RunLog], planned: Planned, sections: list[Section], suite: Suite | None
) -> list[str]:
    lines = [
        verdict.line(each.task.env)
        for each in sections
        for verdict in each.verdicts
        # A grid's many lines would push the answer off the screen. The page has them all.
        if not (each.is_grid and (verdict.about_sign or verdict.outcome == "inconclusive"))
    ]
    if suite:
        lines += [verdict.line(f"Across {len(suite.games)} games") for verdict in suite.verdicts]
    for each in sections:
        if planned.runs == 1:
            lines += [printable(line) for _, found in each.diagnosed for line in found.lines()]
        elif not all(found.is_better for _, found in each.diagnosed):
            lines.append(f"{each.task.env}: {each.against_random}")
    broken = [run for run in runs if run.status in ("failed", "unreadable")][:MOST_CAUSES]
    lines += [
        printable(f"{run.name}, {run.status}: {' '.join(run.note.split())}") for run in broken
    ]
    left_out = Counter[str](run.status for run in runs if run.status != "finished")
    if left_out := left_out + Counter({"not begun": planned.runs - len(runs)}):
        counts = ", ".join(f"{count} {status}" for status, count in left_out.items())
        used = planned.runs - left_out.total()
        lines.append(f"The verdicts rest on {used:,} of {planned}. Left out: {counts}.")
    return lines


def _picture(name: str, description: str, figure: Figure) -> Picture:
    return Picture(f"{name}.png", description, png_bytes(figure, DPI, outputs.FIGURE_MARK))


def _draw_run(section: Section, run: RunLog) -> None:
    def drawn(
        name: str, description: str, draw: Callable[[Table, bool], Figure | None], log: Table
    ) -> list[Picture]:
        wide, narrow = draw(log, False), draw(log, True)
        if not (wide and narrow):
            return []
        picture = _picture(name, description, wide)
        return [replace(picture, narrow=_picture(name, description, narrow))]

    episodes, progress = (read_table(run.folder / n) for n in (layout.EPISODES, layout.PROGRESS))
    section.results = drawn(
        "scores", "Each training episode's score", plots.scores_figure, episodes
    )
    if len(run.evaluations["step"]):
        description = "Estimate against realised return"
        section.values = drawn("values", description, plots.values_figure, run.evaluations)
    section.diagnostics = [
        *drawn("diagnostics", "How learning went", diagnostic_plots.diagnostics_figure, progress),
        *drawn(
            "info", "Numbers in each episode's last info", diagnostic_plots.info_figure, episodes
        ),
    ]


def _draw_task(section: Section, index: int, looks: Looks) -> None:
    task = section.task
    # Numbered, as two names can have the same letters and digits.
    stem = f"{index}_{_slug(task.env)}"
    for name, description, draw in (
        ("learning", "training score over steps", report_figures.learning_figure),
        ("scores", "final score of each run", report_figures.scores_figure),
        ("bias", "final bias of each run", report_figures.bias_figure),
    ):
        figure = draw(task, looks)
        section.results.append(_picture(f"{stem}_{name}", f"{task.env}: {description}", figure))
    for variant in task.ranked if task.value_range else []:
        name = f"{stem}_values_{task.variants.index(variant) + 1}_{_slug(variant.label)}"
        description = f"{task.env}, {variant.label}: estimate against realised return"
        figure = report_figures.values_figure(task, variant, looks)
        section.values.append(_picture(name, description, figure))


def _draw_across_tasks(tasks: list[Task], suite: Suite | None, looks: Looks) -> dict[str, Picture]:
    pictures = {}
    if suite:
        figure = report_figures.suite_figure(suite, looks)
        pictures["suite"] = _picture("atari", "Human-normalised scores across games", figure)
    if 0 < len(tasks) <= FEW_TASKS and all(len(task.variants) <= FEW_VARIANTS for task in tasks):
        figure = report_figures.overview_figure(tasks, looks)
        pictures["overview"] = _picture("overview", "Values and scores on every task", figure)
        figure = report_figures.values_and_scores_figure(tasks, looks)
        pictures["figure_3"] = _picture("values_and_scores", "Values above scores", figure)
    return pictures


def _slug(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9]+", "-", name)[:48].strip("-")


def _latest_recording(folder: Path) -> Picture | None:
    recordings = {
        int(match[1]): path
        for path in folder.glob(layout.recording("*"))
        if (match := re.fullmatch(r"episode_(\d+)", path.stem))
    }
    if not recordings:
        return None
    episode, path = max(recordings.items())
    return Picture(path.name, f"The agent after {episode:,} episodes", path.read_bytes())
