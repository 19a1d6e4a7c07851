"""The report page, in real headless Chromium."""

import json
import re
import shutil
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
from agents import cart, cart_step
from playwright.sync_api import expect, sync_playwright
from scenes import BROKEN

import worldprobe as wp

NAMES = ("</script><b>x", "[red]&amp;{{7*7}}\x1b[2J")


@pytest.fixture(scope="module")
def browser():
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet)


@pytest.fixture
def visit(browser):
    problems = []

    def open_page(file, **options):
        page = browser.new_page(**options)
        page.on(
            "console", lambda message: problems.append(message.text) if message.type in ("error", "warning") else None
        )
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on(
            "request", lambda r: None if r.url.startswith((file.as_uri(), "data:", "blob:")) else problems.append(r.url)
        )
        page.goto(file.as_uri())
        return page

    yield open_page
    assert problems == []


@pytest.fixture(scope="module")
def report():
    data = wp.collect(cart(), 40)
    logs = replace(
        data,
        items=[replace(e, name=f"{NAMES[i % 2]} {i}") for i, e in enumerate(data)],
        observation_names=NAMES,
        state_names=NAMES,
    )
    model = wp.WorldModel(observe=lambda z, a, o: o * [-1, 1], predict=cart_step, decode=lambda z: z)
    return wp.diagnose(wp.Subject(model, episodes=logs))


def test_the_chooser_opens_on_the_worst_and_redraws(visit, report, tmp_path):
    figure = visit(report.save(tmp_path)).locator("section figure", has_text="Imagined against real trajectories")
    chart = next(c for section in report.sections for c in section.charts if c.choosers == ("Episode", "Channel"))

    def drawn():
        return figure.locator(".plot").evaluate("plot => plot.data.map(trace => trace.y)")

    assert drawn() == [list(series.y) for series in chart.series[:2]]
    figure.get_by_label("Episode").focus()
    figure.page.keyboard.press("ArrowDown")
    figure.get_by_role("combobox", name="Channel").select_option(index=1)
    view = tuple(chooser.input_value() for chooser in figure.get_by_role("combobox").all())
    assert all(new != old for new, old in zip(view, chart.series[0].view, strict=True))
    assert drawn() == [list(series.y) for series in chart.series if series.view == view]


def test_names_stay_text(visit, report, tmp_path):
    page = visit(report.save(tmp_path))
    assert NAMES[0] in page.locator(".finding h2").first.text_content()
    assert page.locator("b").count() == 0
    labels = page.locator("section figure", has_text="What the latent lacks").locator("svg text").all_text_contents()
    assert any(NAMES[0] in label for label in labels)
    assert any("[red]&amp;{{7*7}}" in label for label in labels)
    terminal = str(report) + "".join(str(wp.Shown(section)) for section in report.sections)
    assert NAMES[0] in terminal
    assert "[red]&amp;{{7*7}}\\x1b[2J" in terminal
    assert "\x1b" not in terminal


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_a_phone_needs_no_sideways_scrolling(visit, report, tmp_path, scheme):
    page = visit(report.save(tmp_path), viewport={"width": 360, "height": 740}, color_scheme=scheme)
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert "at fault" in page.locator(".pipeline li", has_text="perception").text_content()


def get_chart_geometry(page):
    """Return each chart's size, and whether the chart and its x axis title are inside their containers."""
    return page.evaluate(
        """async () => {
            for (let frame = 0; frame < 3; frame++) await new Promise(requestAnimationFrame);
            const contains = (outer, inner) => inner.left >= outer.left - 1 && inner.right <= outer.right + 1
                && inner.top >= outer.top - 1 && inner.bottom <= outer.bottom + 1;
            return [...document.querySelectorAll(".plot")].map((plot) => {
                const [box, svg, title] = [plot, plot.querySelector("svg"), plot.querySelector(".xtitle")]
                    .map((element) => element.getBoundingClientRect());
                return {size: [svg.width, svg.height], fits: contains(box, svg) && contains(svg, title)};
            });
        }"""
    )


def build_chart_page(output_directory, *charts):
    return wp.Report.of(wp.Shown(wp.Section("Charts", charts=charts))).save(output_directory)


def test_charts_stay_in_their_containers_when_the_window_is_resized(visit, tmp_path):
    lines = [wp.Series(f"a long series name {index}", [1, 2], [index, 1]) for index in range(6)]
    label = "an axis title that is far too long to fit on one line of a phone"
    bars = wp.Chart("Bars", "bar", "", label, [wp.Series("value", ["a long category name", "b"], [1, 2])])
    page = visit(build_chart_page(tmp_path, wp.Chart("Lines", "line", label, "y", lines), bars))
    layouts = []
    for width, height in ((1100, 700), (360, 740), (740, 360), (1100, 700)):
        page.set_viewport_size({"width": width, "height": height})
        layouts.append(get_chart_geometry(page))
        assert all(chart["fits"] and 0.8 * width < chart["size"][0] < width for chart in layouts[-1])
    assert layouts[-1] == layouts[0]


