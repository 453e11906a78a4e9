"""Munchausen DQN (Vieillard, Pietquin and Geist, 2020), added from outside the package.

Its Q-values include a bonus, and so are no longer returns: the audit will call them biased.
"""

import torch
from torch.nn.functional import smooth_l1_loss

import ddqn

TEMPERATURE, ALPHA, LOWEST_BONUS = 0.03, 0.9, -1.0


def munchausen(q, target_q, next_target_q, action, reward, discount, next_action_mask):
    """One loss a transition. The parameters' names say what it needs; only q has a gradient."""
    taken = action[:, None]
    log_policy = torch.log_softmax(target_q / TEMPERATURE, dim=1)
    bonus = ALPHA * (TEMPERATURE * log_policy.gather(1, taken)[:, 0]).clamp(LOWEST_BONUS, 0)
    allowed = next_target_q.masked_fill(~next_action_mask, -torch.inf)
    soft_value = TEMPERATURE * torch.logsumexp(allowed / TEMPERATURE, dim=1)
    target = reward + bonus + discount * soft_value
    return smooth_l1_loss(q.gather(1, taken)[:, 0], target, reduction="none")


if __name__ == "__main__":
    print(ddqn.train("CartPole-v1", objective=munchausen, n_step=1))
