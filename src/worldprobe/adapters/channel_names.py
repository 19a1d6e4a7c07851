"""What a Gymnasium environment calls its state and its motors."""

from typing import Any, NamedTuple

from worldprobe.core.environments import DmEnv


class Vocabulary(NamedTuple):
    """A name for each channel of the true state, the action and the observation, where the environment has them."""

    state: tuple[str, ...] = ()
    action: tuple[str, ...] = ()
    observation: tuple[str, ...] = ()


_CLASSIC_CONTROL = {
    "PendulumEnv": Vocabulary(("angle", "angular velocity"), ("torque",)),
    "CartPoleEnv": Vocabulary(("cart position", "cart velocity", "pole angle", "pole angular velocity")),
    "MountainCarEnv": Vocabulary(("position", "velocity")),
    "Continuous_MountainCarEnv": Vocabulary(("position", "velocity"), ("force",)),
    "AcrobotEnv": Vocabulary(("first angle", "second angle", "first angular velocity", "second angular velocity")),
}
_XYZ, _QUATERNION = ("x", "y", "z"), ("quaternion w", "quaternion x", "quaternion y", "quaternion z")
_SPEEDS, _SPINS = (tuple(f"{axis} {rate}" for axis in _XYZ) for rate in ("velocity", "angular velocity"))
_JOINTS = (
    ((*_XYZ, *_QUATERNION), (*_SPEEDS, *_SPINS)),
    (_QUATERNION, _SPINS),
    (("position",), ("velocity",)),
    (("angle",), ("angular velocity",)),
)
"""The positions and velocities of a free, ball, slide and hinge joint, in the order of MuJoCo's types."""


def _of_mujoco(model: Any) -> Vocabulary:
    joints = [model.joint(index) for index in range(model.njnt)]
    state = [
        f"{joint.name or f'joint {joint.id}'} {part}"
        for kind in (0, 1)
        for joint in joints
        for part in _JOINTS[int(joint.type[0])][kind]
    ]
    motors = []
    for motor in map(model.actuator, range(model.nu)):
        drives_a_joint = int(motor.trntype[0]) == 0
        motors.append(motor.name or (joints[motor.trnid[0]].name if drives_a_joint else ""))
    return Vocabulary(tuple(state), tuple(name and f"{name} motor" for name in motors))


def vocabulary(env: Any, own_state: bool) -> Vocabulary:
    """With `own_state`, the true state is the user's function, whose channels only they can name."""
    core, found = env.unwrapped, Vocabulary()
    if isinstance(core, DmEnv) and hasattr(core.inner, "physics"):
        found = _of_mujoco(core.inner.physics.model.ptr)
    elif hasattr(getattr(core, "model", None), "njnt"):
        found = _of_mujoco(core.model)
    for kind in type(core).__mro__:
        if kind.__module__.startswith("gymnasium.envs.classic_control"):
            found = _CLASSIC_CONTROL.get(kind.__name__, found)
    names = found._replace(state=()) if own_state else found
    for role in Vocabulary._fields:
        if hasattr(env, "has_wrapper_attr") and env.has_wrapper_attr(f"{role}_names"):
            declared = env.get_wrapper_attr(f"{role}_names")
            names = names._replace(**{role: tuple(map(str, declared)) if isinstance(declared, list | tuple) else ()})
    return names
