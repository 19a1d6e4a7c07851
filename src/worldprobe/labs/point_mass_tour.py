"""The point-mass laboratory's results, in order, with a word on each."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

import worldprobe as wp
from worldprobe.labs.point_mass import MARGIN, PointMassLab, two_observations
from worldprobe.labs.point_mass_world import DT, STEPS, Dynamics, Encoder

_CONDITIONS = {
    "baseline": "the sound agent",
    "perception_fault": "a faulty encoder",
    "oracle_perception": "the true state in place of the encoder",
    "dynamics_fault": "faulty dynamics",
    "short_horizon": "a short horizon",
    "both_faults": "a faulty encoder and faulty dynamics",
    "dynamics_fault_oracle_perception": "faulty dynamics with the true state",
    "short_horizon_matched": "a short horizon with as many model calls",
    "interaction": "the interaction of the two faults",
}


def _retold(
    result: wp.Result, title: str, text: str, tables: Sequence[wp.Table], charts: Sequence[wp.Chart]
) -> wp.Section:
    """An instrument's claims gain the number of the experiment, to stand in one list."""
    number = title.split(".")[0]
    claims = [replace(claim, summary=f"Experiment {number}: {claim.summary}") for claim in result.claims]
    return wp.Section(title, text, tables, charts, claims)


def _titled(result: wp.Result, *titles: str) -> list[wp.Chart]:
    return [replace(chart, title=title) for chart, title in zip(result.section().charts, titles, strict=False)]


def _system(lab: PointMassLab) -> wp.Section:
    text = (
        "A mass slides along a line without friction. An agent must bring it to rest at position 0 by pushing it, with "
        f"an acceleration between -1 and 1, once every {DT} s for {STEPS} steps. Each step costs position² + "
        "0.1 velocity² + 0.01 push². The cost of a run is the sum, and on this page lower is always better.\n\n"
        "The agent sees only a noisy position. It has three parts, listed below. Its latent is what the encoder "
        "believes: two numbers, position and velocity. Everything is simple enough to be known exactly, so we can "
        "break one part on purpose and see which measurement notices.\n\n"
        "Experiments 1 to 4 look inside the agent. Experiments 5 and 6 run it, which is called the closed loop."
    )
    wrong = f"{lab.fault_dt:g} s in place of {DT} s"
    rows = [
        ("Encoder (perception)", "Estimates velocity from the last two positions", f"Divides by {wrong}"),
        ("Dynamics", "Predicts the next position and velocity from a push", f"Steps by {wrong}"),
        ("Planner", "Imagines 64 random plans of 10 steps, and starts the cheapest", "Looks only 3 steps ahead"),
    ]
    states = lab.logs[0].states
    series = [
        wp.Series(name, range(STEPS + 1), states[:, i]) for i, name in enumerate(("position (m)", "velocity (m/s)"))
    ]
    caption = f"One of the {len(lab.logs)} logged episodes that experiments 1 to 4 use."
    chart = wp.Chart("The mass under random pushes", "line", "step", "true state", series, caption=caption)
    return wp.Section(
        "The system", text, [wp.Table("The agent's parts", ("part", "what it does", "its fault"), rows)], [chart]
    )


def _probe(lab: PointMassLab) -> wp.Section:
    scores, data = lab.probe["velocity"], lab.logs[45:]
    rows = [(method, scores.score(method).value) for method in scores.losses]
    for name, encoder in (("the faulty encoder", Encoder(lab.fault_dt)), ("two raw observations", two_observations)):
        rows.append((name, lab.probe_of(encoder)["velocity"].score().value))
    later = data.frame_step > 0
    points = wp.Series("test frames", data.states[later, 1], wp.latents(lab.agent, data)[later, 1], role="main")
    caption = "The coordinate is the last interval's midpoint velocity, plus noise of deviation 0.071."
    chart = wp.Chart(
        "The velocity coordinate", "scatter", "true velocity (m/s)", "encoded (m/s)", [points], caption=caption
    )
    text = (
        "A probe is a line fitted from the latent to the true velocity, and scored on other episodes by R²: 1 is "
        "perfect, and 0 is no better than the mean. The other rows are controls, which make the same fit to something "
        "else. Velocity is easy to read, but just as easy from raw observations or from the faulty encoder, whose "
        "wrong scale the line undoes. So a good probe does not show that the encoder is right."
    )
    table = wp.Table(f"Reading velocity, with ridge penalty {scores.penalty:g}", ("from", "test R²"), rows)
    charts = [chart, *_titled(lab.probe, "The probe beside its controls")]
    return _retold(lab.probe, "1. Can velocity be read from the latent?", text, [table], charts)


