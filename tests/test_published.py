from statistics import mean, median

import pytest
from ale_py.roms import get_all_rom_ids

from ddqn.published import PAPER_SCORES, human_normalised


@pytest.mark.parametrize(
    ("agent", "paper_median", "paper_mean"), [("dqn", 93.5, 241.1), ("double_dqn", 114.7, 330.3)]
)
def test_the_table_gives_the_papers_headline_figures(agent, paper_median, paper_mean):
    percents = [human_normalised(game, getattr(row, agent)) for game, row in PAPER_SCORES.items()]
    assert len(percents) == 49
    assert median(percents) == pytest.approx(paper_median, abs=0.05)
    assert mean(percents) == pytest.approx(paper_mean, abs=0.05)


def test_games_have_their_rom_names():
    assert set(PAPER_SCORES) <= set(get_all_rom_ids())


def test_random_play_is_0_and_the_human_is_100():
    assert human_normalised("pong", -20.7) == 0
    assert human_normalised("pong", 9.3) == pytest.approx(100)


@pytest.mark.parametrize("game", [None, "pitfall"])
def test_other_envs_have_no_human_scale(game):
    assert human_normalised(game, 10.0) is None
