import base64
import csv
import json
import shutil

import numpy as np
import pytest
import tomlkit
from browser import DESKTOP, PHONE, chromium, visiting
from PIL import Image
from synthetic_runs import write_run, write_variant

from ddqn.errors import UserError
from ddqn.pages.chart_style import look
from ddqn.pages.report import DPI, write_report
from ddqn.pages.report_figures import bias_figure, values_and_scores_figure, values_figure
from ddqn.pages.run_logs import read_runs
from ddqn.pages.variants import baseline_pairs, group_runs
from ddqn.pages.verdicts import judge_games, judge_task
from ddqn.published import PAPER_SCORES

SPREAD = np.arange(6.0)
ODD_ENV = "=1+1 <script>document.title='x'</script> $\\bad{$ 名"


def summary_rows(report):
    with report.summary.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def tasks_in(*paths):
    return group_runs(read_runs(paths))


def claims(folder):
    return [verdict.claim for task in tasks_in(folder) for verdict in judge_task(task)]


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    for name, score, bias in [("dqn", 100, 10), ("double", 200, 1), ("independent", 100.5, -30)]:
        write_variant(folder, "CartPole-v1", name, score + SPREAD, bias + SPREAD, algorithm=name)
    runs = folder / "runs" / "CartPole-v1" / "dqn"
    write_run(runs / "seed_6", seed=6, algorithm="dqn", bias=-500, finished=False)
    with (runs / "seed_6" / "episodes.csv").open("a") as log:
        log.write("99999,61,")
    (runs / "seed_10").mkdir()
    (runs / "seed_10" / "error.txt").write_text("The <b>disk</b> is full.\n")
    return write_report([folder])


@pytest.fixture(scope="module")
def odd_names(tmp_path_factory):
    folder = tmp_path_factory.mktemp("odd")
    for name, value in [("@a", "$\\oops{$<img src=x>"), ("b", "-2+3\x1b[2J")]:
        write_run(folder / name, ODD_ENV, env_kwargs={"map": value})
    return write_report([folder])


@pytest.fixture(scope="module")
def single_run(tmp_path_factory):
    folder = write_run(tmp_path_factory.mktemp("single") / "run", "Pong", game="pong", score=9.3)
    (folder / "recordings").mkdir()
    for episode, colour in [(50, "red"), (100, "blue")]:
        Image.new("RGB", (480, 630), colour).save(folder / "recordings" / f"episode_{episode}.gif")
    return write_report([folder])


def test_the_answer_comes_first_in_print_and_on_the_page(study):
    headline, score, sure, values, *table = study.verdicts[:8]
    assert headline == "CartPole-v1: double is best, by 99.5."
    assert score == "  It scores 202.5 (IQM), and the runner-up 103."
    assert "allowing for picking the best of 3 (p = 0.00" in sure
    assert values.startswith("  Its values are too high: a bias of +3.5 on a return of ")
    assert [row.split() for row in table[1:]] == [
        ["1", "202.5", "+3.5", "best", "double"],
        ["2", "103", "-27.5", "behind", "independent"],
        ["3", "102.5", "+12.5", "behind", "dqn"],
    ]
    opening = study.path.read_text(encoding="utf-8").split("<body>")[1].split("<table")[0]
    assert all(line.strip() in opening for line in ("double is best, by 99.5.", score, values))


def test_verdicts_say_what_the_runs_show(study):
    assert [line.split(" (")[0].removeprefix("CartPole-v1, ") for line in study.verdicts[8:]] == [
        "score: double scores higher than dqn",
        "score: independent against dqn is inconclusive",
        "bias: double has a lower bias than dqn",
        "bias: independent has a lower bias than dqn, but its IQM is further from zero",
        "bias: dqn overestimates",
        "bias: double overestimates",
        "bias: independent underestimates",
        "dqn/seed_10, failed: The <b>disk</b> is full.",
        "The verdicts rest on 18 of 20 runs. Left out: 1 unfinished, 1 failed.",
    ]


def test_scores_are_the_fresh_ones_and_biases_the_last_models(study):
    assert "IQM 202.5 against 102.5" in study.verdicts[8]
    assert "IQM +3.5 against +12.5" in study.verdicts[10]


def test_the_summary_has_a_row_for_every_run(study):
    rows = {row["run"].removeprefix("CartPole-v1/"): row for row in summary_rows(study)}
    assert study.summary == study.path.with_name("summary.csv")
    assert len(rows) == 20
    assert rows["independent/seed_1"]["score_mean"] == "101.5"
    assert rows["independent/seed_1"]["value_bias"] == "-29"
    assert rows["dqn/seed_6"]["note"] == "At step 25,000 of 50,000"
    failed = [rows["dqn/seed_10"][key] for key in ("env", "seed", "status", "note")]
    assert failed == ["CartPole-v1", "10", "failed", "The <b>disk</b> is full."]


