"""Write tests/fixtures/format_N for the current format. Run it once for each new format version.

The fixture stands for the files that users already have, so an existing one is never replaced.
"""

import json
import shutil
from pathlib import Path

import numpy as np

import ddqn
from ddqn.files import FORMAT_VERSION

FIXTURE = Path(__file__).parents[1] / "tests" / "fixtures" / f"format_{FORMAT_VERSION}"


def main() -> None:
    run = ddqn.train(
        "CartPole-v1",
        out=FIXTURE / "run",
        preset="control",
        steps=300,
        device="cpu",
        num_envs=2,
        hidden=[8],
        dueling=True,
        prioritized=True,
        n_step=2,
        batch_size=8,
        learning_rate=0.01,
        update_period=4,
        update_count=1,
        warmup_steps=40,
        replay_capacity=256,
        log_period=100,
        eval_period=100,
        eval_episodes=2,
        save_every=0,
        plot_every=0,
        record_every=0,
    )
    (run.folder / ".lock").unlink(missing_ok=True)
    model = shutil.copy(run.folder / "models" / "last.safetensors", FIXTURE / "model.safetensors")
    observations = np.linspace(-0.4, 0.4, 12).reshape(3, 4).round(2)
    values = ddqn.load(model).q_values(observations.astype(np.float32))
    recorded = {"observations": observations.tolist(), "q_values": values.tolist()}
    (FIXTURE / "q_values.json").write_text(json.dumps(recorded) + "\n")


if __name__ == "__main__":
    main()
