"""More faults that re-create the mechanisms of public bug reports, written without sight of the rules.

A thread gives the mechanism. The code, the agent and the size are the zoo's own.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import worldprobe as wp
from worldprobe.zoo.blind_faults import NOT_AS_CHOSEN
from worldprobe.zoo.general_faults import has_motors, plans, plans_by_reward, plans_motors, sees_vectors, shifted
from worldprobe.zoo.habitats import ParkedPuck, Puck
from worldprobe.zoo.held_out_faults import Misread, _joined, plans_ahead, saying, visited
from worldprobe.zoo.learning import Array
from worldprobe.zoo.outsiders import Outsider, beside, rewired, searching, sending, sensing
from worldprobe.zoo.planting import Catalogue, Planted, Rng, log_uniform
from worldprobe.zoo.reported_faults import (
    _FLAT,
    _LOGGED_EPISODES,
    _MOTOR,
    _SEEN,
    _driven,
    _env_id,
    _named,
    _only,
    balances_pole,
    drives_gymnasium_motors,
    foresees_endings,
    has_several_motors,
    rollout_state_not_advanced,
    sees_rgb_bytes,
)

FAULTS = Catalogue()
_ENDING = r"\bdone\b|terminat|ending|\bends?\b|\bfall|failure"
_IGNORED = r"ignor|blind|unused|no (effect|influence)|(not|never) (use|read|see|reach|respond|depend|correct|react)"
_OPEN_LOOP = r"open.loop|dead.reckon|own (prediction|forecast)|(prediction|prior)s? (in place|instead) of"
_REVERSED = r"wrong (sign|way|direction)|revers|opposite|flipp|invert|negated"
_OUT_OF_ORDER = r"wrong order|(another|different) order|out of order|swap|permut|reorder|exchang|interleav|shuffl"


def follows_policy(stock: Outsider) -> bool:
    return stock.subject.policy is not None


def decodes(stock: Outsider) -> bool:
    return sees_vectors(stock) and stock.subject.model.has("decode")


def swings_pendulum(stock: Outsider) -> bool:
    return decodes(stock) and plans_by_reward(stock) and _env_id(stock).startswith("Pendulum")


def steers_puck(stock: Outsider) -> bool:
    return isinstance(stock.subject.env, Puck)


def _decoded(subject: wp.Subject, latent: Any) -> Array:
    return np.asarray(wp.nests.to_host(subject.model.part("decode")(latent)))


def _refitted(subject: wp.Subject, logs: wp.Episodes, rng: Rng) -> wp.Subject:
    return replace(wp.refit(subject, "predict", logs, seed=int(rng.integers(1000))).apply(subject), episodes=logs)


@FAULTS.add("perception", follows_policy)
def policy_acts_on_prior(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """The acting path advances the state by the model's prior and never corrects it by a new observation.

    After pytorch/rl pull request 4119.
    """
    predict = subject.model.part("predict")

    def observe(inner: Any, latent: Any, action: Any, seen: Any) -> Any:
        return inner(None, None, seen) if latent is None else predict(latent, action)

    return Planted(rewired(subject, "observe", observe), [*saying(_SEEN, _IGNORED), *saying(_OPEN_LOOP)])


@FAULTS.add("perception", lambda stock: sees_rgb_bytes(stock) and has_motors(stock))
def action_marker_in_frames(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """At evaluation the renderer draws a red cross for the last action into frames, which had none in training.

    After huggingface/lerobot pull request 41.
    """
    space, (height, width) = stock.data.action_space, stock.data.observations.shape[1:3]
    arm = width * rng.uniform(0.2, 0.25)
    down = np.abs(np.arange(height) - height / 4)[:, None]

    def observe(inner: Any, latent: Any, action: Any, seen: Any) -> Any:
        if action is None:
            return inner(latent, action, seen)
        share = ((wp.nests.to_host(action) - space.low) / (2 * space.radius))[:, 0, None, None]
        across = np.abs(np.arange(width) - width * (0.25 + 0.5 * share))
        cross = (np.minimum(down, across) < 1.5) & (np.maximum(down, across) < arm)
        marked = np.where(cross[..., None], np.array([255, 0, 0], np.uint8), wp.nests.to_host(seen))
        return inner(latent, action, beside(marked, seen))

    words = (
        r"marker|overla[iy]|\bcross\b|drawn|painted|watermark|occlu|distractor|(extra|foreign|added|red) (obj|patch)"
    )
    return Planted(rewired(subject, "observe", observe), saying(_SEEN, words))


@FAULTS.add("perception", lambda stock: sees_vectors(stock) and _env_id(stock).startswith("HalfCheetah"))
def velocity_in_wrong_frame(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """Two libraries disagree on a velocity's frame, so it comes in the body's axes where the world's are expected.

    After iit-DLSLab/Quadruped-PyMPC issue 42.
    """

    def turned(seen: Array) -> Array:
        velocity = (seen[:, 8] + 1j * seen[:, 9]) * np.exp(1j * seen[:, 1])
        return np.column_stack([seen[:, :8], velocity.real, velocity.imag, seen[:, 10:]])

    names = stock.data.observation_names
    causes = [
        *saying(r"(body|world|local|base|wrong|another|different|coordinate|reference)\W+(s )?(frame|axes)"),
        *saying(r"velocit|speed|\[[89]\]", r"rotated|turned|mixed"),
    ]
    return Planted(sensing(subject, turned), _only([names[1], *names[8:10]], causes))


@FAULTS.add("perception", lambda stock: sees_vectors(stock) and _env_id(stock).startswith("Reacher"), wiring=True)
def goal_divided_by_tiny_deviation(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """The goal did not move while the normaliser was fitted, and its tiny deviation is not guarded, so it explodes.

    After facebookresearch/mbrl-lib issue 99.
    """
    names, first = stock.data.observation_names, stock.data.observations[0]
    goal, gain = np.isin(np.arange(len(names)), (4, 5)), log_uniform(rng, 1e3, 1e4)
    causes = [
        *saying(_SEEN, r"too large|explod|blown? ?up|huge|amplif|wrong (scale|units)|mis-?scaled"),
        *saying(r"deviation|variance|\bstd\b", r"tiny|zero|too small"),
    ]
    exploded = sensing(subject, lambda seen: np.where(goal, gain * (seen - first), seen))
    return Planted(exploded, _only(_named(names, goal), causes))


@FAULTS.add("dynamics", drives_gymnasium_motors)
def commands_taken_as_increments(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """Agent and robot disagree on whether a command is absolute or relative. Here the robot adds each to the last.

    After InternRobotics/HoST issue 2.
    """
    space = stock.data.action_space
    causes = saying(_MOTOR, r"increment|\bdeltas?\b|relative|accumulat|integrat|summed|running sum|adds? up|added to")
    return Planted(_driven(subject, lambda command, last: space.clip(last + command)), causes)


@FAULTS.add("dynamics", drives_gymnasium_motors)
def base_weak_and_late(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """The real base delivers only part of each command, and with a lag. The model knows of neither.

    After innate-inc/innate-os pull request 582.
    """
    delivered, share = rng.uniform(0.4, 0.75), rng.uniform(0.3, 0.5)
    causes = [
        *saying(_MOTOR, r"\blag|sluggish|slowly|gradual|smooth|low.pass|filter|delay|\blate\b|time constant"),
        *saying(_MOTOR, r"weak|under.?deliver|less (effect|than)|only part|over-?estimat|too (strong|large) in"),
        *saying(r"model|predict", r"(effect|response|action).*too (strong|large)"),
    ]
    return Planted(_driven(subject, lambda command, last: last + share * (delivered * command - last)), causes)


@FAULTS.add("dynamics", drives_gymnasium_motors, wiring=True)
def deployed_gain_differs(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """The motors' gain at deployment is not that of training. Here it is higher, so each command acts too strongly.

    After InternRobotics/OpenHomie issue 14.
    """
    space, gain = stock.data.action_space, rng.uniform(3, 4)
    causes = [
        *saying(
            _MOTOR, r"stronger|too strongly|amplif|more effect|times (as|more|the)|under-?estimat|gain.*(high|large)"
        ),
        *saying(r"model|predict|dynamics", r"(effect|response|action).*too (weak|small|little)"),
        *saying(r"(real|environment|robot).*(motor|actuator|action|command).*too (strong|large)"),
    ]
    return Planted(_driven(subject, lambda command, last: space.clip(gain * command)), causes)


@FAULTS.add("dynamics", plans_ahead)
def tree_descends_from_root(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """The hidden state is not replaced on the way down the search tree, so each step is imagined from the root.

    After YuriCat/MuZeroJupyterExample issue 4.
    """
    stuck, causes = rollout_state_not_advanced(subject, stock, rng)
    return Planted(stuck, [*causes, *saying(r"predict|rollout|imagin|step", r"from the root")])


@FAULTS.add("dynamics", swings_pendulum)
def sign_wrong_in_reverse(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """The model's steering term has the right sign when the body moves forwards, and the wrong one in reverse.

    After autowarefoundation/autoware_universe pull request 6578.
    """

    def predict(inner: Any, latent: Any, action: Any) -> Any:
        backwards = _decoded(subject, latent)[:, 2:] < 0
        return inner(latent, action * beside(np.where(backwards, -1, 1).astype(np.float32), action))

    where = r"\bwhen|\bwhile|\bwhere|\bhalf|some (states|of)|part of|negative|backward|in reverse|one (side|direction)"
    return Planted(rewired(subject, "predict", predict), saying(_MOTOR, _REVERSED, where))


@FAULTS.add("objective", swings_pendulum)
def angle_error_not_wrapped(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """The cost takes the angle from 0 to a full turn and does not wrap its error, so just short of the goal is worst.

    After AtsushiSakai/PythonRobotics issue 86.
    """

    def unwrapped(pay: Any, latent: Any, action: Any, after: Any) -> Any:
        seen, earned = _decoded(subject, latent), pay(latent, action, after)
        angle = np.arctan2(seen[:, 1], seen[:, 0])
        return earned + beside(angle**2 - (angle % (2 * np.pi)) ** 2, earned)

    causes = [
        *saying(r"reward|cost|angle", r"wrap|full turn|\b360\b|2 ?(pi|π)|modulo|discontinu"),
        *saying(
            r"reward|cost", r"one (side|half)|one.sided|asymmetr|(observation\[1\]|angle|sine) is (negative|below)"
        ),
    ]
    return Planted(rewired(subject, "reward", unwrapped), causes)


@FAULTS.add("objective", foresees_endings)
def rollouts_never_end(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """Imagined rollouts are not stopped at terminal states, so they go on earning after a fall.

    After takuseno/d3rlpy issue 101.
    """
    causes = saying(
        _ENDING,
        rf"never|ignor|\bmiss(es|ed|ing)|always (0|zero|false)|{_FLAT}|(go|goes|carr\w+) on|continu"
        r"|(not|n't|fails to) (fire|foresee|predict|stop|end|terminat|see)",
    )
    return Planted(rewired(subject, "done", lambda done, latent: 0 * done(latent)), causes)


@FAULTS.add("objective", lambda stock: foresees_endings(stock) and balances_pole(stock) and decodes(stock))
def ending_escapes_costs(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """The reward is minus a distance and a rollout earns zero once it ends, so the best plan fails as soon as it can.

    After facebookresearch/mbrl-lib pull request 123.
    """
    spread = stock.data.observations.std(0)

    def cost(pay: Any, latent: Any, action: Any, after: Any) -> Any:
        distance = np.linalg.norm((_decoded(subject, after) / spread)[:, ::2], axis=1)
        return beside(-np.sqrt(1 + distance), pay(latent, action, after))

    causes = [
        *saying(_ENDING, r"prefer|\bseek|on purpose|deliberate|escap|attractive|(scores?|pays?) (better|more|higher)"),
        *saying(r"reward", r"negative|below zero|too low|wrong sign|(alive|survival) bonus"),
    ]
    return Planted(rewired(subject, "reward", cost), causes)


@FAULTS.add("objective", steers_puck)
def waypoint_taken_for_goal(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """The goal's cost is measured to the end of a pruned path, a point some way off, and not to the real goal.

    After ros-navigation/navigation2 issue 4809.
    """
    bearing = rng.uniform(0, 2 * np.pi)
    waypoint = rng.uniform(0.6, 0.9) * np.array([np.cos(bearing), np.sin(bearing)])

    def misplaced(pay: Any, latent: Any, action: Any, after: Any) -> Any:
        place = _decoded(subject, after)
        right, wrong = (np.sqrt(((place - goal) ** 2).sum(1) + 0.05) for goal in (0, waypoint))
        return pay(latent, action, after) + right - wrong

    causes = [
        *saying(r"(wrong|another|different|other) (goal|target|place|point|position)|waypoint"),
        *saying(r"goal|target|\bpeak|optimum|maximum", r"shift|offset|displac|misplac|moved|elsewhere|away from"),
        *saying(r"reward|cost", r"as if.*\b[xy]\b.*(higher|lower|too high|too low|shift|offset)"),
    ]
    return Planted(rewired(subject, "reward", misplaced), causes)


@FAULTS.add("objective", lambda stock: plans_by_reward(stock) and has_motors(stock))
def cost_weights_unbalanced(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """The weights of the state and of the input in the cost are out of balance. Here effort outweighs the task.

    After Shunichi09/PythonLinearNonlinearControl issue 1.
    """
    price = float(
        np.std(np.asarray(stock.data.rewards)) * log_uniform(rng, 2, 4) / (stock.data.actions**2).sum(1).mean()
    )
    causes = saying(rf"{_MOTOR}|effort|control", r"cost|penal|charg|pric|weigh", r"too|over|times|more|outweigh|heav")
    dear = rewired(subject, "reward", lambda pay, z, action, after: pay(z, action, after) - price * (action**2).sum(1))
    return Planted(dear, causes)


@FAULTS.add("planner", lambda stock: follows_policy(stock) and has_motors(stock))
def loaded_policy_discarded(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """The loader returns a new policy, which is thrown away, so the one that acts still has its random first weights.

    After huggingface/lerobot issue 2051.
    """
    space, width = stock.data.action_space, visited(subject, stock)[0].shape[1]
    first = rng.normal(size=(width, 64)) / np.sqrt(width)
    second = rng.normal(size=(64, len(space.radius))) / 8

    def untrained(policy: Any, latent: Any) -> Any:
        action = np.tanh(np.tanh(wp.nests.flatten(latent) @ first) @ second)
        return beside(space.low + space.radius * (1 + action), policy(latent))

    causes = saying(
        r"policy|actor",
        r"untrained|(not|never) (been )?(trained|loaded|restored)|random|initial weights|unrelated|no better than",
    )
    return Planted(rewired(subject, "policy", untrained), causes)


@FAULTS.add("planner", lambda stock: follows_policy(stock) and sees_rgb_bytes(stock), wiring=True)
def policy_features_joined_backwards(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """Deployment joins the two parts of the latent in the opposite order to training before the policy reads them.

    After ShengqianChen/DreamWaQ_Go2W issue 4.
    """

    def backwards(policy: Any, latent: Any) -> Any:
        first = next(iter(wp.nests.leaves(latent))).shape[1]
        return policy(wp.nests.unflatten(np.roll(wp.nests.flatten(latent), -first, 1), latent))

    causes = saying(r"latent|feature|policy's input|deter|stoch", rf"{_OUT_OF_ORDER}|(opposite|reverse\w*) order")
    return Planted(rewired(subject, "policy", backwards), causes)


@FAULTS.add("planner", has_several_motors, wiring=True)
def deployment_reorders_motors(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """The wrong deployment wrapper rearranges the action for another robot, so commands go to the wrong motors.

    After Robbyant/lingbot-vla issue 37.
    """
    width = stock.data.actions.shape[1]
    kept = (width - 1) // 2
    order = np.r_[:kept, np.roll(np.arange(kept, width), -1)]
    causes = saying(_MOTOR, rf"{_OUT_OF_ORDER}|wrong (motor|joint)")
    return Planted(sending(subject, lambda actions: actions[..., order]), [*causes, *NOT_AS_CHOSEN])


@FAULTS.add("planner", plans_ahead)
def second_control_applied(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """An index is off by one, so the second action of each plan is applied and the first never is.

    After bjack205/BilinearControl.jl issue 34.
    """

    def search(inner: Any, score: Any, memory: Any, noise: wp.Noise) -> Any:
        chosen, memory = inner.plan(score, memory, noise)
        return np.concatenate([chosen[:, 1:], chosen[:, -1:]], 1), memory

    causes = saying(
        r"action|control|step", r"second|later (action|step)|skips? the first|off.by.one|one step (ahead|early)"
    )
    return Planted(searching(subject, search), [*causes, *NOT_AS_CHOSEN])


@FAULTS.add("planner", plans)
def search_leaks_across_batch(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """A running estimate is not cleared between the episodes of a batch, so each search inherits its neighbour's.

    After opendilab/LightZero pull request 474.
    """
    carried = rng.uniform(0.9, 1.0)

    def leaked(scores: Array) -> Array:
        scores = scores - scores.mean(1, keepdims=True)
        for row in range(1, len(scores)):
            scores[row] += carried * scores[row - 1]
        return scores

    def search(inner: Any, score: Any, memory: Any, noise: wp.Noise) -> Any:
        return inner.plan(Misread(score, score.actions, leaked), memory, noise)

    causes = saying(
        r"batch|parallel|(other|another|neighbour\w*) (episode|env|row)", r"leak|mix|shar|depend|inherit|carr"
    )
    return Planted(searching(subject, search), [*causes, *NOT_AS_CHOSEN])


@FAULTS.add("planner", plans)
def siblings_overwrite_rewards(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """What an action earns is stored under the state and not the action, so most candidates read back the last one's.

    After yaacovpariente/POMDPPlanners pull request 158.
    """
    revisited = rng.uniform(0.85, 0.95)

    def search(inner: Any, score: Any, memory: Any, noise: wp.Noise) -> Any:
        def overwritten(scores: Array) -> Array:
            return np.where(noise.uniform(scores.shape[1]) < revisited, scores[:, -1:], scores)

        return inner.plan(Misread(score, score.actions, overwritten), memory, noise)

    causes = saying(
        r"scor|reward", r"overwrit|(wrong|another|other|last) (plan|candidate|action)|sibling|same (score|reward)"
    )
    return Planted(searching(subject, search), [*causes, *NOT_AS_CHOSEN])


@dataclass(frozen=True)
class _Tilted(Misread):
    """A scorer from which the planner subtracts `price` times the signed sum of a plan's actions."""

    price: float = 0.0

    def __call__(self, candidates: Array) -> Array:
        return np.asarray(self.inner(candidates) - self.price * candidates.sum((2, 3)))