def test_the_figures_on_the_page_are_also_files(study):
    page = study.path.read_text(encoding="utf-8")
    absent = [
        f.name for f in study.figures if base64.b64encode(f.read_bytes()).decode() not in page
    ]
    assert len(study.figures) == 8
    assert absent == ["overview.png", "values_and_scores.png"]


def test_three_seeds_are_too_few_however_far_apart(tmp_path):
    for name, shift in [("dqn", 0), ("double", 900)]:
        write_variant(tmp_path, "A", name, shift + SPREAD[:3], shift + SPREAD, algorithm=name)
    assert [claim.endswith("inconclusive: too few seeds") for claim in claims(tmp_path)] == [
        True
    ] * 4


def test_copies_of_a_run_are_one_sample(tmp_path):
    write_run(tmp_path / "original")
    for copy in range(5):
        shutil.copytree(tmp_path / "original", tmp_path / f"copy_{copy}")
    runs = read_runs([tmp_path, tmp_path / "original"])
    assert len(group_runs(runs)[0].variants[0].scores) == 1
    assert [run.status for run in runs] == ["finished"] + ["repeat"] * 5


def test_a_grid_is_compared_with_the_dqn_of_the_same_settings(tmp_path):
    for algorithm in ("double", "dqn"):
        for n_step, device in [(10, "cpu"), (3, "cuda")]:
            settings = {"algorithm": algorithm, "n_step": n_step, "device": device}
            write_run(tmp_path / f"{algorithm}_{n_step}", **settings)
    (task,) = tasks_in(tmp_path)
    assert [(ours.label, theirs.label) for ours, theirs in baseline_pairs(task.variants)] == [
        ("dqn, n_step=10", "dqn, n_step=3"),
        ("double, n_step=3", "dqn, n_step=3"),
        ("double, n_step=10", "dqn, n_step=10"),
    ]


@pytest.mark.parametrize(("bias", "scale"), [(20, "linear"), (1e7, "symlog")])
def test_diverged_estimates_do_not_flatten_the_other_variants(tmp_path, bias, scale):
    write_run(tmp_path / "a", algorithm="dqn", bias=bias)
    write_run(tmp_path / "b", algorithm="double")
    (task,) = tasks_in(tmp_path)
    looks = {"dqn": look(0), "double": look(1)}
    dqn, double = (values_figure(task, variant, looks).axes[0] for variant in task.variants)
    assert dqn.get_ylim() == double.get_ylim()
    assert double.get_yscale() == bias_figure(task, looks).axes[0].get_xscale() == scale


def test_the_papers_figure_needs_only_a_runs_small_files(tmp_path):
    for env in ("Asterix", "Zaxxon"):
        for name, bias in [("dqn", 30), ("double", 3)]:
            write_variant(tmp_path, env, name, SPREAD[:3], [bias] * 3, algorithm=name)
    for log in [*tmp_path.rglob("episodes.csv"), *tmp_path.rglob("progress.csv")]:
        log.unlink()
    assert tmp_path / "report_figures/values_and_scores.png" in write_report([tmp_path]).figures
    figure = values_and_scores_figure(tasks_in(tmp_path), {"dqn": look(0), "double": look(1)})
    values, scores = figure.axes[2:]
    assert values.get_title("left") == "Zaxxon"
    assert values.get_position().y0 > scores.get_position().y1 and len(scores.lines) == 2
    ends = np.array([line.get_ydata()[-1] for line in values.lines])
    assert ends[::2] - ends[1::2] == pytest.approx([30, 3])


def test_games_are_judged_together_on_the_human_scale(tmp_path):
    for game in ("pong", "breakout", "seaquest", "pitfall", "alien"):
        paper = PAPER_SCORES.get(game, PAPER_SCORES["pong"])
        for name, share in [("dqn", 0.5), ("double", 1.0)][: 1 if game == "alien" else 2]:
            scores = paper.random + (share + np.array([-0.1, 0, 0.1])) * (
                paper.human - paper.random
            )
            write_variant(tmp_path, game, name, scores, algorithm=name, game=game)
    suite = judge_games(tasks_in(tmp_path))
    assert [task.env for task in suite.games] == ["breakout", "pong", "seaquest"]
    report = write_report([tmp_path])
    assert report.verdicts[0] == "Across 3 games: double is best, by 50 points."
    assert report.verdicts[-2].startswith(
        "Across 3 games, score: double scores higher than dqn (IQM 100% against 50%;"
    )
    page = report.path.read_text(encoding="utf-8")
    assert "scores: alien." in page
    assert "<small>1,327%</small>" in page  # the paper's DQN on Breakout


