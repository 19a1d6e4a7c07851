"""Small agents, trained in seconds, that stand in for the ones you already have. Your own need none of this."""
