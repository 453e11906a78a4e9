"""The name of every file in a run's folder, a study's and a search's, relative to that folder."""

from fnmatch import fnmatchcase
from pathlib import Path

# A run
RUN = "run.json"
CONFIG = "config.toml"
RESULT = "result.json"
EPISODES, PROGRESS, EVALUATIONS = "episodes.csv", "progress.csv", "evaluations.csv"
TENSORBOARD = "tensorboard"
CHECKPOINT = "checkpoint"
STATE = f"{CHECKPOINT}/state.safetensors"
MODELS = "models"
BEST_MODEL, LAST_MODEL = f"{MODELS}/best.safetensors", f"{MODELS}/last.safetensors"
GRAPHS = "graphs"
SCORES_GRAPH, VALUES_GRAPH = f"{GRAPHS}/scores.png", f"{GRAPHS}/values.png"
DIAGNOSTICS_GRAPH, INFO_GRAPH = f"{GRAPHS}/diagnostics.png", f"{GRAPHS}/info.png"
RECORDINGS = "recordings"
ERROR, TRACEBACK = "error.txt", "traceback.txt"  # of a run that failed in a study
LOCK = ".lock"


# In these, "*" for a number gives the pattern that finds them all.
def episode_model(episode: int | str) -> str:
    return f"{MODELS}/episode_{episode}.safetensors"


def recording(episode: int | str) -> str:
    return f"{RECORDINGS}/episode_{episode}.gif"


def replay_block(start: int | str, stop: int | str) -> str:
    return f"{CHECKPOINT}/replay-{start}-{stop}.zst"


def events(number: int | str) -> str:
    return f"{TENSORBOARD}/events.out.tfevents.{number}.ddqn"


def pending(log: str) -> str:
    """Where a log's new rows wait while another program holds it."""
    return log.replace(".csv", ".pending.csv")


LOGS = (EPISODES, PROGRESS, EVALUATIONS)
_OF_A_RUN = (
    *(RUN, CONFIG, RESULT, STATE, BEST_MODEL, LAST_MODEL, *LOGS),
    *(SCORES_GRAPH, VALUES_GRAPH, DIAGNOSTICS_GRAPH, INFO_GRAPH),
    *map(pending, LOGS),
    *(episode_model("*[0-9]"), recording("*[0-9]"), replay_block("[0-9]*", "*[0-9]"), events(0)),
)


def is_of_a_run(name: str) -> bool:
    """Any other file in a run's folder is the user's, and is never changed, deleted or sent."""
    return any(fnmatchcase(name, pattern) for pattern in _OF_A_RUN)


def files_of_run(folder: Path) -> list[Path]:
    return [path for pattern in _OF_A_RUN for path in folder.glob(pattern)]


def model_at(path: Path) -> Path:
    """The model that a file or a run's folder stands for."""
    if not path.is_dir():
        return path
    return path / BEST_MODEL if (path / BEST_MODEL).exists() else path / LAST_MODEL


# A study
STUDY = "study.json"
RUNS = "runs"
REPORT = "report.html"
SUMMARY = "summary.csv"
COMPILE_LOCK = ".compile.lock"


def study_run(env: str, variant: str, seed: int | str) -> str:
    """A run's folder, under RUNS."""
    return f"{env}/{variant}/seed_{seed}"


# A search. It has RUNS, REPORT and COMPILE_LOCK too.
SEARCH = "search.json"
TRIALS = "trials.csv"
BEST_CONFIG = "best.toml"


# These name runs' folders, under RUNS.
def trial(number: int) -> str:
    return f"trial_{number}"


def confirmation(number: int, seed: int) -> str:
    return f"confirming/trial_{number}/seed_{seed}"
