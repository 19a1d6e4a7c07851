"""Small video worlds, with sound and broken models of them."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

import worldprobe as wp

SIDE = 32
ROWS, COLUMNS = np.mgrid[:SIDE, :SIDE]
WALL = 0.3 + 0.12 * np.sin(COLUMNS / 2.5) * np.cos(ROWS / 3.5)
X, Y, SPEED, GLOW, WIDTH, HAZE = 0, 1, np.s_[2:4], 4, 5, 6


def blob(x, y, variance):
    """Its sum does not depend on its width."""
    x, y, variance = (np.reshape(value, (-1, 1, 1)) for value in (x, y, variance))
    return 2 / variance * np.exp(-((COLUMNS - x) ** 2 + (ROWS - y) ** 2) / (2 * variance))


def blurred(frames, sigma):
    return ndimage.gaussian_filter(frames, (0, sigma, sigma, 0))


@dataclass(frozen=True)
class Ball:
    """A ball that actions push and `gusts` jolt. With `inertia` there are no actions, and it bounces.

    The latent is its place, its speed, its glow, its width, and a haze over the whole picture.
    """

    gusts: float = 0.0
    inertia: bool = False
    grain: float = 0.0

    def draw(self, z):
        ball = z[:, GLOW, None, None] * blob(z[:, X], z[:, Y], z[:, WIDTH])
        frames = WALL[..., None] + ball[..., None] * [0.1, 0.55, 0] + z[:, HAZE, None, None, None]
        return (255 * frames).astype(np.float32)

    def observe(self, before, action, frames):
        green = frames[..., 1].astype(float) - frames[..., 2]
        green = np.where(green > 30 * (self.grain > 0), green, 0)
        mass = green.sum((1, 2)) + 1e-9
        place = np.stack([(green * COLUMNS).sum((1, 2)), (green * ROWS).sum((1, 2))], 1) / mass[:, None]
        speed = place - before[:, :2] if self.inertia and before is not None else 0 * place
        return np.hstack([place, speed, np.tile([1.0, 2.0, 0.0], (len(place), 1))])

    def step(self, z, action, gain=1.0):
        z = z.copy()
        if self.inertia:
            ahead = z[:, :2] + z[:, SPEED]
            z[:, SPEED] *= np.where((ahead < 4) | (ahead > 27), -1, 1)
        z[:, :2] = np.clip(z[:, :2] + gain * (z[:, SPEED] if self.inertia else 2.5 * action), 4, 27)
        return z

    def jolted(self, z, action, rng):
        z = self.step(z, action)
        z[:, :2] = np.clip(z[:, :2] + self.gusts * rng.normal(size=(len(z), 2)), 4, 27)
        return z

    def clips(self, count=32, steps=16, seed=0):
        rng = np.random.default_rng(seed)
        speed = rng.uniform(-2, 2, (count, 2)) * self.inertia
        path = [np.hstack([rng.uniform(6, 25, (count, 2)), speed, np.tile([1.0, 2.0, 0.0], (count, 1))])]
        actions = rng.uniform(-1, 1, (steps, count, 2))
        for action in actions:
            path.append(self.jolted(path[-1], action, rng))
        frames = np.stack([self.draw(z) for z in path], 1)
        frames = np.clip(frames + self.grain * rng.normal(size=frames.shape), 0, 255).round().astype(np.uint8)
        return [wp.Episode(frames[i], None if self.inertia else actions[:, i]) for i in range(count)]

    def subject(self, seed=0, **parts):
        model = wp.WorldModel(**{"predict": self.step, "observe": self.observe, "decode": self.draw} | parts)
        return wp.Subject(model, episodes=self.clips(seed=seed))


def changed(world, column, scale=1.0, shift=0.0):
    """A predict that also spoils one number of the latent."""

    def predict(z, action):
        z = world.step(z, action)
        z[:, column] = scale * z[:, column] + shift
        return z

    return predict


def in_pixels(world, spoil):
    """A model with no encoder, which spoils each frame that it draws."""

    def predict(frames, action, rng):
        return spoil(world.draw(world.step(world.observe(None, None, frames), action)), frames, rng).astype(np.float32)

    return wp.Subject(wp.WorldModel(predict=predict), episodes=world.clips())


def court(z):
    """The latent is the ball's place and speed, the heights of two bats, and whether the ball is drawn."""
    frames = np.full((len(z), SIDE, SIDE, 3), 30, np.uint8)
    x, y, _, _, left, right, shown = np.rint(z).T[..., None, None]
    frames[(COLUMNS < 3) & (abs(ROWS - left) < 5)] = 220, 30, 30
    frames[(COLUMNS > 28) & (abs(ROWS - right) < 5)] = 30, 30, 220
    frames[(abs(COLUMNS - x) < 1) & (abs(ROWS - y) < 2) & (shown > 0)] = 255
    return frames


