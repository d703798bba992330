// For test_site.py: everything on the page that does not fit, in words.

const found = [];
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const box = (element) => element.getBoundingClientRect();
const overflows = (element) => element.scrollWidth > element.clientWidth + 1;
const column = box(document.querySelector("main"));

if (overflows(document.documentElement)) found.push("the page is wider than the window");

for (const holder of all(".plotly-figure")) {
  const name = `the figure "${holder.querySelector("b").textContent}"`;
  const frame = box(holder.querySelector(".main-svg"));
  if (frame.left < column.left - 1 || frame.right > column.right + 1) found.push(`${name} is cut off`);
  if (all(".nsewdrag", holder).some((panel) => box(panel).width < 100)) found.push(`${name} has a squeezed panel`);
  const texts = all(".main-svg text", holder).filter((text) => box(text).width);
  const boxes = texts.map(box);
  boxes.forEach((one, index) => {
    const words = `"${texts[index].textContent}"`;
    const outside = Math.max(frame.left - one.left, one.right - frame.right, frame.top - one.top, one.bottom - frame.bottom);
    if (outside > 2) found.push(`${name}: ${words} is cut off`);
    if (texts[index].closest(".textpoint")) return; // labels of points may stand as close as the points do
    const across = (other) => Math.min(one.right, other.right) - Math.max(one.left, other.left);
    const down = (other) => Math.min(one.bottom, other.bottom) - Math.max(one.top, other.top);
    // A line's box is a few pixels taller than its letters.
    const other = boxes.slice(0, index).findIndex((each) => Math.min(across(each), down(each)) > 3);
    if (other >= 0) found.push(`${name}: ${words} overlaps "${texts[other].textContent}"`);
  });
}

for (const block of all("main pre.bash, main pre.console")) {
  const name = `the command "${block.textContent.slice(0, 50)}"`;
  const reach = Math.max(...all("code, span", block).map((each) => box(each).right));
  if (overflows(block) || reach > column.right + 1) found.push(`${name} runs off its box`);
  const button = block.closest(".code-copy-outer-scaffold, div.sourceCode:has(button)")?.querySelector(".code-copy-button");
  if (!button?.checkVisibility()) found.push(`${name} has no copy button`);
}

for (const table of all("main table")) {
  if (innerWidth < 600 && overflows(table)) found.push(`the table "${table.rows[0].innerText.trim()}" hides a column`);
}

return found;
