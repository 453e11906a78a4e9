"""A run's evaluations: the periodic ones, that which confirms `stop_at_score`, and the last."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial

from ddqn import seeds
from ddqn.engines import machine
from ddqn.engines.threads import ThreadPool
from ddqn.envs.names import Source
from ddqn.inference import evaluate
from ddqn.inference.evaluation import Evaluation
from ddqn.inference.policy import Policy
from ddqn.training.background import Background, Task, snapshot
from ddqn.training.loop import Loop


@dataclass
class Evaluator:
    source: Source
    loop: Loop
    background: Background
    check_stop: Callable[[], None]
    # It gets each periodic result, and whether that has reached `stop_at_score`.
    report: Callable[[Policy, Evaluation, bool], None]

    def start(self, policy: Policy) -> None:
        work = partial(_score, policy, self.source, "evaluation", policy.step)
        task = Task(work, partial(self._judge, policy), snapshot(policy.step, policy))
        with self.loop.lending_envs():
            self.background.start("evaluation", task)

    def score(self, policy: Policy, purpose: str, *numbers: int) -> Evaluation:
        """On episodes that no other purpose and numbers get."""
        with self.loop.lending_envs():
            return _score(policy, self.source, purpose, *numbers, check_stop=self.check_stop)

    def _judge(self, policy: Policy, result: Evaluation) -> None:
        policy.score, wanted = result.score_mean, policy.settings.stop_at_score
        # Among many evaluations one may reach the score by luck, so it must do so twice.
        has_reached = (
            wanted is not None
            and result.score_mean >= wanted
            and self.score(policy, "confirmation", policy.step).score_mean >= wanted
        )
        self.report(policy, result, has_reached)


def _score(
    policy: Policy, source: Source, purpose: str, *numbers: int, check_stop: Callable[[], None]
) -> Evaluation:
    settings, is_final = policy.settings, purpose != "evaluation"
    seed = seeds.derive(settings.seed, purpose, *numbers)
    with closing(ThreadPool(machine.threads_for(settings))) as threads:
        return evaluate.score(policy, source, settings, seed, threads, check_stop, final=is_final)
