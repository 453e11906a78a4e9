"""What is due at each step. None of it depends on the number of envs."""

from ddqn.settings import Settings


def epsilon(settings: Settings, step: int) -> float:
    return _linear(
        settings.epsilon_start,
        settings.epsilon_end,
        step - settings.epsilon_delay,
        settings.epsilon_steps,
    )


def n_step(settings: Settings, step: int) -> int:
    """Long returns spread the first rewards quickly, but hold an older policy's mistakes."""
    if settings.n_step_end and step >= settings.n_step_steps:
        return min(settings.n_step, settings.n_step_end)
    return settings.n_step


def priority_correction(settings: Settings, step: int) -> float:
    return _linear(settings.priority_correction, 1.0, step, settings.priority_steps)


def step_of(settings: Settings, update: int) -> int:
    return settings.warmup_steps + update * settings.update_period // settings.update_count


def learning_rate(settings: Settings, update: int) -> float:
    step = step_of(settings, update)
    share = _linear(1.0, 1 - settings.learning_rate_decay, step, settings.learning_rate_steps)
    return settings.learning_rate * share


def updates_by(settings: Settings, step: int) -> int:
    return max(step - settings.warmup_steps, 0) // settings.update_period * settings.update_count


def _linear(start: float, end: float, step: int, length: int) -> float:
    if step < 0:
        return start
    return end if step >= length else start + (end - start) * step / length
