"""Charts and tables agree with each other, and with the sentences that they illustrate."""

from dataclasses import replace

import numpy as np
import pytest
from agents import cart, cart_reward, cart_step

import worldprobe as wp
from worldprobe.evidence.case import Case
from worldprobe.repairs.error_comparison import compare_errors
from worldprobe.results.chart_views import open_on_named_channel, select_chart

LOGS = wp.collect(replace(cart(), planner=None), 40)


def predict_with_gain(state, action, parameters):
    return cart_step(state, parameters["gain"] * action)


def test_each_repair_s_chart_shows_the_error_that_its_finding_quotes():
    model = wp.WorldModel(predict=predict_with_gain, reward=lambda *step: -cart_reward(*step), parameters={"gain": 2.0})
    report = wp.diagnose(wp.Subject(model, episodes=LOGS), effort="quick", workers=1)
    assert {finding.component for finding in report.findings} == {"dynamics", "objective"}
    for finding in report.findings:
        without, repaired = finding.exhibit.chart.series
        assert 1 - repaired.y[0] / without.y[0] == pytest.approx(finding.claim.estimate.value, abs=1e-4)
        assert max(repaired.y) < 0.05
        assert finding.exhibit.chart.caption.endswith("The other repairs are applied in both.")
        assert ("reward" in without.x[0]) == (finding.component == "objective")
    table = next(section for section in report.sections if section.title == "Repair search").tables[1]
    assert {"predicting position", "predicting speed"} <= {row[0] for row in table.rows}
    assert all(after < 0.05 * before for _, before, after in table.rows)


def test_without_an_applied_edit_there_is_no_after_column():
    table = wp.find_repairs(wp.Subject(cart().model, episodes=LOGS)).section().tables[1]
    assert table.columns == ("measure", "error")


def test_a_parameter_that_only_the_encoder_reads_changes_the_error():
    model = wp.WorldModel(
        observe=lambda z, a, o, parameters: parameters["scale"] * o,
        predict=cart_step,
        decode=lambda z: z,
        parameters={"scale": 2.0},
    )
    case = Case.of(wp.Subject(model, episodes=LOGS), LOGS, 0.05, wp.Streams.of(0))
    rows = compare_errors(case, (), [wp.fixes.Parameters({"scale": 1.0})])
    assert len(rows) == 4
    assert all(row.before > 0.5 and row.after < 1e-6 for row in rows)


def test_charts_and_table_rank_runs_alike_in_each_channel():
    """The model predicts no change. Run "b" has the largest steps in channel 0, and run "c" in channel 1."""
    rng = np.random.default_rng(0)
    sizes = {"a": [1.0, 1.0], "b": [4.0, 2.0], "c": [2.0, 4.0]}
    logs = [
        wp.Episode(np.cumsum(size * rng.normal(size=(201, 2)), 0), rng.normal(size=(200, 1)), name=name)
        for name, size in sizes.items()
    ]
    section = wp.rollouts(wp.Subject(wp.WorldModel(predict=lambda z, a: z + 0.5), episodes=logs)).section()
    expected = {"observation[0]": ["b", "c", "a"], "observation[1]": ["c", "b", "a"]}
    for channel, ranking in expected.items():
        _, bars, trajectories = (open_on_named_channel(chart, channel) for chart in section.charts)
        assert list(bars.series[0].x) == ranking
        assert [series.view for series in trajectories.series[:6:2]] == [(name, channel) for name in ranking]
    (channel,) = section.charts[1].series[0].view
    table = next(table for table in section.tables if f"by episode, worst in {channel}" in table.title)
    assert [row[0] for row in table.rows] == expected[channel]


@pytest.mark.parametrize(
    ("check", "titles", "expected"),
    [
        ("prediction-by-run", ["Error by horizon", "Error by run"], "Error by run"),
        ("prediction", ["Error by horizon", "Error by run"], "Error by horizon"),
        ("value", ["Real reward", "Real value"], "Real value"),
        ("termination", ["Real reward", "Real value"], None),
    ],
)
def test_a_finding_never_shows_the_chart_of_another_claim(check, titles, expected):
    checks = ("prediction", "prediction-by-run", "reward", "value", "termination")
    claims = {name: wp.Claim(name, wp.Verdict.ESTABLISHED, "") for name in checks}
    charts = [wp.Chart(title, "line", "", "", [wp.Series("", [0], [0])]) for title in titles]
    chart = select_chart(wp.Section("", charts=charts, claims=list(claims.values())), claims[check])
    assert (chart and chart.title) == expected


def describe_failures(add_error):
    subject = cart(predict=lambda z, a: cart_step(z, a) + add_error(z)[:, None])
    return wp.failures(subject, episodes=LOGS).claims[0].summary


def test_a_rare_or_absent_error_is_not_called_spread():
    positions = np.sort(np.concatenate([episode.observations[:-1, 0] for episode in LOGS]))
    assert "100% of the error of predict is in" in describe_failures(lambda z: 1.0 * (z[:, 0] > positions[-5]))
    assert "where position >" in describe_failures(lambda z: 1.0 * (z[:, 0] > positions[-12]))
    assert "No one-step error" in describe_failures(lambda z: np.zeros(len(z)))
    assert "spread over states" in describe_failures(lambda z: np.ones(len(z)))