def test_a_single_run_shows_its_latest_recording_and_the_papers_scores(single_run):
    page = single_run.path.read_text(encoding="utf-8")
    gif = single_run.path.parent / "recordings" / "episode_100.gif"
    assert base64.b64encode(gif.read_bytes()).decode() in page
    assert "<b>100%</b><small>The paper: DQN 132%, Double DQN 139%" in page
    assert single_run.verdicts[0] == "Pong: double scores 9.3."


@pytest.mark.parametrize("runs", [1, 2])
@pytest.mark.parametrize("finished", [False, True])
def test_runs_with_nothing_measured_are_reported(tmp_path, runs, finished):
    for seed in range(runs):
        write_run(tmp_path / str(seed), seed=seed, episodes=0, evaluations=0, finished=finished)
    report = write_report([tmp_path])
    assert "not measured" in report.verdicts[0]
    assert [row["score_mean"] for row in summary_rows(report)] == [""] * runs


def test_a_study_in_which_everything_failed_shows_why(tmp_path):
    (tmp_path / "seed_0").mkdir()
    (tmp_path / "seed_0" / "error.txt").write_text("Box2D is missing")
    assert "Box2D is missing" in write_report([tmp_path]).path.read_text(encoding="utf-8")


def test_damaged_and_extended_runs_do_not_count(tmp_path):
    for seed in range(3):
        write_run(tmp_path / str(seed), seed=seed)
    (tmp_path / "1" / "result.json").write_text("{")
    short = {"step": 10, "seconds": 1, "best_step": 10, "evaluation": None}
    (tmp_path / "2" / "result.json").write_text(json.dumps(short))
    runs = read_runs([tmp_path])
    assert [run.status for run in runs] == ["finished", "unreadable", "unfinished"]
    assert runs[1].note.startswith("result.json is damaged")


def test_names_stay_text(odd_names):
    first, second = summary_rows(odd_names)
    assert (first["run"], first["env"]) == ("'@a", f"'{ODD_ENV}")
    assert second["env_kwargs.map"].startswith("'-2+3")
    page = odd_names.path.read_text(encoding="utf-8")
    assert "<script" not in page and "<img src=x" not in page
    assert all(line.isprintable() for line in odd_names.verdicts)


def test_a_report_elsewhere_replaces_only_its_own_files(tmp_path):
    run, other = write_run(tmp_path / "run"), write_run(tmp_path / "other", evaluations=0)
    before = sorted(run.rglob("*"))
    figures = tmp_path / "out" / "page_figures"
    figures.mkdir(parents=True)
    mine = [tmp_path / "out" / "summary.csv", figures / "mine.png"]
    for path in mine:
        path.write_text("mine")
    write_report([run], tmp_path / "out" / "page.html")
    report = write_report([other], tmp_path / "out" / "page.html")
    assert [path.read_text() for path in mine] == ["mine", "mine"]
    assert sorted(path.name for path in figures.iterdir()) == ["mine.png", "scores.png"]
    assert [row["run"] for row in summary_rows(report)] == ["other"]
    assert sorted(run.rglob("*")) == before

    (figures / "scores.png").write_text("mine")
    with pytest.raises(UserError, match=r"scores\.png is not from a report"):
        write_report([other], tmp_path / "out" / "page.html")


def test_a_second_page_leaves_the_studys_summary_alone(study):
    folder = study.path.parent
    write_report([folder / "runs" / "CartPole-v1" / "dqn" / "seed_0"], folder / "one.html")
    assert len(summary_rows(study)) == 20


def test_reports_on_other_runs_keep_their_files(tmp_path):
    sweep, baseline = (write_run(tmp_path / name, evaluations=0) for name in ("sweep", "base"))
    reports = [write_report(paths) for paths in ([sweep], [sweep, baseline])]
    reports += [write_report([run], tmp_path / f"{run.name}.html") for run in (sweep, baseline)]
    assert [[row["run"] for row in summary_rows(report)] for report in reports] == [
        *(["sweep"], ["sweep", "base"], ["sweep"], ["base"])
    ]
    assert len({report.path for report in reports}) == 4

    with reports[0].summary.open("a") as summary:
        summary.write("my note\n")
    again = write_report([sweep])
    assert again.path == reports[0].path
    assert reports[0].summary.read_text().endswith("my note\n")
    assert [row["run"] for row in summary_rows(again)] == ["sweep"]
    (tmp_path / "mine.html").write_text("mine")
    with pytest.raises(UserError, match="is not from a report"):
        write_report([sweep], tmp_path / "mine.html")


