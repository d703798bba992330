// Fit any Plotly figure to a width: wrap its words, and put fewer panels in a row if they would be squeezed.
// Lengths are in pixels.

const PHONE = 480; // a figure narrower than this has one panel in a row
const NARROWEST_PANEL = 150;
const LINE = 17; // the height of a line of text
const TITLE = 100; // what a figure's own title took of its height, before it moved into the page

const ruler = document.createElement("canvas").getContext("2d");
const lines = (text) => (text ? String(text).split("<br>") : []);
const most = (numbers) => Math.max(0, ...numbers);
const sum = (numbers) => numbers.reduce((total, each) => total + each, 0);
const near = (one, other) => Math.abs(one - other) < 1e-3;

function measure(text, size = 13) {
  ruler.font = `${size}px system-ui, sans-serif`;
  return most(lines(text).map((line) => ruler.measureText(line.replace(/<[^>]*>/g, "")).width));
}

function wrap(text, width, size) {
  const fill = (done, word) => {
    const longer = `${done.at(-1)} ${word}`;
    return done.length && measure(longer, size) <= width ? done.with(-1, longer) : [...done, word];
  };
  return lines(text).flatMap((line) => line.split(/ (?![^<]*>)/).reduce(fill, [])).join("<br>");
}

/** The panels that have something in them, as rows. Each has its axes, its traces and the title over it. */
function findPanels(data, layout) {
  const axis = (id) => (layout[id.replace(/^./, "$&axis")] ??= {});
  const traces = Map.groupBy(data, (trace) => `${trace.xaxis ?? "x"} ${trace.yaxis ?? "y"}`);
  const panels = [...(data.length ? traces : [["x y", []]])].map(([key, traces]) => {
    const [x, y] = key.split(" ").map(axis);
    const [[left, right], [bottom, top]] = [x.domain ?? [0, 1], y.domain ?? [0, 1]];
    const isTitle = (note) => note.yref === "paper" && near(note.x, (left + right) / 2) && near(note.y, top);
    return { x, y, traces, left, right, bottom, top, title: layout.annotations?.find(isTitle) };
  });
  const inOrder = panels.filter(({ x, y }) => !x.overlaying && !y.overlaying).sort((a, b) => b.top - a.top || a.left - b.left);
  return [...Map.groupBy(inOrder, ({ top }) => top.toFixed(3)).values()];
}

/** The words along a panel's `x` or `y`. An axis of numbers has none. */
function labels(panel, side) {
  const values = panel.traces.flatMap((trace) => (Array.isArray(trace[side]) ? trace[side] : []));
  const isWord = (value) => panel[side].type === "category" || (typeof value === "string" && isNaN(value));
  return Array.isArray(panel[side].ticktext) ? panel[side].ticktext : [...new Set(values.filter(isWord))];
}

/** Wrap the labels of `y`, and return the width that they and its title take. */
function fitRowLabels(panel, width) {
  const own = labels(panel, "y");
  const wrapped = own.map((label) => wrap(label, width));
  if (Array.isArray(panel.y.ticktext)) panel.y.ticktext = wrapped;
  else if (own.length) panel.y.labelalias = Object.fromEntries(own.map((label, index) => [label, wrapped[index]]));
  panel.leastHeight = own.length * (most(wrapped.map((label) => lines(label).length)) * LINE + 5);
  return (own.length ? most(wrapped.map((label) => measure(label))) + 10 : 45) + (panel.y.title?.text ? 25 : 0);
}

/** Wrap or turn the labels of `x`, and return their height. */
function fitColumnLabels(panel, width) {
  const own = labels(panel, "x");
  const room = width / own.length - 3;
  // Categories that are numbers come packed, so Plotly is left to turn them.
  if (!own.length && panel.x.type === "category") return 2 * LINE;
  if (!own.length) panel.x.tickangle ??= 0;
  if (!own.length || panel.x.ticktext) return LINE;
  const wrapped = own.map((label) => wrap(label, room));
  const isTurned = wrapped.some((label) => measure(label) > room);
  panel.x.tickangle = isTurned ? -90 : 0;
  if (isTurned) return most(own.map((label) => measure(label)));
  panel.x.labelalias = Object.fromEntries(own.map((label, index) => [label, wrapped[index]]));
  return LINE * most(wrapped.map((label) => lines(label).length));
}

/** The width at which the numbers in a heat map's cells just fit, at a font size of 1. */
function cellsWidth(trace) {
  const rows = trace.type === "heatmap" && trace.texttemplate && Array.isArray(trace.text) ? trace.text : [];
  return most(rows.flatMap((row) => row.map((text) => row.length * (measure(text, 10) / 10 + 0.25))));
}

function fitHeatMap(trace, width) {
  if (!cellsWidth(trace)) return;
  const size = Math.min(trace.textfont?.size ?? 12, width / cellsWidth(trace));
  if (size < 7) delete trace.texttemplate; // too small to read; a tap still shows the number
  else trace.textfont = { ...trace.textfont, size };
}

