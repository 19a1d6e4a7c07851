"""Small fitted models, which serve as yardsticks and stand-ins. They know nothing of agents."""
