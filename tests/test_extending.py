"""Users' own checks and families of repairs."""

import itertools
from dataclasses import dataclass, replace

import numpy as np
import pytest
from agents import cart, cart_step

import worldprobe as wp

LOGS = wp.Subject(cart().model, episodes=wp.collect(cart(), 40))


def long_episodes(case):
    claim = wp.judged("length", "data", wp.stats.mean(case.data.lengths), 10, "steps", yes="Long.", no="", question="")
    return wp.Shown(wp.Section("Lengths", claims=[claim]))


def test_a_users_check_gives_a_finding_or_says_what_it_needs():
    check = wp.Check("length", long_episodes, question="episodes are long", component=wp.Component.DATA)
    report = wp.diagnose(LOGS, checks=[check])
    assert [(f.component, f.basis, f.summary) for f in report.findings] == [("data", "symptom", "Long.")]
    report = wp.diagnose(LOGS, checks=[replace(check, needs=[wp.Need.ENVIRONMENT])])
    assert not report.findings
    assert "It was not tested whether episodes are long. It needs Subject(env=...)" in " ".join(str(report).split())


@dataclass(frozen=True, repr=False)
class CubeRoot(wp.fixes.Fix):
    check = "cubed-action"
    component = wp.Component.DYNAMICS
    lossless = True

    def parts(self, model):
        return {"predict": lambda latent, action: model.predict(latent, -np.cbrt(action))}

    def words(self, names):
        return "The model cubes and negates its action.", "Undo that."


def test_a_users_repair_competes_and_can_state_the_cause(tmp_path):
    subject, family = cart(predict=lambda z, a: cart_step(z, -(a**3))), wp.Family("roots", lambda case: [CubeRoot()])
    report = wp.diagnose(subject, repairs=[family], effort="quick", workers=1, out=tmp_path)
    assert [(f.basis, f.summary) for f in report.findings] == [("cause", "The model cubes and negates its action.")]
    assert report.repair_code == "subject = CubeRoot().apply(subject)"
    with pytest.raises(wp.InputError, match="roots"):
        wp.replay(tmp_path, subject=subject)


def test_a_bare_function_is_refused_with_the_remedy():
    with pytest.raises(wp.InputError, match=r"wp\.Check\(name, function\)"):
        wp.diagnose(LOGS, checks=[long_episodes])


def test_a_claim_about_an_unknown_part_lists_the_parts():
    claim = wp.Claim("mine", wp.Verdict.ESTABLISHED, "Bad.", "encoder")
    with pytest.raises(wp.InputError, match="perception, dynamics"):
        wp.diagnose(LOGS, checks=[wp.Check("mine", lambda case: wp.Section("", claims=[claim]))])


def test_a_fix_may_hold_an_array():
    @dataclass(frozen=True, repr=False)
    class Scaled(CubeRoot):
        gains: np.ndarray

    assert Scaled(np.array([1.0, 2.0])).code == "subject = Scaled(gains=[1.0, 2.0]).apply(subject)"


@pytest.mark.parametrize("topic", wp.Topic)
def test_a_defect_of_any_topic_and_component_is_reported(topic):
    subject = replace(LOGS, episodes=LOGS.logs[:8])
    for component, is_mistake in itertools.product(["perception", "dynamics", "objective", None], [False, True]):
        section = wp.Section("", claims=[wp.Claim("custom", wp.Verdict.ESTABLISHED, "Defect.", component)])
        weights = {"custom": wp.Weight(topic, mistake=is_mistake)}
        check = wp.Check("custom", lambda case, section=section: section, weights=weights)
        report = wp.diagnose(subject, checks=[check], only="custom", workers=1)
        assert "Defect." in str(report) and len(report.findings) <= 1
        if is_mistake and topic is wp.Topic.REWARD and component == "dynamics":
            assert [(finding.component, finding.basis) for finding in report.findings] == [("dynamics", "cause")]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": "prediction"}, "Rename yours"),
        ({"measure": lambda case: None}, "returned a NoneType"),
        ({"weights": {"custom": wp.Topic.CHOICE}}, "wp.Weight"),
        ({"needs": wp.Need.LOGS}, "a list of wp.Need"),
    ],
)
def test_a_malformed_check_is_refused_with_the_remedy(arguments, message):
    with pytest.raises(wp.InputError, match=message):
        check = wp.Check(**{"name": "custom", "measure": long_episodes} | arguments)
        wp.diagnose(LOGS, checks=[check], only=check.name)


def test_a_family_that_proposes_no_list_of_fixes_is_refused():
    with pytest.raises(wp.InputError, match="'roots' proposed None"):
        wp.diagnose(LOGS, repairs=[wp.Family("roots", lambda case: None)], only="roots")
