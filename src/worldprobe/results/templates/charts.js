// Draws the charts that Python described. Choosers only pick which traces are shown.
const dark = matchMedia("(prefers-color-scheme: dark)");

function themed(layout, ink, grid, paper) {
  const axis = (given) => ({ ...structuredClone(given), title: given.title.text ? { ...given.title, font: { size: 13 }, standoff: 10 } : undefined, gridcolor: grid, zerolinecolor: ink });
  return {
    ...structuredClone(layout),
    xaxis: axis(layout.xaxis),
    yaxis: axis(layout.yaxis),
    font: { color: ink, family: "system-ui, sans-serif", size: 13 },
    paper_bgcolor: paper,
    plot_bgcolor: paper,
  };
}

// Plotly reads tags in a title.
function escaped(text) {
  return new Option(text).innerHTML;
}

// Plotly does not wrap an axis title. `text` is already escaped, and may hold line breaks.
function wrapTitle(text, maxWidth) {
  const context = document.createElement("canvas").getContext("2d");
  context.font = "13px system-ui, sans-serif";
  const lines = [];
  for (const word of text.split(/ |<br>/)) {
    if (lines.length && context.measureText(`${lines.at(-1)} ${word}`).width <= maxWidth) lines[lines.length - 1] += ` ${word}`;
    else lines.push(word);
  }
  return lines;
}

// Wraps the x axis title, adds height for its extra lines and extra legend rows, and hides cell labels that would overlap.
function fitTextToWidth(plot, layout) {
  const [lineHeight, legendRowHeight, minCellWidth] = [17, 30, 56];
  const [frame, area, legend] = [plot, plot.querySelector(".nsewdrag"), plot.querySelector(".legend .bg")].map((element) => element?.getBoundingClientRect());
  if (!area) return;
  if (plot.data[0]?.texttemplate && area.width / plot.data[0].x.length < minCellWidth) Plotly.restyle(plot, { texttemplate: "" });
  const center = area.left + area.width / 2;
  const lines = wrapTitle(layout.xaxis.title.text, 2 * Math.min(center - frame.left, frame.right - center) - 8);
  const extraHeight = lineHeight * (lines.length - 1) + Math.max(0, Math.round(legend?.height ?? 0) - legendRowHeight);
  if (extraHeight > 0) Plotly.relayout(plot, { "xaxis.title.text": lines.join("<br>"), height: layout.height + extraHeight });
}

// Each chooser offers only what exists for the choosers before it, in Python's order. Rankings are per channel, so it leads.
function updateChoosers(selects, views) {
  const isChannel = (select) => Number(select.name === "Channel");
  let available = views;
  for (const select of [...selects].sort((first, second) => isChannel(second) - isChannel(first))) {
    const index = selects.indexOf(select);
    const choices = [...new Set(available.map(({ view }) => view[index]))];
    if (choices.length !== select.length || choices.some((choice, position) => choice !== select.options[position].value)) {
      const choice = select.selectedIndex > 0 && choices.includes(select.value) ? select.value : choices[0];
      select.replaceChildren(...choices.map((value) => new Option(value, value)));
      select.value = choice;
    }
    available = available.filter(({ view }) => view[index] === select.value);
  }
  return available[0];
}

function setUp(figure) {
  const spec = JSON.parse(figure.querySelector("script").textContent);
  const plot = figure.querySelector(".plot");
  const selects = [...figure.querySelectorAll("select")];
  let drawnWidth = 0;

  function getChosenView() {
    const { view, layout } = updateChoosers(selects, spec.views);
    const traces = spec.data.filter((trace) => view.every((choice, index) => trace.meta[index] === choice));
    return { data: traces.map((trace) => ({ ...structuredClone(trace), visible: true })), layout: { ...spec.layout, ...layout } };
  }

  // The size is always explicit. With `responsive`, Plotly takes the container's height, which is 0 in normal flow.
  function draw() {
    drawnWidth = plot.clientWidth;
    if (!drawnWidth) return;
    const style = getComputedStyle(figure);
    const view = getChosenView();
    const layout = themed(view.layout, style.getPropertyValue("--ink"), style.getPropertyValue("--line"), "rgba(0,0,0,0)");
    Plotly.react(plot, view.data, { ...layout, width: drawnWidth, dragmode: false }, { displayModeBar: false });
    fitTextToWidth(plot, view.layout);
  }

  figure.querySelector(".export").addEventListener("click", () => {
    const heading = figure.querySelector("h3").textContent;
    const choices = selects.map((select) => select.value).filter(Boolean).join(", ");
    const view = getChosenView();
    const layout = themed(view.layout, "#000", "#ddd", "#fff");
    const room = 50;
    layout.title = { text: escaped(heading), subtitle: { text: escaped(choices) }, x: 0.01, y: 1, pad: { t: 8 }, yanchor: "top", font: { size: 15 } };
    layout.margin.t += room;
    const filename = `${heading} ${choices}`.trim().toLowerCase().replace(/[^a-z0-9]+/g, "-");
    Plotly.downloadImage({ data: view.data, layout }, { format: "svg", filename, width: 720, height: layout.height + room });
  });

  figure.addEventListener("change", draw);
  dark.addEventListener("change", draw);
  // After Back, the browser may put the choosers as they were, and sends no change event.
  addEventListener("pageshow", draw);
  // Drawing changes the observed height, so it waits for the next frame.
  new ResizeObserver(() => requestAnimationFrame(() => plot.clientWidth !== drawnWidth && draw())).observe(plot);
  draw();
}

document.querySelectorAll("figure.chart").forEach(setUp);
