"""A training run, checkpoint by checkpoint."""