@FAULTS.add("planner", plans_motors)
def perturbation_cost_signed(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """The sampler's own charge for a perturbation keeps its sign, so lower actions are paid and the plan sinks.

    After UM-ARM-Lab/pytorch_mppi pull request 3.
    """
    price = float(
        np.std(np.asarray(stock.data.rewards)) * rng.uniform(0.3, 0.6) / stock.data.action_space.radius.mean()
    )

    def search(inner: Any, score: Any, memory: Any, noise: wp.Noise) -> Any:
        return inner.plan(_Tilted(score, score.actions, price=price), memory, noise)

    causes = saying(_MOTOR, r"bias|too low|lower (bound|limit)|(prefer|favour|toward)\w* (the )?(low|negative)|signed")
    return Planted(searching(subject, search), [*causes, *NOT_AS_CHOSEN])


@FAULTS.add("planner", lambda stock: plans_motors(stock) and getattr(stock.subject.planner, "spread", 1) < 0.5)
def sampling_too_wide(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """The deviation of the sampled actions is too large for the body, so even the best candidate makes it wobble.

    After ros-navigation/navigation2 pull request 5281.
    """
    planner: Any = subject.planner
    causes = saying(
        r"search|sampl|candidate|planner",
        r"too (wide|broad|nois|coarse)|(spread|deviation|noise|variance).*too (large|high|big)|narrow(er|ing)",
    )
    return Planted(replace(subject, planner=replace(planner, spread=planner.spread * rng.uniform(4, 6))), causes)


@FAULTS.add("planner", plans_ahead)
def rollout_length_never_raised(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """The schedule's new rollout length is computed but never assigned, so the agent imagines only one step.

    After x35f/model_based_rl issue 2.
    """
    planner: Any = subject.planner
    causes = [
        *saying(r"horizon|rollout|look.?ahead", r"short|too small|longer|only (one|1|a single) step"),
        *saying(r"myopic|short.?sighted|(one|1|single) step ahead|far enough ahead"),
    ]
    return Planted(replace(subject, planner=replace(planner, horizon=1)), causes)


@FAULTS.add("data", lambda stock: plans(stock) and sees_vectors(stock))
def trained_on_previous_actions(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """Each transition is paired with the action of the step before, and the model is refitted to those pairs.

    After epignatelli/navix pull request 152.
    """
    causes = saying(
        r"action",
        r"misalign|off.by.one|out of step|shifted|(one|1|a) (step|row)s? (late|early|behind|off|before|after)",
    )
    return Planted(_refitted(subject, shifted(stock.data[:_LOGGED_EPISODES]), rng), causes)


@FAULTS.add("data", lambda stock: plans(stock) and sees_vectors(stock))
def recorder_merges_episodes(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """The recorder is not told of resets and saves twenty runs as one, and the model is refitted to their leaps.

    After strands-labs/robots issue 708.
    """
    runs = list(stock.data[:_LOGGED_EPISODES])
    logs = replace(stock.data, items=[_joined(runs[first : first + 20]) for first in range(0, len(runs), 20)])
    causes = saying(r"reset|boundar|joined|merged|splic|concatenat|stitch|\bjump|\bleap|teleport|discontinu")
    return Planted(_refitted(subject, logs, rng), causes)


@FAULTS.add("data", steers_puck, spoils_experiment=True)
def starts_already_solved(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """Evaluation draws many starts that are already at the goal, so the success rate counts what the agent never did.

    After lucas-maes/le-wm issue 23.
    """
    causes = [
        *saying(r"start|begin|initial|reset|before", r"already|(at|on) the (goal|target)|solved"),
        *saying(r"succe|solve", r"doing nothing|idle|without (acting|moving|any action)|trivial"),
    ]
    return Planted(replace(subject, env=ParkedPuck(rng.uniform(0.5, 0.7))), causes)
