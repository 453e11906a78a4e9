"""What a report opens with, and the names and looks of its variants."""

import json

import numpy as np
import pytest
from synthetic_runs import write_run, write_variant

from ddqn.pages.answers import answer_task
from ddqn.pages.chart_style import look
from ddqn.pages.labels import variant_labels
from ddqn.pages.run_logs import read_runs
from ddqn.pages.variants import group_runs

SPREAD = np.arange(5.0)


def answer(folder):
    (task,) = group_runs(read_runs([folder]))
    return answer_task(task)


def test_a_grid_rules_out_what_it_can_and_discounts_the_leader(tmp_path):
    grid = [[1, 2, 3, 4, 5], [50, 51, 52, 90, 91], [93, 92, 53, 49, 48], [6, 7, 8, 9, 10]]
    for n_step, scores in enumerate(grid, start=1):
        write_variant(tmp_path, "A", str(n_step), scores, n_step=n_step)
    found = answer(tmp_path)
    assert found.headline == "No variant is clearly best. n_step=3 leads by 0.333."
    assert list(found.standings.items()) == [
        *[("n_step=3", "leads"), ("n_step=2", "may be best")],
        *[("n_step=4", "behind"), ("n_step=1", "behind")],
    ]
    assert found.details[2].endswith("it gets 50.")


@pytest.mark.parametrize(
    ("dqn", "double", "headline", "sure"),
    [
        (SPREAD[:3], 900 + SPREAD[:3], "double leads by 900.", "takes 4 seeds of each, not 3."),
        (SPREAD[:4], 900 + SPREAD[:4], "double is best, by 900.", "unlikely"),
        ([500] * 4 + [90], [500] * 5, "double shares the lead.", "may be chance (p = 1.000)"),
    ],
)
def test_a_best_is_named_only_on_evidence(tmp_path, dqn, double, headline, sure):
    for name, scores in [("dqn", dqn), ("double", double)]:
        write_variant(tmp_path, "A", name, scores, algorithm=name)
    found = answer(tmp_path)
    assert found.headline.endswith(headline) and sure in found.details[1]


@pytest.mark.parametrize(
    ("biases", "finding"),
    [
        (SPREAD / 10, "Its values can be believed"),
        (SPREAD + 20, "Its values are too high"),
        ([-20, -30], "Its values are too low"),
        ([-20, 30], "These runs cannot tell"),
    ],
)
def test_it_says_whether_the_values_can_be_believed(tmp_path, biases, finding):
    write_variant(tmp_path, "A", "double", SPREAD[: len(biases)], biases)
    assert answer(tmp_path).details[-1].startswith(finding)


def test_of_equal_scores_the_one_with_truer_values_leads(tmp_path):
    write_run(tmp_path / "a", algorithm="dqn", bias=40)
    write_run(tmp_path / "b", algorithm="independent", bias=-1)
    assert answer(tmp_path).headline.endswith("independent shares the lead.")


def test_a_leader_that_lost_runs_says_so(tmp_path):
    write_run(tmp_path / "a")
    (write_run(tmp_path / "b", seed=1, finished=False) / "error.txt").write_text("Diverged")
    assert "1 of its 2 runs failed, which may flatter it." in answer(tmp_path).details


def test_variants_that_differ_in_much_are_named_by_what_tells_them_apart():
    names = ("learning_rate", "target_period", "replay_capacity", "batch_size")
    variants = [{"algorithm": "double"} | dict.fromkeys(names, value) for value in "12"]
    assert variant_labels(variants, []) == [f"learning_rate={n} (+3 more)" for n in "12"]
    assert variant_labels(variants, names)[0] == ", ".join(f"{name}=1" for name in names)
    lengths = ["steps", "epsilon_steps", "learning_rate_steps", "replay_capacity"]
    variants = [{"algorithm": "double"} | dict.fromkeys(lengths, n) for n in "12"]
    assert variant_labels(variants, ["steps"]) == ["steps=1", "steps=2"]


def test_paths_that_end_alike_are_named_by_where_they_part():
    maps = [{"algorithm": "dqn", "map": f"/home/me/{name}/map.txt"} for name in ("easy", "hard")]
    assert variant_labels(maps, []) == ["map=…easy", "map=…hard"]


def test_a_study_of_presets_names_them(tmp_path):
    entries = []
    for name, n_step in [("paper", 1), ("atari", 3)]:
        write_variant(tmp_path, "A", name, [1], n_step=n_step)
        folders = {"env": "A", "env_folder": "A", "variant_folder": name}
        entries.append(folders | {"variant": {"preset": name}, "settings": {}})
    (tmp_path / "study.json").write_text(json.dumps({"format": 1, "entries": entries}))
    assert set(answer(tmp_path).standings) == {"preset=paper", "preset=atari"}


def test_no_colour_repeats_in_the_largest_study():
    assert len({look(index).colour for index in range(256)}) == 256
