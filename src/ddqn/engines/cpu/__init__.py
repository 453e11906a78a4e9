"""The compiled engine. It gives what the plain one gives, so a reader can skip it."""
