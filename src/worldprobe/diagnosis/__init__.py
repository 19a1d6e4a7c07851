"""Which checks to run, and how their measurements become findings."""
