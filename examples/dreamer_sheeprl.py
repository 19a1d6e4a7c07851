"""A DreamerV3 checkpoint from sheeprl. Extra: sheeprl. Planted fault: an observation offset at evaluation.

Set CHECKPOINT to a .ckpt file. scripts/train_sheeprl.sh makes a small one.
"""

import os

import worldprobe as wp

healthy = wp.from_sheeprl(os.environ["CHECKPOINT"])


def observe(latent, action, seen):
    return healthy.model.observe(latent, action, {key: values + 0.5 for key, values in seen.items()})


subject = healthy.with_parts(observe=observe)
