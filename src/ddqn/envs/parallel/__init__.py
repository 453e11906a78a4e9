"""Slow envs in worker processes. They give the same steps as in this one, so nothing here bears
on what is learned."""