def _nuisance(lab: PointMassLab) -> wp.Section:
    actions = lab.nuisance_sweep.response()
    row = (
        f"{lab.nuisance_probe.scores[0].score().value:.4f}",
        actions[0],
        np.std(actions - actions[0]) / (abs(actions.mean()) + 1e-12),
    )
    table = wp.Table(
        "A third coordinate, swept from 0 to 1", ("probe R²", "action at every value", "sensitivity"), [row], 6
    )
    text = (
        "Here the latent gets a third number, sin(5 × position), which the dynamics never reads. A probe finds it "
        "almost perfectly. We then set it to other values, called doses, and ask the planner again: the action does "
        "not move. To be readable is not to be used. The grey lines are controls: a sham edit that changes "
        "nothing, and an edit of the same size to the other two numbers, in a random direction."
    )
    charts = _titled(lab.nuisance_sweep, "The action, as the unused number is changed")
    return _retold(lab.nuisance_sweep, "2. Is what can be read also used?", text, [table], charts)


def _rollouts(lab: PointMassLab) -> wp.Section:
    results, methods = {dt: lab.rollouts(dt) for dt in (DT, lab.fault_dt)}, ("teacher-forced", "recursive")
    rows: list[Any] = [
        (dt, *(f"{result.error(m, 'mae')[-1, 0]:.4f}" for m in methods)) for dt, result in results.items()
    ]
    table = wp.Table("Mean absolute position error at step 30 (m)", ("model's dt", *methods), rows)
    text = (
        "The faulty dynamics predicts logged episodes in two ways. Teacher-forced, it starts each step from the true "
        "state. Recursive, it starts from its own last prediction, as it must when planning. The wrong time step "
        "looks mild one step at a time, and compounds when the model feeds on itself. The grey lines are simple "
        "baselines, such as predicting that nothing changes."
    )
    faulty = results[lab.fault_dt]
    charts = _titled(faulty, "Error of the faulty dynamics", "What the faulty dynamics imagines")
    return _retold(faulty, "3. Does the dynamics predict well?", text, [table], charts)


def _dose(lab: PointMassLab) -> wp.Section:
    text = (
        f"Two test episodes pass through the same position at step {lab.pair[0].frames[0]}, at different velocities. "
        "We move the first one's latent velocity towards the second's: dose 0 is its own, and dose 1 the other's. "
        "Unlike in experiment 2, the action moves, in jumps because the planner picks from a fixed set of plans. "
        "A random edit of the same size moves it too, so one pair of states cannot show that velocity is special."
    )
    charts = _titled(lab.dose, "The action, as the latent velocity is changed")
    return _retold(lab.dose, "4. Does the planner use velocity?", text, lab.dose.section().tables, charts)


def _difference(found: wp.Estimate | None) -> str | None:
    digits = 3 if found and found.units >= 1000 else 2
    return f"{found.value:+.{digits}f} [{found.low:+.{digits}f}, {found.high:+.{digits}f}]" if found else None


def _closed_loop(lab: PointMassLab) -> wp.Section:
    assert lab.horizon.matched is not None
    conditions, contrasts = lab.conditions | {"short_horizon_matched": lab.horizon.matched}, lab.contrasts()
    base = conditions["baseline"].returns
    rows: list[Any] = [
        (
            _CONDITIONS[name],
            f"{-runs.returns.mean():.2f}",
            _difference(contrasts.get(name)),
            f"{np.std(runs.returns - base):.2f}",
            round(runs.calls_per_decision),
        )
        for name, runs in conditions.items()
    ]
    additive = -conditions["both_faults"].returns.mean() - contrasts["interaction"].value
    rows.append(
        (
            f"interaction: both, less the additive {additive:.2f}",
            None,
            _difference(contrasts["interaction"]),
            None,
            None,
        )
    )
    header = (
        "condition",
        "mean cost",
        "difference from the sound agent, with 95% interval",
        "its deviation",
        "model calls per decision",
    )
    series = wp.Series.of("difference", [_CONDITIONS[name] for name in contrasts], contrasts.values(), role="main")
    chart = wp.Chart("What each change costs", "forest", "", "cost, less the sound agent's", [series], margin=MARGIN)
    claims = [
        wp.judged(
            name, None, found, MARGIN, "cost", two_sided=True,
            yes=f"Experiment 5: The cost {'rises' if found.value > 0 else 'falls'} with {_CONDITIONS[name]}.",
            no=f"Experiment 5: The cost changes by less than {MARGIN} with {_CONDITIONS[name]}.",
            question=f"the cost changes with {_CONDITIONS[name]}",
        )
        for name, found in lab.tested().items()
    ]  # fmt: skip
    limits = [claim for claim in lab.oracle.claims if claim.verdict is wp.Verdict.NOT_TESTED]
    text = (
        f"Each version of the agent makes the same {lab.episodes:,} runs, with the same starts and noise, so that a "
        "difference is owed to the change alone. An interval that holds zero decides nothing; more runs narrow it. "
        "No real agent can read the true state: that condition shows what perfect perception would be worth. The "
        "interaction is what both faults cost together, beyond the sum of what each costs alone."
    )
    table = wp.Table("Every condition", header, rows)
    charts = [chart, _interaction(lab)]
    return wp.Section("5. What does each fault cost?", text, [table], charts, [*claims, *limits])