def test_runs_are_pooled_only_if_they_are_one_experiment(tmp_path):
    cases = [
        ({}, {}),
        ({}, {"record_every": 7, "threads": 4, "steps": "50k"}),
        ({"network": "Wide#1"}, {}),
        ({"objective": "soft(tau=0.1)#2"}, {}),
        ({"init_from": "old#3"}, {}),
        ({"init_from": "copy_of_old#3"}, {}),
        ({"env": "lambda(Acrobot-v1)#5"}, {}),
    ]
    for seed, (provenance, changes) in enumerate(cases):
        provenance = {"env": "lambda(CartPole-v1)#4"} | provenance
        run = write_run(tmp_path / str(seed), "<lambda>", seed=seed, provenance=provenance)
        config = tomlkit.loads((run / "config.toml").read_text()) | changes
        (run / "config.toml").write_text(tomlkit.dumps(config), encoding="utf-8-sig")
    first, second = tasks_in(tmp_path)
    assert (first.env, second.env) == ("lambda(CartPole-v1)#4", "lambda(Acrobot-v1)#5")
    assert [(variant.label, len(variant.runs)) for variant in first.variants] == [
        ("double", 2),
        ("network=Wide#1", 1),
        ("objective=soft(tau=0.1)#2", 1),
        ("init_from=old#3", 2),
    ]


def test_no_absolute_path_is_shown(tmp_path):
    for name in ("easy", "hard"):
        maps = {"map": str(tmp_path / name / "map.txt"), "font": r"C:\Users\me\a.ttf"}
        run = write_run(tmp_path / name, env_kwargs=maps, finished=False, evaluations=0)
    (run / "error.txt").write_text(f"Cannot read {tmp_path}/data/x.npy. Use: ddqn resume {run}")
    report = write_report([tmp_path])
    shown = report.path.read_text(encoding="utf-8") + "".join(report.verdicts)
    assert "x.npy" in shown and "a.ttf" in shown
    assert str(tmp_path.parent) not in shown and "Users" not in shown
    assert len(tasks_in(tmp_path)[0].variants) == 2


def test_an_interval_stays_within_the_scores_that_were_reached(tmp_path):
    write_variant(tmp_path, "CartPole-v1", "double", [500, 500, 500, 480, 350])
    (task,) = tasks_in(tmp_path)
    assert task.variants[0].score.interval == (350, 500)


def test_mistakes_are_named(tmp_path):
    with pytest.raises(UserError, match="is not a folder"):
        write_report([tmp_path / "absent"])
    with pytest.raises(UserError, match="holds no run"):
        write_report([tmp_path])
    run = write_run(tmp_path / "run", evaluations=0)
    with pytest.raises(UserError, match="name of an HTML file"):
        write_report([run], run / "episodes.csv")
    with pytest.raises(UserError, match="Cannot write"):
        write_report([run], run / "episodes.csv" / "page.html")
    (run / "run.json").write_text('{"format": 99}')
    with pytest.raises(UserError, match="format 99"):
        write_report([run])


@pytest.mark.slow
def test_pages_read_on_a_phone_in_the_dark_and_on_paper(study, single_run):
    charts = "[...document.images].filter(i => i.src.startsWith('data:image/png'))"
    with chromium() as browser:
        for report in (study, single_run):
            with visiting(browser, report.path, (375, 740), color_scheme="dark") as visit:
                page = visit.page
                scales = page.evaluate(f"{charts}.map(i => i.clientWidth / i.naturalWidth)")
                assert min(scales) * DPI * 9 / 72 >= 11  # the pixels of 9-point text
                assert page.locator(".answer strong").bounding_box()["y"] < 300

                def style(selector, name, page=page):
                    return page.eval_on_selector(selector, f"e => getComputedStyle(e).{name}")

                assert style(".card", "backgroundColor") == "rgb(28, 32, 39)"
                assert "invert" in style("img", "filter")
                page.emulate_media(media="print")
                assert style(".card", "backgroundColor") == "rgb(255, 255, 255)"
                assert style("img", "filter") == "none"
                assert page.eval_on_selector(".settings dl", "e => e.checkVisibility()")


@pytest.mark.slow
def test_pages_stand_alone_and_fit_the_screen(study, odd_names, single_run, tmp_path):
    with chromium() as browser:
        for report, heading in [(study, "CartPole-v1"), (odd_names, ODD_ENV), (single_run, "Pong")]:
            alone = tmp_path / "alone.html"
            shutil.copy(report.path, alone)
            for size in (DESKTOP, PHONE):
                with visiting(browser, alone, size) as visit:
                    assert visit.page.inner_text("h1") == heading
                    widths = visit.page.evaluate("[...document.images].map(i => i.naturalWidth)")
                    assert len(widths) >= 3 and all(widths)
                    assert not visit.overflows_sideways()
                    assert visit.errors == [] and visit.requests == []
