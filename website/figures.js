// Figures are stored as JSON. One shared plotly.js draws them, and only pages that have a figure load it.

import { arrange } from "./panels.js";

async function draw(holder) {
  const plot = holder.querySelector("div");
  const width = holder.clientWidth;
  if (!width || width === plot.layout?.width) return;
  const { data, layout } = JSON.parse(holder.querySelector("script").textContent);
  // With `dragmode` off, a swipe scrolls the page.
  Object.assign(layout, { width, dragmode: false });
  const height = arrange(data, layout);
  await Plotly.newPlot(plot, data, layout, { displayModeBar: false });
  // Only now is it known how much of the height the legend and the ticks have taken.
  const missing = height - plot._fullLayout._size.h;
  if (Math.abs(missing) > 4) await Plotly.relayout(plot, { height: layout.height + missing });
}

const holders = document.querySelectorAll(".plotly-figure");
if (holders.length) {
  const script = Object.assign(document.createElement("script"), { src: new URL("plotly.min.js", import.meta.url) });
  await new Promise((onload) => document.head.append(Object.assign(script, { onload })));
  const observer = new ResizeObserver((changes) => changes.forEach(({ target }) => setTimeout(draw, 0, target)));
  holders.forEach((holder) => observer.observe(holder));
}
