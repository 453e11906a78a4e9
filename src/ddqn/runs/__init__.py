"""One run: training, evaluation, recordings, and the folder that holds them."""
