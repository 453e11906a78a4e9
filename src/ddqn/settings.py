"""Every setting, declared once. Flags, TOML, validation and the manual's table come from here."""

import os
import re
import tomllib
from collections.abc import Mapping
from decimal import Decimal
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import tomlkit
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    ValidationError,
    field_validator,
)

from ddqn.algorithms import ALGORITHMS
from ddqn.env_arguments import EnvKwargs
from ddqn.errors import UserError, suggestion

ENV_KWARG = "env_kwargs."  # before its key, this names one argument of the env
SHARES = ("learning_rate_steps", "epsilon_steps")  # these may be a percentage of `steps`
# Each setting that format 1 lacks, with the value that does what format 1 did. Defaults may
# change, and these never do.
FORMAT_1_BEHAVIOUR: dict[str, Any] = {
    "sticky_actions": None,  # TOML leaves it out
    "n_step_end": 0,  # only its earliest files lack these four
    "n_step_steps": 500_000,
    "learning_rate_decay": 0.0,
    "learning_rate_steps": 1_000_000,
    "stop_at_score": None,
    "env_workers": 0,
    "frame_stack": 0,
    "cut_returns": False,
    "target_rate": 0.02,  # unused, since format 1 always has a target_period
    "normalize_observations": False,
    "normalize_values": False,
    "layer_norm": False,
    "convolutions": "nature",
}
# What Stable-Baselines3 and CleanRL call our settings.
NAMES_ELSEWHERE = {
    "total_timesteps": "steps",
    "learning_starts": "warmup_steps",
    "buffer_size": "replay_capacity",
    "train_freq": "update_period",
    "train_frequency": "update_period",
    "gradient_steps": "update_count",
    "target_update_interval": "target_period",
    "target_network_frequency": "target_period",
    "tau": "target_rate",
    "exploration_fraction": "epsilon_steps",
    "exploration_initial_eps": "epsilon_start",
    "exploration_final_eps": "epsilon_end",
    "start_e": "epsilon_start",
    "end_e": "epsilon_end",
    "max_grad_norm": "gradient_clip",
    "n_steps": "n_step",
    "n_envs": "num_envs",
    "n_stack": "frame_stack",
    "net_arch": "hidden",
    "policy_kwargs": "hidden",
    "eval_freq": "eval_period",
    "n_eval_episodes": "eval_episodes",
    "reward_threshold": "stop_at_score",
    "lr": "learning_rate",
}
FIRST_TO_CHANGE = (
    *("steps", "stop_at_score", "seed", "env_kwargs", "frame_stack"),
    *("gamma", "learning_rate", "epsilon_steps", "hidden", "algorithm"),
)
# Each of the other settings is in the group that began last, in the order of `Settings`.
_GROUP_STARTS = {
    "device": "The machine",
    "gamma": "Targets and updates",
    "replay_capacity": "Replay",
    "epsilon_start": "Exploration",
    "hidden": "The network",
    "sticky_actions": "Atari",
    "eval_period": "Evaluation",
    "checkpoint_period": "What is written",
}
_PYDANTIC_WORDS = "^(Value error,|Input|Tuple|Value) | after validation"


class Tag(Enum):
    INCIDENTAL = "runs that differ in it alone are samples of one experiment"
    RESUMABLE = "it may change in a run that has begun"
    SHAPE = "saved weights fit only a network with the same value"
    SPEED = "it changes how long a step takes"


INCIDENTAL, RESUMABLE, SHAPE, SPEED = Tag


def parse_count(value: Any) -> int:
    """A whole number, also when it is written 5e6, 5_000_000, 5M or 50k."""
    text = str(value).strip().lower()
    match = re.fullmatch(r"(-?[\d_]*\.?\d+(?:e\+?\d\d?)?)([km]?)", text)
    if match and not text.endswith(".000"):  # to many people, 100.000 is not a hundred
        number = Decimal(match[1]) * {"": 1, "k": 10**3, "m": 10**6}[match[2]]
        if number == int(number):
            return int(number)
    raise ValueError("should be a whole number, such as 5000, 5e6 or 5M")


def _not_a_switch(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, int | float | str) else value


def _a_device(name: Any) -> Any:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", str(name)):
        raise ValueError("should be auto, cpu, cuda or cuda:N")
    return str(name)  # it may be a torch.device


Count = Annotated[int, BeforeValidator(parse_count), Field(ge=0, le=10**12)]
Number = Annotated[float, BeforeValidator(_not_a_switch), Field(ge=0, allow_inf_nan=False)]
Score = Annotated[float, BeforeValidator(_not_a_switch), Field(allow_inf_nan=False)]
Share = Annotated[Number, Field(le=1)]
Width = Annotated[Count, Field(ge=1, le=8192)]
Widths = Annotated[tuple[Width, ...], BeforeValidator(_as_list)]
Device = Annotated[str, BeforeValidator(_a_device)]


