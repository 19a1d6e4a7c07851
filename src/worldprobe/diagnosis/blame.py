"""Whose fault it is: one table of rules over typed evidence. The first rule that applies decides."""

from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

from worldprobe.checks.base import Strength, Topic
from worldprobe.core.verdicts import Component
from worldprobe.diagnosis.grounds import CHOOSING, DOWNSTREAM, HARMS, HEADS, READERS, Evidence, Rival


class Reason(Enum):
    """Why a part is named. The report has a sentence for each."""

    BAD_DATA = auto()
    EQUAL_FIXES = auto()
    RESTORED = auto()
    SEEN = auto()
    EDIT_FITS = auto()
    FACT = auto()
    MISCONDUCT = auto()
    NARROW_DATA = auto()
    LATENT_LACKS = auto()
    INPUTS_MEND = auto()
    READERS_FAIL = auto()
    STILL_AT_FLOOR = auto()
    HEAD_FAILS = auto()
    IMAGINATION_FAILS = auto()
    ENCODER_UNTESTED = auto()
    VALUE_MISLEADS = auto()
    EXPLOITED = auto()
    CHOOSES_BADLY = auto()
    HELD_BACK = auto()
    SHORT_SIGHTED = auto()
    UNACCOUNTED = auto()
    DECODER_FAILS = auto()
    HARM_ONLY = auto()


class Rule(NamedTuple):
    """Attributes:
    part: None for the part that the fix changes.
    shown_by: The topics of the defect, the one to lead with first.
    explains: The topics of the other defects that follow from it.
    """

    reason: Reason
    part: Component | None
    applies: Callable[[Evidence], bool]
    shown_by: tuple[Topic, ...] = ()
    explains: tuple[Topic, ...] = DOWNSTREAM

    @property
    def states_cause(self) -> bool:
        return self.reason in (Reason.RESTORED, Reason.SEEN)


DATA, PERCEPTION, DYNAMICS, OBJECTIVE, PLANNER, UNSEPARATED = Component
_OF_CHOOSING = (*CHOOSING, *HARMS)
_OF_IMAGINATION = (Topic.IMAGINATION, Topic.RANKING, Topic.PROMISE, Topic.CHOICE, *HARMS)
_OF_A_HEAD = (*HEADS, Topic.PROMISE, Topic.CHOICE, *HARMS)
FOLLOW_FROM = {
    PERCEPTION: DOWNSTREAM,
    DYNAMICS: _OF_IMAGINATION,
    OBJECTIVE: _OF_A_HEAD,
    UNSEPARATED: HARMS,
    DATA: HARMS,
}
"""What a plain fact about a part explains."""


def _bad_data(e: Evidence) -> bool:
    """Bad training data is the root of a model that needs mending, whatever edit mends it."""
    if e.gain.part is None:
        return e.convicts(Topic.DATA)
    return e.shows(Topic.DATA) and e.mends(DYNAMICS, UNSEPARATED)


def _edit_fits(e: Evidence) -> bool:
    """A head can be brought into line with a latent that misleads it, so an edit to one needs a sound latent."""
    return e.gain.explains and not (e.mends(OBJECTIVE) and e.shows(Topic.LATENT)) and not _still_at_floor(e)


def _still_at_floor(e: Evidence) -> bool:
    """A repair downstream makes up for part of an encoder's fault too. If it is not enough, that may be all it did."""
    reader_fails = e.failing_readers > 0 and e.mends(DYNAMICS) and not e.gain.explains
    return e.mends(DYNAMICS, OBJECTIVE) and e.gain.at_floor and (e.hints(Topic.LATENT) or reader_fails)


def _restored(e: Evidence) -> bool:
    """A gain or an offset on the inputs that leaves the latent in doubt may only drown what is wrong with them."""
    in_doubt = e.mends(PERCEPTION) and e.gain.sized and Topic.LATENT in e.gain.hints_after
    return _edit_fits(e) and e.gain.complete and e.gain.rival is Rival.NONE and not in_doubt


def _misconduct(e: Evidence) -> bool:
    """The planner is watched directly, so no other part can be behind this."""
    return e.mends(PLANNER) and e.defect_beside_gain(Topic.CONDUCT)


def _planner_is_the_main_loss(e: Evidence) -> bool:
    """Whatever else is wrong, except for a value head that can make a sound planner seem to choose badly."""
    return _held_back(e) and e.shows(Topic.CHOICE) and not e.shows(Topic.VALUE, Topic.PROMISE)