/** Panels that shared their ticks and titles with a neighbour need their own once they are apart. */
function separate(rows, columns, layout) {
  for (const row of rows) {
    row.forEach((panel, column) => {
      const stack = rows.map((each) => each[column]).filter(Boolean);
      if (stack.some(({ x }) => x.matches) && stack.at(-1).x.showticklabels !== false) panel.x.showticklabels = true;
      panel.x.title ??= structuredClone(stack.at(-1).x.title);
      if (column % columns === 0 && row.some(({ y }) => y.matches)) {
        panel.y.showticklabels = row[0].y.showticklabels;
        panel.y.title ??= structuredClone(row[0].y.title);
      }
      if (!panel.title && stack[0].title) layout.annotations.push((panel.title = { ...stack[0].title }));
    });
  }
  return rows.flatMap((row) => [...Map.groupBy(row, (_, column) => Math.floor(column / columns)).values()]);
}

/** Set a row's horizontal domains in a plot area of `width`, and return the heights that it needs. */
function fitRow(row, width, gap, columns, height) {
  const shares = row.map(({ left, right }) => (row.length === columns ? right - left : 1));
  const total = row.length === columns ? sum(shares) : columns;
  let left = 0;
  const needs = row.map((panel, column) => {
    const own = ((width - gap * (columns - 1)) * shares[column]) / total;
    panel.x.domain = [left / width, Math.min(1, (left + own) / width)];
    left += own + gap;
    const inside = Math.max(height * (panel.top - panel.bottom), panel.leastHeight);
    if (panel.title) panel.title.text = wrap(panel.title.text, own + 10, panel.title.font?.size);
    if (panel.x.title?.text) panel.x.title.text = wrap(panel.x.title.text, own + 10);
    if (panel.y.title?.text) panel.y.title.text = wrap(panel.y.title.text, inside);
    panel.traces.forEach((trace) => fitHeatMap(trace, own));
    const ticks = panel.x.showticklabels === false || panel.x.visible === false ? 0 : fitColumnLabels(panel, own) + 8;
    return { above: lines(panel.title?.text).length * LINE + 12, inside, below: ticks + lines(panel.x.title?.text).length * 22 };
  });
  return Object.fromEntries(["above", "inside", "below"].map((part) => [part, most(needs.map((each) => each[part]))]));
}

/** Change a figure to suit `layout.width`, and return the height that its plot area should have. */
export function arrange(data, layout) {
  let rows = findPanels(data, layout);
  const panels = rows.flat();
  const sides = new Map(panels.map((panel) => [panel, fitRowLabels(panel, 0.35 * layout.width)]));
  const scales = [layout.coloraxis, ...data.filter((trace) => trace.type === "heatmap" && !trace.coloraxis)];
  const bars = scales.filter((scale) => scale && scale.showscale !== false);
  for (const scale of bars) scale.colorbar = { ...scale.colorbar, thickness: 10, title: { ...scale.colorbar?.title, side: "right" } };
  const width = layout.width - most(rows.map((row) => sides.get(row[0]))) - (bars.length ? 80 : 20);
  const later = rows.flatMap((row) => row.slice(1));
  const gap = most(later.map((panel) => (panel.y.showticklabels === false ? 28 : sides.get(panel) + 20)));

  // The rows split evenly, so that panels side by side still share their `y`.
  const drawn = most(rows.map((row) => row.length));
  const needed = most([NARROWEST_PANEL, ...data.map((trace) => 9 * cellsWidth(trace))]);
  const fits = (count) => drawn % count === 0 && layout.width > PHONE && count * (needed + gap) - gap <= width;
  let columns = drawn;
  while (columns > 1 && !fits(columns)) columns--;
  if (columns < drawn) rows = separate(rows, columns, layout);

  const height = ((layout.height ?? 450) - TITLE - 50) * (columns < drawn && rows.length > 2 ? 0.8 : 1);
  const needs = rows.map((row) => fitRow(row, width, gap, columns, height));
  const margin = { t: needs[0].above + 8, b: needs.at(-1).below + 8, r: 20 };
  const total = sum(needs.flatMap(Object.values)) - needs[0].above - needs.at(-1).below;
  let top = total + needs[0].above;
  rows.forEach((row, index) => {
    const { above, inside, below } = needs[index];
    for (const { x, y, title } of row) {
      y.domain = [Math.max(0, (top - above - inside) / total), Math.min(1, (top - above) / total)];
      if (title) Object.assign(title, { x: sum(x.domain) / 2, y: y.domain[1] });
    }
    top -= above + inside + below;
  });
  // Plotly lets a legend scroll once it takes a third of the figure.
  layout.legend = { ...layout.legend, maxheight: 1000 };
  Object.assign(layout, { margin, height: total + margin.t + margin.b });
  return total;
}