if TYPE_CHECKING:
    type AlgorithmName = str
    type CountOrAuto = int | Literal["auto"]
    type CountOrShare = int  # as it is once a run has started
else:  # not a union, so that limits apply to the number and a mistake gets one message
    AlgorithmName = Literal[*ALGORITHMS]
    CountOrAuto = CountOrShare = Annotated[Count, PlainSerializer(lambda value: value)]


def _setting(default: Any, description: str, *tags: Tag, **limits: Any) -> Any:
    field = Field(default, description=description, **limits)
    field.metadata.extend(tags)
    return field


class Settings(BaseModel):
    """The defaults are the `control` preset. A step is one action in one env."""

    model_config = ConfigDict(frozen=True, extra="forbid", ser_json_inf_nan="constants")

    algorithm: AlgorithmName = _setting(
        "double",
        "double and dqn differ in the target; independent is two networks on split data",
        SPEED,
    )
    steps: Count = _setting(100_000, "length of the run, summed over all envs", RESUMABLE, ge=1)
    stop_at_score: Score | None = _setting(
        None, "stop once an evaluation reaches this, and fresh episodes confirm it", RESUMABLE
    )
    seed: Count = _setting(0, "one seed gives one result", INCIDENTAL)
    device: Device = _setting("auto", "auto, cpu, cuda or cuda:N", RESUMABLE, INCIDENTAL)
    threads: Count = _setting(
        0, "CPU threads; 0 takes one a core, up to 16", RESUMABLE, INCIDENTAL, le=1024
    )
    num_envs: Count = _setting(
        8, "envs stepped together; 0 takes 4 for a game (32 on a GPU), otherwise 1", SPEED, le=1024
    )
    env_workers: Count = _setting(
        0,
        "processes that step Gymnasium envs; 0 chooses by timing a few steps",
        INCIDENTAL,
        RESUMABLE,
        le=1024,
    )
    fast: bool = _setting(
        True, "use the compiled CPU kernels or CUDA graphs, not plain PyTorch", SPEED, INCIDENTAL
    )

    gamma: Share = _setting(0.99, "discount for each step")
    n_step: Count = _setting(3, "rewards summed before the target bootstraps", ge=1, le=100)
    n_step_end: Count = _setting(0, "the most that n_step is later on; 0 sets no limit", le=100)
    n_step_steps: Count = _setting(500_000, "steps after which that limit holds")
    cut_returns: bool = _setting(
        True, "end a return early, before an action that was not the greedy one"
    )
    loss: Literal["huber", "squared"] = _setting("squared", "huber is squared for errors below 1")
    optimizer: Literal["adam", "rmsprop"] = _setting("adam", "rmsprop is DeepMind's centred form")
    learning_rate: Number = _setting(1e-3, "the optimizer's step size", gt=0)
    learning_rate_decay: Share = _setting(0.9, "the share of it that is lost, linearly")
    learning_rate_steps: CountOrShare = _setting(
        "100%", "steps over which that share is lost, or a share of the run, as in 50%"
    )
    optimizer_epsilon: Number = _setting(
        1e-8, "added outside the square root by adam, inside by rmsprop", ge=1e-20
    )
    gradient_clip: Number = _setting(10.0, "limit on the gradient; 0 turns it off")
    clip_by: Literal["value", "norm"] = _setting("value", "limit each element, or the whole norm")
    clip_rewards: bool = _setting(False, "learn from rewards clipped to [-1, 1]; scores stay true")
    batch_size: Count = _setting(64, "transitions in one update", SPEED, ge=1, le=8192)
    update_period: Count = _setting(4, "steps between rounds of updates", SPEED, ge=1)
    update_count: Count = _setting(1, "updates in each round", SPEED, ge=1, le=100_000)
    target_period: Count = _setting(
        0, "steps between copies to the target network; 0 uses target_rate"
    )
    target_rate: Share = _setting(
        0.02, "with no copies, how far the target moves to the online network at each update", gt=0
    )

    replay_capacity: Count = _setting(
        0, "observations that replay holds; 0 takes steps, from 100k up to 1M or 1 GB"
    )
    warmup_steps: Count = _setting(500, "steps before the first update")
    prioritized: bool = _setting(False, "sample transitions by the size of their error", SPEED)
    priority_exponent: Share = _setting(0.6, "how much errors count in prioritized replay (alpha)")
    priority_correction: Share = _setting(0.4, "the importance weights' first exponent (beta)")
    priority_steps: Count = _setting(100_000, "steps over which that exponent rises to 1")

    epsilon_start: Share = _setting(1.0, "chance of a random action at first")
    epsilon_end: Share = _setting(0.05, "chance of a random action in the end", SPEED)
    epsilon_steps: CountOrShare = _setting(
        "20%", "steps over which epsilon falls linearly, or a share of the run"
    )
    epsilon_delay: Count = _setting(0, "steps before it starts to fall")
    epsilon_repeat: Count = _setting(
        0, "how many times an env repeats a random action; 0 draws that at random"
    )

    hidden: Widths = _setting((128, 128), "fully connected widths", SPEED, SHAPE, max_length=16)
    channels: Widths = _setting(
        (16, 32, 32), "the three convolutions' widths", SPEED, SHAPE, min_length=3, max_length=3
    )
    convolutions: Literal["nature", "compact"] = _setting(
        "nature", "compact ones overlap less, and so take far less arithmetic", SPEED, SHAPE
    )
    initial_weights: Literal["torch", "orthogonal"] = _setting(
        "torch", "orthogonal keeps more of a convolutional network active"
    )
    dueling: bool = _setting(
        False, "split the last hidden layer into value and advantage streams", SPEED, SHAPE
    )
    layer_norm: bool = _setting(
        True, "standardize each hidden layer's sums before their ReLU", SPEED, SHAPE
    )
    shared_bias: bool = _setting(False, "one output bias for all actions", SHAPE)
    scale_observations: bool = _setting(False, "map a vector's finite bounds to [-1, 1]", SHAPE)
    normalize_observations: bool = _setting(
        True, "standardize numbers and images by running statistics, which the model keeps", SHAPE
    )
    normalize_values: bool = _setting(
        True, "learn standardized targets (PopArt); Q-values stay in the rewards' units", SHAPE
    )

    frame_stack: Count = _setting(
        0,
        "how many of its last observations the agent sees; 0 takes 4 for a game, otherwise 1",
        SHAPE,
        SPEED,
        le=64,
    )
    env_kwargs: EnvKwargs = _setting(
        {}, "keyword arguments for a Gymnasium env", SPEED, validate_default=True
    )
    sticky_actions: Share | None = _setting(
        None, "chance that a frame repeats the last action; unset, the env's name decides"
    )
    noop_max: Count = _setting(
        30, "a game starts with a random number of idle frames, below this", le=1000
    )
    press_fire: bool = _setting(True, "start each life with FIRE, in games that wait for it")
    life_loss_terminal: bool = _setting(True, "a lost life stops bootstrapping")

    eval_period: Count = _setting(20_000, "steps between evaluations; 0 leaves only the last")
    eval_episodes: CountOrAuto = _setting(
        "auto", "episodes in one; auto fits them to a budget of steps; 0 turns it off", le=100_000
    )
    eval_epsilon: Share = _setting(0.0, "chance of a random action in evaluation")
    eval_max_steps: CountOrAuto = _setting(
        "auto",
        "cap on an evaluated or recorded episode, if the env has no time limit; "
        "auto is steps, from 1,000 to 10,000",
        ge=1,
    )
    checkpoint_period: Count = _setting(
        250_000, "steps between checkpoints; there is also one every 5 minutes", INCIDENTAL, ge=1
    )
    log_period: Count = _setting(1000, "steps between rows of progress.csv", INCIDENTAL, ge=1)
    save_every: Count = _setting(
        10_000, "episodes between kept models; 0 turns them off", INCIDENTAL
    )
    plot_every: Count = _setting(10_000, "episodes between graphs; 0 turns them off", INCIDENTAL)
    record_every: Count = _setting(10_000, "episodes between GIFs; 0 turns them off", INCIDENTAL)
    record_epsilon: Share = _setting(0.0, "chance of a random action in a recording", INCIDENTAL)
    record_scale: Count = _setting(
        1, "how many times a recording is enlarged", INCIDENTAL, ge=1, le=16
    )

    @field_validator(
        *("algorithm", "device", "loss", "optimizer", "clip_by", "convolutions", "initial_weights"),
        mode="before",
    )
    @classmethod
    def _in_any_case(cls, choice: Any) -> Any:
        return choice.lower() if isinstance(choice, str) else choice

    @field_validator("eval_episodes", "eval_max_steps", mode="wrap")
    @classmethod
    def _or_auto(cls, value: Any, as_count: Any) -> Any:
        return "auto" if isinstance(value, str) and value.lower() == "auto" else as_count(value)

    @field_validator(*SHARES, mode="wrap")
    @classmethod
    def _or_share(cls, value: Any, as_count: Any) -> Any:
        is_share = isinstance(value, str) and re.fullmatch(r"\d{1,4}(\.\d+)? ?%", value)
        return value.replace(" ", "") if is_share else as_count(value)

    def with_counts(self) -> Settings:
        """As a run saves them: what depended on `steps` is a count, which a resume keeps."""
        shares = {name: value for name, value in self if name in SHARES and isinstance(value, str)}
        counts = {n: round(self.steps * float(text[:-1]) / 100) for n, text in shares.items()}
        return self.changed({**counts, "eval_max_steps": self.episode_cap})

    @property
    def episode_cap(self) -> int:
        """`eval_max_steps` as a number. A run saves it so, or a longer resume would compare the
        scores of episodes of two lengths."""
        return (
            min(max(self.steps, 1000), 10_000)
            if self.eval_max_steps == "auto"
            else self.eval_max_steps
        )

    @property
    def network_count(self) -> int:
        return ALGORITHMS[self.algorithm].network_count

    def changed(self, changes: Mapping[str, Any]) -> Settings:
        """A copy with `changes`, each checked alone. `check` looks at how they fit together."""
        for name in changes:
            if name not in Settings.model_fields:
                hint = suggestion(NAMES_ELSEWHERE.get(name, name), Settings.model_fields)
                hint = hint or " See ddqn train --help."
                raise UserError(f"There is no setting called {name}.{hint}")
        try:
            return Settings.model_validate({**self.model_dump(), **changes})
        except ValidationError as error:
            first = error.errors()[0]
            name, reason = str(first["loc"][0]), re.sub(_PYDANTIC_WORDS, "", first["msg"])
            raise UserError(f"{name} cannot be {changes[name]!r}: {reason}.") from None

    def check(self) -> None:
        if self.warmup_steps + self.update_period > self.steps:
            raise UserError(
                f"This run would never learn: it has {self.steps:,} steps, and the first update "
                f"comes after warmup_steps ({self.warmup_steps:,}) plus update_period "
                f"({self.update_period:,}). Raise steps, or lower warmup_steps."
            )
        if self.batch_size % self.network_count:
            raise UserError(
                f"algorithm={self.algorithm} halves each batch, so batch_size must be even."
            )
        if self.stop_at_score is not None and not self.eval_episodes:
            raise UserError("stop_at_score needs evaluations, so eval_episodes cannot be 0.")

    def to_toml(self) -> str:
        document = tomlkit.document()
        values = self.model_dump(mode="json")
        env_kwargs = values.pop("env_kwargs")
        for name, value in values.items():
            if value is not None:
                description = Settings.model_fields[name].description or ""
                document[name] = tomlkit.item(value).comment(description)
        document["env_kwargs"] = {  # a table must follow the plain keys
            name: _on_one_line(value) for name, value in env_kwargs.items()
        }
        return tomlkit.dumps(document)


