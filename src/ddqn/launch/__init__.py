"""Running jobs somewhere: in local worker processes, or on Ray."""
