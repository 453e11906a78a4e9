"""A real kernel, without ipywidgets."""

import nbformat
import pytest
from nbclient import NotebookClient

CELL = """
import gymnasium as gym
import ddqn

class Pole(gym.Wrapper):
    def __init__(self):
        super().__init__(gym.make("CartPole-v1"))

brief = dict(steps=2000, eval_episodes=2, record_every=0, plot_every=0)
"""
CALLS = ['ddqn.train(Pole, out="run", **brief)', 'ddqn.study(Pole, seeds=1, out="study", **brief)']


@pytest.mark.slow
def test_each_call_shows_one_bar_and_a_readable_result(tmp_path):
    notebook = nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, [CELL, *CALLS])])
    NotebookClient(notebook, timeout=200).execute(cwd=tmp_path)
    for cell, closing in zip(
        notebook.cells[1:], ["Trained Pole for 2,000 steps", "2 of 2 runs finished"], strict=True
    ):
        assert [output.text for output in cell.outputs if output.output_type == "stream"] == []
        pages = [output.data.get("text/html", "") for output in cell.outputs]
        (bar,) = [page for page in pages if "<progress" in page]
        assert 'value="2000" max="2000"' in bar or 'value="4000" max="4000"' in bar
        assert closing in cell.outputs[-1].data["text/plain"]
