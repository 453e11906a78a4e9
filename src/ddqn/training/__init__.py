"""The Trainer, its callbacks, and fitting a run to the machine."""
