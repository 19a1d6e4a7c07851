"""The table of blame, on evidence alone."""

import pytest

from worldprobe.checks.base import Sign, Strength, Topic
from worldprobe.diagnosis.blame import DATA, DYNAMICS, OBJECTIVE, PERCEPTION, PLANNER, UNSEPARATED, ruling
from worldprobe.diagnosis.grounds import Evidence, Gain, Rival

WORKING = [Topic.REWARD, Topic.LATENT]


def verdict(gain=None, signs=(), hints=(), passed=(), bar=Strength.SIGN):
    """The part that is named, and whether a cause is stated. None if nothing is blamed."""
    kinds = ((signs, Strength.SIGN), (hints, Strength.HINT), (passed, Strength.NONE))
    each = [(topic, strength) for topics, strength in kinds for topic in topics]
    found = [Sign(f"check {i}", topic, strength, None, not strength) for i, (topic, strength) in enumerate(each)]
    rule = ruling(Evidence(tuple(found), True, bar, gain or Gain()))
    return rule and (rule.part or gain.part, rule.states_cause)


def edit(part, **more):
    return Gain(part, **{"explains": True, "supported": True, "complete": True, "large": True} | more)


def test_a_cause_explains_everything_and_has_no_equal():
    assert verdict(edit(DYNAMICS)) == (DYNAMICS, True)
    assert verdict(edit(DYNAMICS, complete=False)) == (DYNAMICS, False)
    assert verdict(edit(DYNAMICS, rival=Rival.LESS_SIMPLE)) == (DYNAMICS, False)
    assert verdict(edit(DYNAMICS, rival=Rival.AS_SIMPLE)) == (UNSEPARATED, False)


@pytest.mark.parametrize("part", [PERCEPTION, DYNAMICS, OBJECTIVE, PLANNER, UNSEPARATED])
def test_a_gain_with_no_defect_blames_nobody(part):
    assert verdict(Gain(part, large=True), passed=[Topic.REWARD]) is None


def test_a_hint_counts_only_beside_a_large_gain():
    assert verdict(Gain(PLANNER, large=True), hints=[Topic.CHOICE]) == (PLANNER, False)
    assert verdict(Gain(PLANNER), hints=[Topic.CHOICE]) is None
    assert verdict(hints=[Topic.CHOICE]) is None


def test_a_sign_with_no_repair_needs_harm():
    assert verdict(signs=[Topic.REWARD]) == (OBJECTIVE, False)
    assert verdict(signs=[Topic.REWARD], bar=Strength.DECISIVE) is None


def test_a_refit_blames_the_dynamics_only_if_the_encoder_is_shown_to_work():
    refit = Gain(DYNAMICS, supported=True, large=True)
    assert verdict(refit, [Topic.IMAGINATION], passed=WORKING) == (DYNAMICS, False)
    assert verdict(refit, [Topic.IMAGINATION], passed=[Topic.REWARD]) == (UNSEPARATED, False)
    assert verdict(refit, [Topic.IMAGINATION]) == (UNSEPARATED, False)
    assert verdict(refit, [Topic.IMAGINATION, Topic.LATENT], passed=[Topic.REWARD]) == (PERCEPTION, False)


def test_heads_that_fail_together_point_to_their_encoder():
    assert verdict(signs=[Topic.REWARD, Topic.VALUE]) == (PERCEPTION, False)
    assert verdict(signs=[Topic.REWARD, Topic.VALUE], passed=[Topic.DECODER]) == (OBJECTIVE, False)


def test_a_longer_horizon_can_hide_a_value_head():
    longer = Gain(PLANNER, large=True, looks_further=True)
    assert verdict(longer, [Topic.PROMISE, Topic.CHOICE]) == (OBJECTIVE, False)
    assert verdict(longer, [Topic.CHOICE]) == (PLANNER, False)


def test_bad_data_is_the_root_of_a_bad_model():
    assert verdict(edit(DYNAMICS), [Topic.DATA]) == (DATA, False)
    assert verdict(edit(PERCEPTION), [Topic.DATA]) == (PERCEPTION, True)


def test_harm_alone_names_no_part():
    assert verdict(signs=[Topic.HARM]) == (UNSEPARATED, False)
    assert verdict(signs=[Topic.LETDOWN]) is None


def test_a_repair_elsewhere_does_not_convict_the_dynamics():
    planner, head = Gain(PLANNER, large=True), Gain(OBJECTIVE, supported=True, large=True)
    assert verdict(planner, [Topic.CHOICE, Topic.IMAGINATION], passed=WORKING) == (PLANNER, False)
    assert verdict(head, [Topic.REWARD, Topic.IMAGINATION], passed=[Topic.VALUE, Topic.LATENT]) == (UNSEPARATED, False)