def _inputs_mend(e: Evidence) -> bool:
    revives_reader = any(map(e.shows, e.gain.readers_after))
    measured = e.gain.supported or e.hints(Topic.LATENT) or revives_reader
    return e.mends(PERCEPTION) and measured and e.defect_beside_gain(Topic.LATENT, *READERS)


def _latent_lacks(e: Evidence) -> bool:
    if e.convicts(Topic.LATENT):
        return True
    if e.mends(DYNAMICS) and e.corroborates(Topic.LATENT) and not e.shows(Topic.IMAGINATION):
        return True  # the refit has nothing to mend in the dynamics, so it makes up for the latent
    if e.mends(UNSEPARATED):  # only a whole new model helps
        return e.defect_beside_gain(Topic.LATENT)
    return e.hints(Topic.LATENT) and e.failing_readers > 0 and e.convicts(*READERS) and e.shows(Topic.IMAGINATION)


def _readers_fail(e: Evidence) -> bool:
    """The dynamics read the encoder too. If they agree with it, and a new head helps, the heads are what fails."""
    heads_alone = e.mends(OBJECTIVE) and e.passes(Topic.IMAGINATION)
    return e.failing_readers > 1 and e.convicts(*READERS) and not heads_alone


def _head_mended(e: Evidence) -> bool:
    """If imagination fails too, the encoder may be behind both, unless a decoder clears it."""
    separated = not e.shows(Topic.IMAGINATION) or e.passes(Topic.DECODER) or not e.has_encoder
    return e.mends(OBJECTIVE) and e.defect_beside_gain(*HEADS, Topic.PROMISE) and separated


def _chooses_better(e: Evidence) -> bool:
    """The planner's own defect, mended. Searching less does not count, since it also hides the model's errors."""
    model_is_worse = e.shows(*HEADS, Topic.PROMISE) or e.shows(Topic.IMAGINATION, least=Strength.DECISIVE)
    return e.mends(PLANNER) and e.shows(Topic.CHOICE) and not (e.gain.shrinks_search or model_is_worse)


def _imagination_fails(e: Evidence) -> bool:
    if not e.encoder_works:
        return False
    if e.mends(DYNAMICS):
        return e.defect_beside_gain(Topic.IMAGINATION, Topic.RANKING)
    return e.convicts(Topic.IMAGINATION) and not (e.failing_readers and not e.mends(PLANNER))


def _encoder_untested(e: Evidence) -> bool:
    if e.mends(DYNAMICS):
        return e.defect_beside_gain(Topic.IMAGINATION)
    if e.mends(PERCEPTION, UNSEPARATED) and e.convicts(*HEADS) and not e.encoder_works:
        return True  # the repair that won the race changes what the failing head reads
    misled = (
        e.has_encoder
        and e.shows(Topic.INPUTS, least=Strength.NONE)
        and not (e.passes(Topic.DECODER) or e.mends(OBJECTIVE))
    )
    return e.convicts(Topic.IMAGINATION) or (e.convicts(*HEADS) and (e.shows(Topic.IMAGINATION) or misled))


def _value_misleads(e: Evidence) -> bool:
    return e.gain.looks_further and e.shows(Topic.PROMISE, Topic.VALUE)


def _exploited(e: Evidence) -> bool:
    return e.gain.shrinks_search and e.gain.large and e.hints(Topic.RANKING) and e.encoder_works


def _chooses_badly(e: Evidence) -> bool:
    return e.convicts(*CHOOSING) or (e.mends(PLANNER) and e.defect_beside_gain(Topic.CHOICE, Topic.SETTING))


def _held_back(e: Evidence) -> bool:
    """Any agent gains a little from more search. One that loses most of what its model can earn is not sound."""
    return e.mends(PLANNER) and e.gain.most and not e.gain.shrinks_search


def _far_better(e: Evidence) -> bool:
    """Nor is one that loses most of what a change to its model can earn, although no check says why."""
    return e.gain.most and not e.mends(PLANNER) and not e.shows(Topic.HARM)