def test_choosers_offer_only_views_that_exist_in_their_ranked_order(visit, tmp_path):
    views = [("a", "x"), ("b", "x"), ("c", "y"), ("a", "y")]
    series = [wp.Series("real", [0, 1], [0, index], view=view) for index, view in enumerate(views)]
    page = visit(build_chart_page(tmp_path, wp.Chart("Runs", "line", "step", "y", series, ("Episode", "Channel"))))
    episodes = page.locator("[name=Episode] option")
    expect(episodes).to_have_text(["a", "b"])
    page.locator("[name=Channel]").select_option("y")
    expect(episodes).to_have_text(["c", "a"])
    assert page.locator(".plot").evaluate("plot => plot.data.map(trace => trace.y)") == [[0, 2]]


def test_charts_export_as_svg(visit, report, tmp_path):
    page = visit(report.save(tmp_path))
    with page.expect_download() as download:
        page.locator("section figure", has_text="Error by horizon").get_by_role("button").click()
    words = "".join(ElementTree.parse(download.value.path()).getroot().itertext())
    assert "steps ahead" in words
    assert "Error by horizon" in words
    assert NAMES[0] in words


def go_away_and_back(page):
    page.goto("data:text/html,elsewhere")
    page.go_back()


def test_after_back_a_chart_shows_what_its_choosers_say(visit, report, tmp_path):
    page = visit(report.save(tmp_path))
    figure = page.locator("section figure", has_text="Error by horizon")
    figure.get_by_role("combobox").select_option(index=1)
    go_away_and_back(page)
    drawn = figure.locator(".plot").evaluate("plot => plot.data[0].meta[0]")
    assert drawn == figure.get_by_role("combobox").input_value()


def test_a_card_shows_its_evidence_links_to_more_and_copies_its_code(visit, report, tmp_path):
    page = visit(report.save(tmp_path), permissions=["clipboard-read"])
    card = page.locator(".finding").first
    assert card.locator(".plot").evaluate("plot => plot.data.map(trace => trace.name)") == [
        "without the repair",
        "with it",
    ]
    assert page.locator(card.get_by_role("link").get_attribute("href") + " h2").text_content() == "Repair search"
    card.get_by_role("button", name="Copy").first.click()
    assert page.evaluate("navigator.clipboard.readText()").strip() == report.findings[0].repair.code


def test_a_card_plays_real_beside_imagined_frames(visit, tmp_path):
    card = visit(wp.diagnose(BROKEN["fades"][0](), only="video").save(tmp_path)).locator(".finding")
    card.get_by_role("slider").fill("2")
    for name in ("real", "imagined"):
        in_strip = card.locator(f"img[alt^='{name}, step']").nth(2).get_attribute("src")
        assert card.get_by_alt_text(f"{name}, as played").get_attribute("src") == in_strip
    card.get_by_role("button", name="Play").click()
    expect(card.get_by_role("slider")).not_to_have_value("2")


def test_the_page_is_whole_sentences_with_levels_and_no_empty_section(visit, tmp_path):
    found = wp.diagnose(cart(predict=lambda z, a: cart_step(z, -a)), effort="quick")
    page = visit(found.add(wp.Shown(wp.Section("Nothing", "Intro.", [wp.Table("None", ["a"], [])]))).save(tmp_path))
    assert page.get_by_text("Nothing", exact=True).count() == 0
    for line in page.locator("main li").all_text_contents():
        assert not line.startswith("Whether")
        assert "interval at" in line or not re.search(r"\d \[-?\d", line)
    for table in page.locator(".scroll").all_text_contents():
        assert "Intervals are at" in table or not re.search(r"\d \[-?\d", table)
    race = page.locator("section figure", has_text="What the winner gains")
    drawn = race.locator(".plot").evaluate("plot => plot.layout.shapes[0].x1")
    assert drawn == found.findings[0].claim.margin
    assert f"the margin is {drawn:.2g}" in page.locator(".finding").text_content()


def test_worst_first_is_the_order_of_what_is_shown():
    logs = wp.collect(replace(cart(), max_steps=60), 6)
    section = wp.rollouts(wp.Subject(wp.WorldModel(predict=lambda z, a: 0.9 * z), episodes=logs)).section()
    bars = next(chart for chart in section.charts if chart.kind == "bar")
    columns = [list(series.y) for series in bars.series if series.name == "model"]
    for table in section.tables:
        if "error, in usual steps" in table.columns:
            columns.append([row[table.columns.index("error, in usual steps")] for row in table.rows])
    assert len(columns) == 5
    assert all(column == sorted(column, reverse=True) for column in columns)