def test_an_edit_to_a_head_does_not_cover_for_the_encoder():
    assert verdict(edit(OBJECTIVE), [Topic.LATENT, Topic.VALUE]) == (PERCEPTION, False)


def test_a_planner_that_gives_up_most_of_the_return_needs_no_other_defect():
    assert verdict(Gain(PLANNER, large=True, most=True)) == (PLANNER, False)
    assert verdict(Gain(PLANNER, large=True, most=True, looks_further=True)) == (UNSEPARATED, False)
    assert verdict(Gain(PLANNER, large=True, most=True, shrinks_search=True)) is None


def test_two_hints_about_the_latent_explain_a_refit_that_mends_no_prediction():
    assert verdict(Gain(DYNAMICS), hints=[Topic.LATENT] * 2, passed=[Topic.DECODER]) == (PERCEPTION, False)
    assert verdict(Gain(DYNAMICS), hints=[Topic.LATENT], passed=[Topic.DECODER]) is None


def test_a_better_simulator_blames_the_encoder_only_on_two_hints():
    simulator, bar = Gain(UNSEPARATED), Strength.DECISIVE
    assert verdict(simulator, hints=[Topic.LATENT] * 2, bar=bar) == (PERCEPTION, False)
    assert verdict(simulator, signs=[Topic.IMAGINATION], hints=[Topic.LATENT], bar=bar) is None


def test_heads_that_fail_beside_sound_dynamics_are_at_fault_themselves():
    refit, heads = Gain(OBJECTIVE, supported=True, large=True), [Topic.REWARD, Topic.VALUE]
    assert verdict(refit, signs=heads, passed=[Topic.IMAGINATION]) == (OBJECTIVE, False)
    assert verdict(refit, signs=heads) == (PERCEPTION, False)


def test_a_head_is_not_blamed_when_the_repair_changes_what_it_reads():
    whole, inputs = Gain(UNSEPARATED, large=True), Gain(PERCEPTION, large=True)
    assert verdict(whole, signs=[Topic.VALUE]) == (UNSEPARATED, False)
    assert verdict(whole, signs=[Topic.VALUE], passed=WORKING) == (OBJECTIVE, False)
    assert verdict(inputs, signs=[Topic.VALUE]) == (UNSEPARATED, False)
    revives = Gain(PERCEPTION, large=True, readers_after=frozenset([Topic.VALUE]))
    assert verdict(revives, signs=[Topic.VALUE]) == (PERCEPTION, False)


def test_a_repair_that_leaves_the_agent_at_the_floor_does_not_clear_an_encoder_in_doubt():
    for at_floor, part in ((True, UNSEPARATED), (False, DYNAMICS)):
        assert verdict(edit(DYNAMICS, at_floor=at_floor), hints=[Topic.LATENT])[0] is part
        refit, signs = Gain(DYNAMICS, large=True, at_floor=at_floor), [Topic.IMAGINATION, Topic.REWARD]
        assert verdict(refit, signs, passed=[Topic.VALUE, Topic.LATENT])[0] is part
    assert verdict(edit(DYNAMICS, at_floor=True)) == (DYNAMICS, True)
    assert verdict(Gain(UNSEPARATED, large=True), signs, passed=[Topic.VALUE, Topic.LATENT])[0] is UNSEPARATED


def test_an_edit_to_the_inputs_that_leaves_the_latent_in_doubt_is_no_cause():
    assert verdict(edit(PERCEPTION, sized=True, hints_after=frozenset([Topic.LATENT]))) == (PERCEPTION, False)
    assert verdict(edit(PERCEPTION, sized=True, hints_after=frozenset([Topic.CHOICE]))) == (PERCEPTION, True)
    assert verdict(edit(PERCEPTION, sized=False, hints_after=frozenset([Topic.LATENT]))) == (PERCEPTION, True)


def test_a_change_to_the_model_that_earns_most_of_the_lead_is_never_a_mere_improvement():
    assert verdict(Gain(PERCEPTION, large=True, most=True), passed=WORKING) == (UNSEPARATED, False)


def test_a_failing_head_is_not_blamed_if_an_edit_to_the_encoders_inputs_mends_it():
    assert verdict(signs=[Topic.REWARD], passed=[Topic.INPUTS]) == (UNSEPARATED, False)
    assert verdict(signs=[Topic.REWARD], passed=[Topic.INPUTS, Topic.DECODER]) == (OBJECTIVE, False)
