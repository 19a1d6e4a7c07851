"""The closed loop. Every experiment with an environment runs through `run_block`."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, fields

import numpy as np

from worldprobe.core import nests
from worldprobe.core.arrays import Array
from worldprobe.core.deadlines import stop_if_late
from worldprobe.core.episodes import Episodes
from worldprobe.core.errors import InputError
from worldprobe.core.randomness import Streams
from worldprobe.core.worlds import Move, World
from worldprobe.engine.behaviours import Behaviour, Moment
from worldprobe.engine.compiled_episodes import compiled_moves
from worldprobe.engine.deciding import Tally
from worldprobe.engine.recording import Recording


@dataclass(frozen=True, eq=False)
class Runs:
    """The outcomes of closed-loop episodes, one entry each.

    Attributes:
        crashed: The agent chose a non-finite action, which was replaced by doing nothing, or the
            environment blew up, which ended the episode with a return of NaN.
        outside: How many actions were out of bounds, and were clipped.
        decisions: Decisions made, counting those for rows whose episode had already ended.
    """

    returns: Array
    lengths: Array
    successes: Array | None
    crashed: Array
    outside: Array
    decisions: int
    tally: Tally
    episodes: Episodes | None

    @property
    def outcomes(self) -> Array:
        """Success where the task defines it, and otherwise return."""
        return self.returns if self.successes is None else self.successes

    @property
    def unit(self) -> str:
        return "return" if self.successes is None else "success rate"

    @property
    def calls_per_decision(self) -> float:
        """Imagined transitions per action taken."""
        return self.tally.transitions / self.decisions

    @staticmethod
    def join(parts: Sequence["Runs"]) -> "Runs":
        per_episode = nests.concatenate([(p.returns, p.lengths, p.successes, p.crashed, p.outside) for p in parts])
        tally = Tally(*(sum(getattr(part.tally, item.name) for part in parts) for item in fields(Tally)))
        recorded = [part.episodes for part in parts if part.episodes is not None]
        episodes = recorded[0] + [item for more in recorded[1:] for item in more] if recorded else None
        returns, lengths, successes, crashed, outside = per_episode
        return Runs(returns, lengths, successes, crashed, outside, sum(p.decisions for p in parts), tally, episodes)


def _moves(now: Moment, behaviour: Behaviour) -> Generator[Move, None, None]:
    """One step at a time, each from where the loop has left `now`."""
    world = now.world
    with behaviour.begin() as act:
        while True:
            assert now.over is not None
            wanted = act(now)
            action = world.actions.executed(wanted)
            yield Move(wanted, action, world.step(now.state, action, ~now.over, now.noise("env")))


def run_block(
    world: World,
    behaviour: Behaviour,
    streams: Streams,
    episodes: Array,
    record: str | None = None,
    tick: Callable[[float], None] | None = None,
    limit: int | None = None,
    on_disk: bool = False,
) -> Runs:
    """Advance the numbered episodes together until all have ended, or for `limit` steps.

    `record` names the episodes to keep. A finished episode keeps its row, so that the others meet the
    same model noise in every condition.
    """
    longest = min(world.max_steps, limit or world.max_steps)
    now = Moment(world, streams, episodes, *world.reset(streams.noise("reset", episodes)))
    returns, (lengths, outside) = np.zeros(len(episodes)), np.zeros((2, len(episodes)), np.int64)
    successes, crashed, terminated, over, cut_short = np.zeros((5, len(episodes)), bool)
    now.over = over
    recording = None if record is None else Recording(now.observation, world.true_state(now.state), on_disk)
    compiled = None if limit else compiled_moves(now, behaviour)
    with closing(compiled or _moves(now, behaviour)) as moves:
        for wanted, action, step in moves:
            if world.actions.discrete and (fractions := wanted[np.nan_to_num(wanted) % 1 > 0]).size:
                raise InputError(f"A Discrete action is a whole number, but the agent chose {fractions[0]:.3g}.")
            blown = ~over & ~(nests.finite_rows(step.observation) & np.isfinite(step.reward))
            alive = ~over & ~blown
            returns += np.where(blown, np.nan, np.where(alive, step.reward, 0.0))
            lengths += alive
            outside += alive & world.actions.outside(wanted)
            crashed |= blown | (alive & ~nests.finite_rows(wanted))
            successes |= alive & step.success
            terminated |= alive & step.terminated
            over |= blown | step.terminated | step.truncated
            if step.lacks_final_observation is not None:
                cut_short |= alive & step.lacks_final_observation
            now.observation = nests.where(~alive | cut_short, now.observation, step.observation)
            now.state, now.last_action, now.step = step.state, action, now.step + 1
            if recording:
                recording.add(action, step.reward, now.observation, world.true_state(now.state))
            if now.step == longest or over.all():
                break
            stop_if_late()
            if tick:
                tick(now.step / longest)
    kept = None
    if recording:
        names = [f"{record} {number}".strip() for number in episodes]
        kept = recording.episodes(world, names, lengths, terminated, cut_short)
    solved = successes if world.has_success else None
    return Runs(returns, lengths, solved, crashed, outside, now.step * len(episodes), now.tally, kept)
