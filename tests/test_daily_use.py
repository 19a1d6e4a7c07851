import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from agents import ROOT, Cart, cart, cart_step, established, pendulum, steering, verdicts
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import worldprobe as wp

DATA = wp.run_episodes(cart(Cart(noise=0.01)), 40, behaviour=wp.Random(), record=True).episodes


def changed(index, **parts):
    return replace(DATA, items=[replace(e, **parts) if i == index else e for i, e in enumerate(DATA)])


def test_inspect_is_quiet_on_sound_data():
    assert not established(wp.inspect(DATA))
    assert verdicts(wp.inspect(DATA))["alignment"] is wp.Verdict.RULED_OUT


@pytest.mark.parametrize(
    ("data", "check"),
    [
        (wp.Episodes([replace(e, actions=np.roll(e.actions, 1, 0)) for e in DATA]), "alignment"),
        (changed(3, times=np.r_[:10, 50:61] * 0.1), "gaps"),
        (changed(3, observations=np.where(np.eye(21, 2), np.nan, DATA[3].observations)), "not-finite"),
        (wp.Episodes([replace(e, observations=np.insert(e.observations, 1, 7, 1)) for e in DATA]), "dead-channels"),
        (
            wp.Episodes(
                [wp.Episode((np.arange(60) * 0.3 + i) % (2 * np.pi), np.sin(np.arange(59.0))) for i in range(3)]
            ),
            "angle-wraps",
        ),
        (wp.Episodes([replace(e, actions=e.actions.clip(-0.6, 0.6)) for e in DATA]), "saturation"),
        (DATA + [replace(DATA[5], name="again")], "duplicates"),  # noqa: RUF005
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_inspect_finds(data, check):
    assert established(wp.inspect(data)) == {check}


def test_inspect_prints_the_same_figures_however_the_file_was_saved(tmp_path, command):
    frame = pd.DataFrame(DATA[0].observations[:-1].round(4), columns=["x", "v"]).assign(
        u=DATA[0].actions.round(4), t=np.arange(20) / 4
    )
    frame.to_csv(tmp_path / "run.csv", index=False)
    (tmp_path / "other").mkdir()
    frame.rename(columns=lambda name: f" {name.upper()}").to_csv(
        tmp_path / "other/run.csv", sep=";", decimal=",", encoding="utf-8-sig"
    )
    for options in (["--observation", "x,v", "--action", "u", "--time", "t"], []):
        clean, other = (command("inspect", tmp_path / name, *options) for name in ("run.csv", "other/run.csv"))
        assert (clean.exit_code, clean.stdout) == (0, other.stdout)
        assert f"{frame.x.max():.4g}" in clean.stdout
        assert str(tmp_path) not in clean.stdout


def test_compare(tmp_path, command):
    (tmp_path / "two.py").write_text(
        "from agents import *\nold = cart()\nnew = cart(predict=lambda z, a: cart_step(z, -a))"
    )
    worse = command(
        "compare", f"{tmp_path}/two.py:old", f"{tmp_path}/two.py:new", "--fail-on-findings", "--out", tmp_path / "page"
    )
    assert wp.Report.load(tmp_path / "page").sections[0].charts
    assert worse.exit_code == 1
    assert "B is worse than A" in worse.stdout
    assert "B's one step error is higher" in worse.stdout
    assert "The reward error is the same" in worse.stdout
    same = wp.compare(cart(), cart())
    assert set(verdicts(same).values()) == {wp.Verdict.RULED_OUT}
    assert not same.worse


def test_compare_on_logs_alone():
    good, bad = (wp.Subject(wp.WorldModel(predict=step), episodes=DATA) for step in (cart_step, lambda z, a: z))
    assert wp.compare(good, bad).worse
    assert not wp.compare(bad, good).worse


def test_vitals_are_flat_scalars():
    frozen = wp.vitals(cart(predict=lambda z, a: z), DATA)
    assert {type(value) for value in frozen.values()} == {float}
    assert frozen["worldprobe/one_step_error"] == pytest.approx(1)
    assert frozen["worldprobe/action_response"] == 0
    assert wp.vitals(cart(), DATA)["worldprobe/rollout_error"] < 0.01
    assert wp.vitals(cart().model, DATA) == wp.vitals(cart(), DATA)


def test_the_one_line_assertion():
    wp.assert_healthy(wp.Subject(cart().model, episodes=DATA))
    with pytest.raises(AssertionError, match="wrong sign"):
        wp.assert_healthy(wp.Subject(cart(predict=lambda z, a: cart_step(z, -a)).model, episodes=DATA))


def ensemble(spread, disagree):
    def members(state, action):
        return cart_step(state, action)[:, None] + disagree(state)[:, None, None] * np.array([[-1.0], [1.0]])

    def predict(state, action, rng):
        return cart_step(state, action) + spread(state)[:, None] * rng.normal(size=state.shape)

    return cart(predict=predict, members=members)


def test_calibration_and_disagreement():
    def size(state):
        return 0.01 + 0.05 * np.abs(np.tanh(state[:, 1]))

    class Gusty(Cart):
        def step(self, state, action, noise):
            following, reward, ended = super().step(state, action, noise)
            return following + size(state)[:, None] * noise.normal(2), reward, ended

    data = wp.run_episodes(cart(Gusty()), 100, behaviour=wp.Random(), record=True).episodes
    right, wrong = (
        wp.uncertainty(ensemble(*pair), data) for pair in ((size, size), (lambda z: size(z) / 4, lambda z: 1 / size(z)))
    )
    assert [found.value for found in right.coverage.values()] == pytest.approx(list(right.coverage), abs=0.03)
    assert (established(right), established(wrong)) == ({"disagreement"}, {"calibration"})


def test_a_deployed_planner_with_luck_of_its_own():
    private = np.random.default_rng(0)

    def deployed(scale):
        def act(observation):
            plans, state, cost = private.uniform(-1, 1, (32, 5, 1)), np.tile(observation * scale, (32, 1)), 0
            for action in plans.swapaxes(0, 1):
                state = cart_step(state, action)
                cost -= cart().model.reward(None, action, state)
            return plans[cost.argmin(), 0]

        return replace(cart(planner=wp.RandomShooting(5, 32)), deployed=wp.Deployed(lambda: None, act))

    assert not established(wp.check_deployed(deployed([1, 1])))
    assert established(wp.check_deployed(deployed([1, 0.2]))) == {"deployed"}
    policy = steering(cart())
    exact = wp.check_deployed(
        replace(policy, deployed=wp.Deployed(lambda: None, lambda seen: policy.policy(seen[None])[0]))
    )
    assert (exact.between, exact.claims[0].verdict) == (0, wp.Verdict.RULED_OUT)


def test_compare_aligns_episode_lengths_and_refuses_other_clocks():
    aligned = wp.compare(cart(), replace(cart(), max_steps=10))
    assert not aligned.worse
    assert aligned.rows["return"][2].value == 0
    assert "both were run for 10" in str(aligned)
    with pytest.raises(wp.InputError, match=r"act every 0\.05 s and every 0\.1 s"):
        wp.compare(pendulum(), replace(pendulum(), action_repeat=2))
    timed = [replace(item, times=0.1 * np.arange(len(item) + 1)) for item in DATA]
    with pytest.raises(wp.InputError, match=r"every 0\.2 s and every 0\.1 s"):
        wp.compare(*(wp.Subject(wp.WorldModel(predict=cart_step, dt=dt), episodes=timed) for dt in (0.2, None)))


def test_the_manuals_vitals_reach_tensorboard(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/daily-use.md").read_text(), re.DOTALL)
    exec(blocks[0] + next(block for block in blocks if "SummaryWriter" in block), {})
    events = EventAccumulator("runs/agent").Reload().Scalars("worldprobe/latent_one_step_error")
    assert [event.step for event in events] == [0, 1000, 2000]
    assert events[0].value > events[-1].value