def _on_one_line(value: Any) -> Any:
    """As tables with headings, a dict's keys would change their order."""
    if isinstance(value, dict):
        table = tomlkit.inline_table()
        table.update({key: _on_one_line(item) for key, item in value.items()})
        return table
    if isinstance(value, list):
        array = tomlkit.array()
        array.extend(map(_on_one_line, value))
        return array
    return value


def tagged(tag: Tag) -> list[str]:
    return [name for name, field in Settings.model_fields.items() if tag in field.metadata]


def grouped() -> dict[str, list[str]]:
    """Every setting's name, under its heading in the help and the manual."""
    groups, title = {"The ten to change first": [*FIRST_TO_CHANGE]}, ""
    for name in Settings.model_fields:
        title = _GROUP_STARTS.get(name, title)
        if name not in FIRST_TO_CHANGE:
            groups.setdefault(title, []).append(name)
    return groups


def flattened(values: Mapping[str, Any]) -> dict[str, Any]:
    """Dumped settings, with each of `env_kwargs` as a setting of its own."""
    own = {ENV_KWARG + key: value for key, value in values.get("env_kwargs", {}).items()}
    return {name: value for name, value in values.items() if name != "env_kwargs"} | own


def read_toml(path: str | os.PathLike) -> dict[str, Any]:
    """The settings that a file gives, checked. Keys may be spelt as the flags are."""
    try:
        content = tomllib.loads(Path(path).expanduser().read_text(encoding="utf-8-sig"))
        values = {name.replace("-", "_"): value for name, value in content.items()}
        if len(values) < len(content):
            raise UserError("A setting is given twice, once with - and once with _.")
        Settings().changed(values)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise UserError(
            f'{path} is not valid TOML: {error}. Lines look like gamma = 0.99 or steps = "5M".'
        ) from None
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    return values


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Both have `env_kwargs`, which are merged by key."""
    return {**base, **changes, "env_kwargs": base["env_kwargs"] | changes["env_kwargs"]}
