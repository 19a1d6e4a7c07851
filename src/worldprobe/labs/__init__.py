"""The reference laboratories. They use the public API alone, and serve as its tutorial."""
