"""Surprise and layerwise probes on Meta's V-JEPA 2 (ViT-L), on small clips of a rolling ball.

It exits with 1 unless most teleports surprise the model, and some layer holds the ball's place.
"""

import sys
from typing import Any

import numpy as np
import torch
from transformers import VJEPA2Model

import worldprobe as wp

CHECKPOINT = "facebook/vjepa2-vitl-fpc64-256"
SIDE, PATCH, CLIPS, STEPS = 96, 16, 12, 6
TOKENS = (SIDE // PATCH) ** 2
LAYERS = (1, 11, 23)
MEAN, DEVIATION = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])

network = VJEPA2Model.from_pretrained(CHECKPOINT, crop_size=SIDE, image_size=SIDE).eval()


def clip(rng: np.random.Generator) -> wp.Episode:
    """The model reads frames in twos, so one observation is two frames. The state is the ball's place."""
    rows, columns = np.mgrid[:SIDE, :SIDE]
    heading = rng.uniform(0, 2 * np.pi)
    times = np.linspace(-1, 1, 2 * STEPS + 2)[:, None]
    places = rng.uniform(38, 58, 2) + 28 * times * [np.cos(heading), np.sin(heading)]
    cover = np.clip(10 - np.hypot(columns - places[:, 0, None, None], rows - places[:, 1, None, None]), 0, 1)[..., None]
    floor = (150 + 30 * ((rows // 12 + columns // 12) % 2))[..., None]
    frames = (floor * (1 - cover) + cover * [220, 40, 30]).astype(np.uint8)
    return wp.Episode(frames.reshape(STEPS + 1, 2, SIDE, SIDE, 3), states=places[1::2])


def observe(latent: Any, action: Any, frames: torch.Tensor) -> dict[str, torch.Tensor]:
    """The encoder sees the last four frames. `newest` is the tokens of the last two."""
    pixels = ((frames / 255 - MEAN) / DEVIATION).permute(0, 1, 4, 2, 3)
    tokens = network.encoder(torch.cat([pixels if latent is None else latent["pixels"], pixels], 1)).last_hidden_state
    return {"pixels": pixels, "context": tokens, "newest": normalised(tokens[:, TOKENS:])}


def predict(latent: dict[str, torch.Tensor], action: Any) -> dict[str, torch.Tensor]:
    places = torch.arange(3 * TOKENS).expand(len(latent["context"]), -1)
    ahead = network.predictor(latent["context"], [places[:, : 2 * TOKENS]], [places[:, 2 * TOKENS :]]).last_hidden_state
    return latent | {"context": torch.cat([latent["context"][:, TOKENS:], ahead], 1), "newest": ahead}


def normalised(tokens: torch.Tensor) -> torch.Tensor:
    """As the targets were in training."""
    return torch.nn.functional.layer_norm(tokens, tokens.shape[-1:])


def main() -> int:
    rng = np.random.default_rng(0)
    clips = wp.Episodes([clip(rng) for _ in range(CLIPS)], state_names=("x", "y"))
    subject = wp.Subject(wp.WorldModel(observe=observe, predict=predict, arrays="torch"), episodes=clips)
    surprise = wp.surprise(subject, clips[:6], on="newest", pairs=6, length=4)
    print(surprise)
    scores = []
    for layer in LAYERS:
        probes = wp.probe(subject, ["x", "y"], site=wp.Layer(network.encoder.layer[layer], path=0))
        scores.append(min(probes[name].score().value for name in ("x", "y")))
        print(f"Layer {layer}: R² of x is {probes['x'].score()}, and of y {probes['y'].score()}", flush=True)
    teleport = surprise.violations["teleport"]
    return int(not (teleport and teleport.noticed.value > 0.5 and max(scores) > 0.5))


if __name__ == "__main__":
    sys.exit(main())
