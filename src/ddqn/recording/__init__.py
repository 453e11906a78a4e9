"""Drawing an episode."""
