"""Signals save the run, and the caller's process is left as it was."""

import itertools
import multiprocessing
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import gymnasium as gym
import numpy as np
import pytest
import torch
from run_tools import (
    at_step,
    learned,
    outcome,
    resume,
    rows,
    stopped_at,
    train,
    with_dropout,
)

import ddqn
from ddqn.inference import evaluate
from ddqn.storage.checkpoint import Checkpoint
from ddqn.training import stopping, writer


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("evaluation", [1, 3, 4], ids=["first", "last", "final"])
def test_a_signal_during_an_evaluation(tmp_path, monkeypatch, number, evaluation):
    whole = train(tmp_path / "whole", eval_episodes=2)
    score, calls = evaluate.score, itertools.count(1)

    def disturbed(*arguments, **options):
        if next(calls) == evaluation:
            signal.raise_signal(number)
        return score(*arguments, **options)

    monkeypatch.setattr(evaluate, "score", disturbed)
    with pytest.raises(ddqn.Interrupted, match="ddqn resume") as stop:
        train(tmp_path / "broken", eval_episodes=2)
    assert stop.value.signal == number
    assert len(rows(tmp_path / "broken", "evaluations")) == evaluation - 1
    assert outcome(resume(tmp_path / "broken")) == outcome(whole)


@pytest.mark.parametrize(("handler", "saved_step"), [(signal.SIG_DFL, 150), (signal.SIG_IGN, 200)])
def test_a_closed_terminal_saves_and_stops_except_under_nohup(tmp_path, handler, saved_step):
    before = signal.signal(signal.SIGHUP, handler)
    try:
        with at_step(150, lambda: signal.raise_signal(signal.SIGHUP)), suppress(ddqn.Interrupted):
            train(tmp_path, steps=200)
    finally:
        signal.signal(signal.SIGHUP, before)
    assert Checkpoint.read(tmp_path).progress.step == saved_step


def test_a_late_ctrl_c_still_reaches_the_caller(tmp_path, monkeypatch):
    monkeypatch.setattr(writer.Writer, "plot", lambda *_: signal.raise_signal(signal.SIGINT))
    with pytest.raises(ddqn.Interrupted, match="Saved at step 100"):
        train(tmp_path, steps=100, plot_every=1000)


@pytest.mark.parametrize(("echo_seconds", "saved_step"), [(3600, 150), (0, 0)])
def test_a_second_ctrl_c_does_not_wait_unless_it_is_an_echo(
    tmp_path, monkeypatch, echo_seconds, saved_step
):
    monkeypatch.setattr(stopping, "ECHO_SECONDS", echo_seconds)
    twice = at_step(150, lambda: [signal.raise_signal(signal.SIGINT) for _ in range(2)])
    with twice, pytest.raises(KeyboardInterrupt):
        train(tmp_path)
    assert Checkpoint.read(tmp_path).progress.step == saved_step


@pytest.mark.parametrize("options", [{}, {"network": with_dropout}], ids=["built-in", "own"])
def test_the_callers_threads_generators_and_handlers_are_left_alone(tmp_path, options):
    def callers_state():
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        generators = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist()
        return torch.get_num_threads(), generators, handlers

    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        before = callers_state()
        with stopped_at(100):
            train(tmp_path, steps=200, eval_episodes=1, **options)
        assert callers_state() == before
        resume(tmp_path, **options)
        assert callers_state() == before
    finally:
        torch.set_num_threads(threads)


def test_training_from_another_thread(tmp_path):
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(train, tmp_path / "thread", steps=300).result()
        pool.submit(resume, run, steps=600).result()
    assert learned(run) == learned(train(tmp_path / "main"))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="only a forked process inherits handlers")
@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_an_env_can_terminate_a_process_that_it_forked(tmp_path):
    ends = []

    class Forking(gym.Wrapper):
        def __init__(self):
            super().__init__(gym.make("CartPole-v1"))
            self.child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(5,))
            self.child.start()

        def close(self):
            self.child.terminate()
            self.child.join()
            ends.append(self.child.exitcode)

    train(tmp_path, Forking, steps=100, eval_episodes=1)
    assert set(ends) == {-signal.SIGTERM}
