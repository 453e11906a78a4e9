"""The name of every file in a run's folder and in a study's, relative to that folder."""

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


# A study
STUDY = "study.json"
RUNS = "runs"
REPORT = "report.html"
SUMMARY = "summary.csv"
COMPILE_LOCK = ".compile.lock"


def study_run(env: str, variant: str, seed: int | str) -> str:
    """A run's folder, under RUNS."""
    return f"{env}/{variant}/seed_{seed}"
