"""Each evidence section and exhibit says which repairs were applied when it was measured."""

import numpy as np
from agents import cart, cart_reward, cart_step

import worldprobe as wp

LOGS = wp.collect(cart(), 40)


def predict_with_ripple(state, action):
    return cart_step(state, action) + 0.8 * np.sin(5 * state[:, 1:]) * [1, 0]


def test_a_finding_measured_after_a_repair_links_to_the_repaired_agent(tmp_path):
    model = wp.WorldModel(predict=predict_with_ripple, reward=lambda *step: -cart_reward(*step))
    wp.diagnose(wp.Subject(model, episodes=LOGS), effort="quick", workers=1).save(tmp_path)
    report = wp.Report.load(tmp_path)
    sections = {section.title: section for section in report.sections}
    for title in ("Prediction", "Objective", "Residuals"):
        assert sections[title].text.startswith("This shows the agent before repair.")
    repaired, unrepaired = report.findings
    assert repaired.exhibit.section == "Repair search"
    assert unrepaired.exhibit.section.endswith(", after repair round 1")
    label = "This shows the agent after this repair: Multiply the reward by -1."
    assert sections[unrepaired.exhibit.section].text.startswith(label)
    assert unrepaired.exhibit.chart.caption.endswith(label)


def test_without_a_repair_no_section_mentions_one():
    report = wp.diagnose(wp.Subject(cart().model, episodes=LOGS), effort="quick", only="prediction", workers=1)
    assert "Prediction" in [section.title for section in report.sections]
    assert not any("This shows the agent" in section.text for section in report.sections)
