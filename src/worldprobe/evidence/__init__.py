"""What checks and repairs measure on: episodes, latents, readings of the heads, and outcomes."""