RULES = (
    Rule(Reason.BAD_DATA, DATA, _bad_data, (Topic.DATA,)),
    # Edits. A cause has no equal in another part.
    Rule(Reason.EQUAL_FIXES, UNSEPARATED, lambda e: e.gain.supported and e.gain.rival is Rival.AS_SIMPLE),
    Rule(Reason.RESTORED, None, _restored),
    Rule(Reason.SEEN, None, lambda e: e.gain.seen, (Topic.FACT, Topic.CONDUCT), _OF_CHOOSING),
    Rule(Reason.EDIT_FITS, None, _edit_fits),
    # A stand-in for an encoder that has collapsed, or for a part that returns NaN.
    Rule(Reason.FACT, PERCEPTION, lambda e: e.mends(*Component) and e.has_fact(PERCEPTION), (Topic.FACT,)),
    Rule(Reason.FACT, None, lambda e: e.mends(*Component) and e.has_fact(e.gain.part), (Topic.FACT,)),
    Rule(Reason.MISCONDUCT, PLANNER, _misconduct, (Topic.CONDUCT,), _OF_CHOOSING),
    Rule(Reason.CHOOSES_BADLY, PLANNER, _planner_is_the_main_loss, CHOOSING, _OF_CHOOSING),
    # A mistake that was seen in a function is that function's, whatever the encoder does.
    Rule(Reason.HEAD_FAILS, OBJECTIVE, lambda e: e.harmful_mistake(OBJECTIVE), HEADS),
    Rule(
        Reason.IMAGINATION_FAILS, DYNAMICS, lambda e: e.harmful_mistake(DYNAMICS), (Topic.IMAGINATION,), _OF_IMAGINATION
    ),
    # Everything else reads the encoder, so it comes first. A refit downstream also makes up for it.
    Rule(Reason.INPUTS_MEND, PERCEPTION, _inputs_mend, (Topic.LATENT, *READERS, Topic.IMAGINATION)),
    Rule(Reason.NARROW_DATA, DATA, lambda e: e.shows(Topic.COVERAGE), (Topic.COVERAGE,)),
    Rule(Reason.LATENT_LACKS, PERCEPTION, _latent_lacks, (Topic.LATENT,)),
    Rule(Reason.READERS_FAIL, PERCEPTION, _readers_fail, READERS),
    Rule(Reason.STILL_AT_FLOOR, UNSEPARATED, _still_at_floor, (Topic.LATENT, *READERS, Topic.IMAGINATION)),
    # The heads and the dynamics, each only where the other evidence separates it from the encoder.
    Rule(Reason.HEAD_FAILS, OBJECTIVE, _head_mended, (*HEADS, Topic.PROMISE), _OF_A_HEAD),
    Rule(Reason.CHOOSES_BADLY, PLANNER, _chooses_better, CHOOSING, _OF_CHOOSING),
    Rule(Reason.IMAGINATION_FAILS, DYNAMICS, _imagination_fails, (Topic.IMAGINATION, Topic.RANKING), _OF_IMAGINATION),
    Rule(Reason.ENCODER_UNTESTED, UNSEPARATED, _encoder_untested, (Topic.IMAGINATION, *HEADS)),
    Rule(Reason.HEAD_FAILS, OBJECTIVE, lambda e: e.convicts(*HEADS), HEADS, _OF_A_HEAD),
    # A planner's setting can also help by hiding a fault of the model.
    Rule(Reason.VALUE_MISLEADS, OBJECTIVE, _value_misleads, (Topic.PROMISE, Topic.VALUE), _OF_A_HEAD),
    Rule(Reason.EXPLOITED, DYNAMICS, _exploited, (Topic.IMAGINATION, Topic.RANKING), _OF_IMAGINATION),
    Rule(Reason.CHOOSES_BADLY, PLANNER, _chooses_badly, (*CHOOSING, Topic.SETTING), _OF_CHOOSING),
    Rule(Reason.SHORT_SIGHTED, UNSEPARATED, lambda e: _held_back(e) and e.gain.looks_further, (), _OF_CHOOSING),
    Rule(Reason.HELD_BACK, PLANNER, _held_back, (), _OF_CHOOSING),
    Rule(Reason.DECODER_FAILS, PERCEPTION, lambda e: e.convicts(Topic.DECODER), (Topic.DECODER,), HARMS),
    Rule(Reason.UNACCOUNTED, UNSEPARATED, _far_better),
    Rule(Reason.HARM_ONLY, UNSEPARATED, lambda e: e.shows(Topic.HARM), (Topic.HARM,)),
)


def ruling(evidence: Evidence) -> Rule | None:
    """None if nothing is to blame. A gain is then an improvement."""
    return next((rule for rule in RULES if rule.applies(evidence)), None)