def rally(z, action, speed=1, shown=1):
    z = z.copy()
    ahead = z[:, :2] + z[:, 2:4]
    z[:, 2:4] *= np.where((ahead < 6) | (ahead > 25), -1, 1)
    z[:, :2] += speed * z[:, 2:4]
    z[:, 4:6] = np.clip(z[:, 4:6] + np.rint(3 * action), 5, 26)
    z[:, 6] *= shown
    return z


def umpire(before, action, frames):
    ball = frames[..., 1] > 200
    left, right = ((frames[..., colour] > 200) & ~ball for colour in (0, 2))
    pairs = (ball, COLUMNS), (ball, ROWS), (left, ROWS), (right, ROWS)
    x, y, *bats = ((mask * axis).sum((1, 2)) / np.maximum(mask.sum((1, 2)), 1) for mask, axis in pairs)
    speed = np.ones((len(x), 2)) if before is None else np.column_stack([x, y]) - before[:, :2]
    return np.column_stack([x, y, speed, *bats, np.ones(len(x))])


def tennis(**parts):
    rng = np.random.default_rng(0)
    path = [
        np.column_stack([rng.integers(6, 26, (32, 2)), np.ones((32, 2)), rng.integers(5, 27, (32, 2)), np.ones(32)])
    ]
    actions = rng.uniform(-1, 1, (24, 32, 2))
    for action in actions:
        path.append(rally(path[-1], action))
    frames = np.stack([court(z) for z in path], 1)
    model = wp.WorldModel(**{"observe": umpire, "predict": rally, "decode": court} | parts)
    return wp.Subject(model, episodes=[wp.Episode(frames[i], actions[:, i]) for i in range(32)])


CALM, GUSTY, BOUNCING, GRAINY = Ball(), Ball(gusts=1.5), Ball(inertia=True), Ball(grain=5)

SOUND = {
    "exact": lambda: CALM.subject(),
    "blurry decoder": lambda: CALM.subject(decode=lambda z: blurred(CALM.draw(z), 1.8)),
    "blurry frames": lambda: in_pixels(CALM, lambda frames, last, rng: blurred(frames, 1.5)),
    "blurs as it goes": lambda: CALM.subject(predict=changed(CALM, WIDTH, shift=1.0)),
    "draws its luck": lambda: GUSTY.subject(predict=GUSTY.jolted),
    "averages its luck": lambda: GUSTY.subject(predict=changed(GUSTY, WIDTH, shift=1.5**2)),
    "ignores luck": lambda: GUSTY.subject(),
    "no actions": lambda: BOUNCING.subject(),
    "noisy camera": lambda: GRAINY.subject(),
    "faint haze": lambda: CALM.subject(predict=changed(CALM, HAZE, shift=-0.001)),
}
BROKEN = {
    "fades": (lambda: CALM.subject(predict=changed(CALM, GLOW, 0.4)), "fade from"),
    "fades slowly": (lambda: BOUNCING.subject(predict=changed(BOUNCING, GLOW, 0.88)), "fade from"),
    "vanishes": (lambda: GRAINY.subject(predict=changed(GRAINY, GLOW, 0.0)), "gone after 1 step"),
    "trails": (lambda: in_pixels(CALM, lambda frames, last, rng: np.maximum(frames, last)), "multiply"),
    "freezes": (lambda: BOUNCING.subject(predict=lambda z, a: BOUNCING.step(z, a, 0.02)), "freeze"),
    "slow": (lambda: BOUNCING.subject(predict=lambda z, a: BOUNCING.step(z, a, 0.4)), "too little"),
    "fast": (lambda: CALM.subject(predict=lambda z, a: CALM.step(z, a, 2.2)), "too far"),
    "backwards": (lambda: CALM.subject(predict=lambda z, a: CALM.step(z, -a)), "wrong direction"),
    "wanders": (lambda: CALM.subject(predict=lambda z, a: CALM.step(z, 0 * a + 0.5)), "do not follow the actions"),
    "drifts": (lambda: GUSTY.subject(predict=changed(GUSTY, X, shift=2.0)), "wrong place"),
    "whites out": (lambda: CALM.subject(predict=changed(CALM, HAZE, shift=0.02)), "scene decays"),
    "static": (lambda: in_pixels(CALM, lambda f, last, rng: f + 30 * rng.normal(size=(*f.shape[:3], 1))), "noise"),
    "overflows": (lambda: CALM.subject(predict=changed(CALM, HAZE, 1e3, 1e-3)), "diverge"),
}
