"""Reading and writing: a run's folder, models, checkpoints and logs."""
