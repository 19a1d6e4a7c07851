"""The typed evidence that blame is reasoned from. It holds no prose."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from worldprobe.checks.base import Sign, Strength, Topic
from worldprobe.core.verdicts import Component

READERS = (Topic.DECODER, Topic.REWARD, Topic.DONE, Topic.VALUE)
"""What reads the latents of real steps, with no help from the dynamics."""
HEADS = (Topic.REWARD, Topic.DONE, Topic.VALUE, Topic.GOAL)
CHOOSING = (Topic.CONDUCT, Topic.CHOICE)
HARMS = (Topic.HARM, Topic.LETDOWN)
DOWNSTREAM = tuple(topic for topic in Topic if topic not in (Topic.FACT, Topic.DATA))


class Rival(Enum):
    """A fix to another part that fits and gains as much."""

    NONE = auto()
    LESS_SIMPLE = auto()
    AS_SIMPLE = auto()


@dataclass(frozen=True)
class Gain:
    """A fix that is confirmed to help: in return or, where closed loop cannot judge it, in prediction.

    With no `part`, there is no such fix.

    Attributes:
        explains: It loses nothing, and restores the model's agreement with held-out steps.
        supported: It removes held-out error, which is a measured defect.
        sized: It has a gain or an offset, and is not just a sign, an order or a delay.
        seen: It undoes a defect that a check saw directly.
        complete: Its part shows no defect afterwards, and needs no further repair.
        large: The gain is too large for the slack that any sound agent has.
        most: The gain is most of the repaired agent's lead over the floor.
        at_floor: With every repair in place, the agent is still not shown to beat the floor.
        shrinks_search: It looks less far or less hard, and so finds fewer of the model's errors.
        looks_further: It lengthens the horizon of a model with a value head, and so leans less on that.
        readers_after: The readers that pass with it in place.
        hints_after: The topics that still have a hint against them with every repair in place.
    """

    part: Component | None = None
    explains: bool = False
    supported: bool = False
    sized: bool = False
    seen: bool = False
    complete: bool = False
    large: bool = False
    most: bool = False
    at_floor: bool = False
    rival: Rival = Rival.NONE
    shrinks_search: bool = False
    looks_further: bool = False
    readers_after: frozenset[Topic] = frozenset()
    hints_after: frozenset[Topic] = frozenset()


@dataclass(frozen=True)
class Evidence:
    """Attributes:
    bar: The strength from which a defect with no repair of its own is a finding.
    may_shape_reward: Whether a reward mismatch of any size is a finding only once harm is shown.
    """

    signs: tuple[Sign, ...]
    has_encoder: bool
    bar: Strength
    gain: Gain
    may_shape_reward: bool = False

    def shows(self, *topics: Topic, least: Strength = Strength.SIGN) -> bool:
        return any(sign.topic in topics and sign.strength >= least for sign in self.signs)

    def showing(self, topics: Sequence[Topic]) -> list[Sign]:
        """The defects of these topics: the strongest first, and then in the topics' order."""
        found = [sign for sign in self.signs if sign.topic in topics and sign.strength]
        return sorted(found, key=lambda sign: (-sign.strength, topics.index(sign.topic)))

    def hints(self, *topics: Topic) -> bool:
        return self.shows(*topics, least=Strength.HINT)

    def corroborates(self, topic: Topic) -> bool:
        """Whether different checks hint at the same defect."""
        return len({sign.check for sign in self.showing([topic])}) > 1

    def convicts(self, *topics: Topic) -> bool:
        if self.may_shape_reward and self.bar is Strength.DECISIVE:
            topics = tuple(topic for topic in topics if topic is not Topic.REWARD)
        return self.shows(*topics, least=self.bar)

    def passes(self, topic: Topic) -> bool:
        """A guard that could not run has not passed."""
        return any(sign.topic is topic and sign.passed for sign in self.signs) and not self.shows(topic)

    def has_fact(self, part: Component | None) -> bool:
        return any(sign.topic is Topic.FACT and sign.component is part and sign.strength for sign in self.signs)

    def list_mistakes(self, part: Component) -> list[Sign]:
        """Return the mistakes that checks saw in `part`, whatever their topics."""
        return [sign for sign in self.signs if sign.mistake and sign.component is part and sign.strength]

    def harmful_mistake(self, part: Component) -> bool:
        """Whether a check saw a mistake in the part, and harm is shown that no other part's repair accounts for."""
        seen = any(sign.strength >= self.bar for sign in self.list_mistakes(part))
        return seen and self.gain.part in (None, part, Component.UNSEPARATED)

    def mends(self, *parts: Component) -> bool:
        return self.gain.part in parts

    def defect_beside_gain(self, *topics: Topic) -> bool:
        """A sign will do, or two hints. One hint, or a gain in prediction, needs a large gain in return."""
        if self.shows(*topics) or any(map(self.corroborates, topics)):
            return True
        return self.gain.large and (self.gain.supported or self.hints(*topics))

    @property
    def encoder_works(self) -> bool:
        """Whether some reader works on the latents of real steps, and the latent was searched for losses in vain."""
        if not self.has_encoder:
            return True
        read = any(self.passes(topic) or topic in self.gain.readers_after for topic in READERS)
        searched = any(sign.topic is Topic.LATENT for sign in self.signs)
        return read and searched and not self.shows(Topic.LATENT)

    @property
    def failing_readers(self) -> int:
        return sum(map(self.shows, READERS)) if self.has_encoder and not self.passes(Topic.DECODER) else 0