def _interaction(lab: PointMassLab) -> wp.Chart:
    cost = {name: -runs.returns.mean() for name, runs in lab.conditions.items()}
    encoders, additive = ("sound encoder", "faulty encoder"), cost["both_faults"] - lab.contrasts()["interaction"].value
    series = [
        wp.Series("sound dynamics", encoders, [cost["baseline"], cost["perception_fault"]], role="main"),
        wp.Series("faulty dynamics", encoders, [cost["dynamics_fault"], cost["both_faults"]]),
        wp.Series("if the two costs added up", encoders, [cost["dynamics_fault"], additive], role="baseline"),
    ]
    return wp.Chart("Two faults together", "line", "", "mean cost", series)


def _repairs(lab: PointMassLab) -> wp.Section:
    faulty = lab.agent.with_parts(predict=Dynamics(lab.fault_dt))
    short = replace(lab.agent, planner=wp.RandomShooting(3, 64))
    both = faulty.with_parts(observe=Encoder(lab.fault_dt))
    rows = []
    for broken, part, costs, expected in (
        ("dynamics_fault", "true dynamics", lab.restored(faulty, dynamics=Dynamics(DT)), "baseline"),
        ("short_horizon", "horizon 10", lab.restored(short, planner=lab.agent.planner), "baseline"),
        ("both_faults", "true dynamics", lab.restored(both, dynamics=Dynamics(DT)), "perception_fault"),
    ):
        same = np.array_equal(costs, -lab.conditions[expected].returns[: len(costs)])
        result = f"{_CONDITIONS[expected]}, bit for bit" if same else f"not {_CONDITIONS[expected]}"
        rows.append((_CONDITIONS[broken], part, result))
    changes = {}
    for part, other in (("perception", "dynamics"), ("dynamics", "perception")):
        for when, given in (("first", []), ("second", [other])):
            gain = lab.repairs.effect(part, given=given)
            assert gain is not None
            changes[f"mending {part} {when}"] = gain.mapped(-1)
    series = wp.Series.of("change", list(changes), changes.values(), role="main")
    chart = wp.Chart("Mending an agent that has both faults", "forest", "", "change in cost", [series], margin=MARGIN)
    text = (
        "Putting the right part back gives the earlier runs again exactly, which shows that nothing else differed. "
        "With two faults, what a repair is worth depends on whether the other has been mended already. So a repair "
        "that gains little does not show that its part was sound."
    )
    tables = [
        wp.Table("Putting a part back", ("an agent with", "is given", "and then runs as"), rows),
        wp.Table("The order of repairs", ("repair", "change in cost"), list(changes.items())),
    ]
    return wp.Section("6. Does a repair undo the fault?", text, tables, [chart])


def tour(lab: PointMassLab) -> Iterator[wp.Section]:
    yield from (
        experiment(lab) for experiment in (_system, _probe, _nuisance, _rollouts, _dose, _closed_loop, _repairs)
    )
    not_run = {
        "the latent is a sufficient state": "Run wp.sufficiency.",
        "the probe is selective in Hewitt and Liang's sense": "That needs a class target.",
        "any of this holds beyond these episodes' distribution": "",
    }
    yield wp.Section("", claims=[wp.untested("scope", None, question, needs) for question, needs in not_run.items()])