def test_charts_open_on_the_finding_s_channel_under_the_environment_s_name():
    def predict(state, torque):
        angle = np.arctan2(state[:, 1], state[:, 0])
        speed = np.clip(state[:, 2] + 0.75 * np.sin(angle) + 0.15 * torque[:, 0], -8, 8)
        return np.stack([np.cos(angle + 0.05 * speed), np.sin(angle + 0.05 * speed), speed], axis=1)

    model = wp.WorldModel(observe=lambda z, a, seen: seen * [1, 1, 3], predict=predict, decode=lambda z: z / [1, 1, 3])
    found = wp.diagnose(wp.Subject(model, env="Pendulum-v1", max_steps=50), effort="quick")
    assert "observation[2] (angular velocity)" in found.findings[0].summary
    assert "angular" not in found.repair_code
    chart = next(chart for section in found.sections for chart in section.charts if chart.title == "Error by horizon")
    assert chart.series[0].view == ("observation[2] (angular velocity)",)
    assert ("observation[0] (cosine of angle)",) in {series.view for series in chart.series}


def test_the_workbench_and_its_tamper_switch(visit, command, tmp_path):
    command("lab", "readout", "--out", tmp_path)
    page = visit(tmp_path / "report.html")
    ablated, witness = page.locator(".panel:visible td:last-child .number"), page.locator(".witness:visible")
    for site, kind, numbers in (("U", "zero", "4 0 4"), ("C", "patch", "4.5 4.5 0"), ("C", "mean", "2.5 2.5 0")):
        page.get_by_label("Component").select_option(site)
        page.locator("[name=kind]").select_option(kind)
        expect(ablated).to_have_text(numbers.split())
    expect(witness).to_contain_text("passes")
    page.get_by_role("switch").press("Space")
    expect(ablated).to_have_text(["4.5", "0.5", "4"])
    expect(witness).to_contain_text("fails")
    expect(witness).to_have_css("border-left-color", "rgb(179, 38, 30)")
    go_away_and_back(page)
    expect(witness).to_contain_text("fails" if page.get_by_role("switch").is_checked() else "passes")
    page.get_by_role("switch").check()
    page.locator("[name=kind]").select_option("zero")
    expect(witness).to_have_count(0)
    expect(page.get_by_role("switch")).not_to_be_checked()


def test_the_workbench_draws_a_negative_number_left_of_zero(visit, tmp_path):
    bench = wp.Forward(lambda x: x.sum(1), np.array([[3.0, -1.0], [3.0, -2.0]]))
    page = visit(wp.Report.of(wp.ablate(bench, wp.Latent(units=0), "zero")).save(tmp_path))
    intact, ablated = (bar.bounding_box() for bar in page.locator("tfoot .track span").all())
    tracks = [track.bounding_box()["x"] for track in page.locator("tfoot .track").all()]
    assert ablated["x"] + ablated["width"] - tracks[1] == pytest.approx(intact["x"] - tracks[0], abs=1)


def test_the_point_mass_page_draws_every_figure(visit, command, tmp_path):
    command("lab", "point-mass", "--out", tmp_path)
    page = visit(tmp_path / "report.html")
    assert page.locator("figure").count() == page.locator("figure .main-svg:first-child").count() >= 9
    titles = page.locator("h2, figure h3").all_text_contents()
    assert titles[0] == "The system"
    assert len(titles) == len(set(titles))
    assert not re.search(r"\breturns?\b", page.locator("main").inner_text())


def test_decoded_frames_stand_beside_real_ones(visit, tmp_path):
    frames = np.random.default_rng(0).integers(255, size=(6, 9, 16, 16, 3), dtype=np.uint8)
    subject = wp.Subject(
        wp.WorldModel(predict=lambda z, a: z), episodes=[wp.Episode(f, np.zeros((8, 1))) for f in frames]
    )
    page = visit(wp.Report.of(wp.rollouts(subject)).save(tmp_path))
    assert page.get_by_alt_text("decoded, step").count() == page.get_by_alt_text("real, step").count() == 16
    assert page.locator("img").first.evaluate("image => image.naturalWidth") == 16


def test_a_stored_report_loads_and_renders_the_same(report, tmp_path):
    bench = wp.Forward(lambda x: x.sum(1), np.arange(120.0).reshape(10, 12))
    extended = report.add(wp.ablate(bench, wp.Latent(each=1)), wp.floors(cart(), 4))
    extended.save(tmp_path)
    loaded = wp.Report.load(tmp_path)
    assert json.loads(loaded.to_json()) == json.loads(extended.to_json())
    assert loaded.to_html() == extended.to_html()
    assert str(loaded) == str(extended)
    (tmp_path / "report.json").write_text(extended.to_json()[:500])
    with pytest.raises(wp.InputError, match="damaged"):
        wp.Report.load(tmp_path)


def test_the_page_does_not_grow_with_the_episodes():
    sizes = [
        len(wp.diagnose(wp.Subject(cart().model, episodes=wp.collect(cart(), n))).to_html().encode())
        for n in (40, 4000)
    ]
    assert sizes[1] < min(1.02 * sizes[0], 8e6)


def test_results_show_themselves_in_a_notebook(report, monkeypatch):
    from IPython import display

    shown = []
    monkeypatch.setattr(display, "display", lambda bundle, raw: shown.append(bundle))
    wp.floors(cart(), 4)._ipython_display_()
    assert "<table>" in shown[0]["text/html"]
    assert shown[1]["application/vnd.plotly.v1+json"]["data"]
    assert report._repr_html_().startswith("<iframe")
