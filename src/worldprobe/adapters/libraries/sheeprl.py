"""DreamerV3 checkpoints from sheeprl."""

import os
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from worldprobe.adapters.libraries.conventions import action_codecs, symexp, two_hot_mean
from worldprobe.core.arrays import Tensor
from worldprobe.core.errors import InputError, optional, user_code
from worldprobe.core.model import WorldModel
from worldprobe.core.subject import Subject

_BINS = (-20.0, 20.0)


def _load(checkpoint: Path, device: str) -> tuple[Any, Any, Any, Any, Any]:
    """The run's configuration, its environment factory, and its world model, actor and critic."""
    torch, agent = optional("torch", "torch"), optional("sheeprl.algos.dreamer_v3.agent", "sheeprl")
    settings = checkpoint.parent.parent / "config.yaml"
    if not (checkpoint.is_file() and settings.is_file()):
        raise InputError(
            f"There is no checkpoint {checkpoint} with a config.yaml one folder up, as sheeprl saves them."
        )
    omega = optional("omegaconf", "sheeprl").OmegaConf
    config = optional("sheeprl.utils.utils", "sheeprl").dotdict(omega.to_container(omega.load(settings), resolve=True))
    config.env.capture_video, config.env.num_envs = False, 1
    try:
        state = torch.load(checkpoint, map_location="cpu", weights_only=True)
    except Exception as error:
        raise InputError(
            f"{checkpoint} is damaged, "
            f"or holds more than weights and would have to be unpickled ({type(error).__name__}). "
            "Train with buffer.checkpoint=False, or save its world_model, actor and critic entries alone."
        ) from None
    make = optional("sheeprl.utils.env", "sheeprl").make_env(config, 0, 0)
    with user_code("sheeprl"), make() as env:
        box = hasattr(env.action_space, "low")
        fabric = optional("lightning", "sheeprl").Fabric(accelerator=device, devices=1)
        sizes = env.action_space.shape if box else (int(env.action_space.n),)
        weights = (state[name] for name in ("world_model", "actor", "critic"))
        world, actor, critic, *_ = agent.build_agent(fabric, sizes, box, config, env.observation_space, *weights)
    return config, make, world.eval(), actor.eval(), critic.eval()


def _played(space: Any) -> Any:
    """The actor's range is [-1, 1], and an environment with narrower bounds gets all of it."""
    if not isinstance(space, gym.spaces.Box):
        return space
    low, high = (np.where(np.isfinite(bound), bound, 0) for bound in (space.low, space.high))
    return gym.spaces.Box(np.minimum(low, -1).astype(np.float32), np.maximum(high, 1).astype(np.float32))


def from_sheeprl(checkpoint: str | os.PathLike[str], device: str = "cpu") -> Subject:
    """The agent in a DreamerV3 checkpoint, in the environment of its run. Only weights are loaded.

    The latent is a dict of the recurrent and the sampled state, and the actor is the policy.
    """
    config, make, world, actor, critic = _load(Path(checkpoint), device)
    torch, rssm, images = optional("torch", "torch"), world.rssm, config.algo.cnn_keys.encoder
    with make() as env:
        # Where the run normalised its actions, its environment does that. Otherwise the actor's are played as they are.
        space, spaces = _played(env.action_space), dict(env.observation_space)
        inward, outward = action_codecs(space, normalised=False)
        width = inward(torch.as_tensor(space.sample()[None])).shape[1]

    def joined(latent: dict[str, Tensor]) -> Tensor:
        return torch.cat([latent["sampled"], latent["recurrent"]], -1)

    def observe(latent: Any, action: Any, observation: dict[str, Tensor]) -> dict[str, Tensor]:
        seen = {
            k: v.flatten(1, -3) / 255 - 0.5 if k in images else v.flatten(1).float() for k, v in observation.items()
        }
        embedded = world.encoder(seen)
        if latent is None:
            recurrent, sampled = (state[0] for state in rssm.get_initial_states((1, len(embedded))))
            inputs = torch.cat([sampled.flatten(1), embedded.new_zeros(len(embedded), width)], -1)
        else:
            recurrent, inputs = latent["recurrent"], torch.cat([latent["sampled"], inward(action)], -1)
        recurrent = rssm.recurrent_model(inputs, recurrent)
        given = (embedded,) if config.algo.world_model.decoupled_rssm else (recurrent, embedded)
        # sheeprl wants a time axis before the batch axis.
        return {
            "recurrent": recurrent,
            "sampled": rssm._representation(*(part[None] for part in given))[1][0].flatten(1),
        }

    def predict(latent: dict[str, Tensor], action: Tensor) -> dict[str, Tensor]:
        sampled, recurrent = rssm.imagination(latent["sampled"][None], latent["recurrent"][None], inward(action)[None])
        return {"recurrent": recurrent[0], "sampled": sampled[0].flatten(1)}

    def decode(latent: dict[str, Tensor]) -> dict[str, Tensor]:
        read = world.observation_model(joined(latent))
        return {
            k: (255 * (v + 0.5) if k in images else symexp(v)).reshape(-1, *spaces[k].shape) for k, v in read.items()
        }

    model = WorldModel(
        observe=observe,
        predict=predict,
        reward=lambda latent, action, following: two_hot_mean(world.reward_model(joined(following)), *_BINS),
        done=lambda latent: (-world.continue_model(joined(latent))[:, 0]).sigmoid(),
        value=lambda latent: two_hot_mean(critic(joined(latent)), *_BINS),
        decode=decode if {*config.algo.cnn_keys.decoder, *config.algo.mlp_keys.decoder} == set(spaces) else None,
        arrays="torch",
    )
    return Subject(
        model,
        policy=lambda latent: outward(actor(joined(latent))[0][0]),
        env=make,
        action_space=space,
        discount=config.algo.gamma,
    )
