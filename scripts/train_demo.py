"""Train the demo's model on Pendulum-v1 and write its weights into the package."""

from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import numpy as np

import worldprobe as wp
from worldprobe.zoo.learning import Recipe, train

WEIGHTS = Path(__file__).parent.parent / "src/worldprobe/demo/weights.npz"


def main() -> None:
    subject = wp.Subject(
        wp.WorldModel(predict=lambda latent, action: latent),
        env=lambda: gym.make("Pendulum-v1", max_episode_steps=100),
    )
    data = wp.collect(subject, 300)
    first = train(data, Recipe(steps=6000))
    # Exploration seldom balances the pendulum, so a first model gathers episodes that do.
    agent = replace(subject, model=first.model(), planner=wp.CEM(horizon=20, samples=48, iterations=2))
    own = wp.run_episodes(agent, 100, seed=1, behaviour=wp.Explore(wp.Agent(agent), share=0.2), record=True)
    np.savez(WEIGHTS, **train(data + own.episodes, Recipe(steps=30_000)).arrays())
    print(f"Wrote {WEIGHTS.stat().st_size / 1000:.0f} KB")


if __name__ == "__main__":
    main()
