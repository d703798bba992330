// On a phone, a table that would hide or squeeze a column shows each row as a block, with a label on each cell.

const PHONE = matchMedia("(max-width: 600px)");
const SENTENCE = 40; // characters

/** Give each cell the headings of its column. A data frame's cells may span rows and columns. */
function label(table) {
  const headings = [];
  const takenUntil = [];
  [...table.rows].forEach((row, index) => {
    let column = 0;
    for (const cell of row.cells) {
      while (takenUntil[column] > index) column++;
      if (row.parentNode !== table.tHead) cell.dataset.label = headings[column] ?? "";
      cell.classList.toggle("sentence", cell.textContent.length > SENTENCE);
      for (const end = column + cell.colSpan; column < end; column++) {
        takenUntil[column] = index + cell.rowSpan;
        if (row.parentNode === table.tHead) headings[column] = `${headings[column] ?? ""} ${cell.textContent}`.trim();
      }
    }
  });
}

function fit(table) {
  table.classList.remove("stacked");
  const isSqueezed = [...table.querySelectorAll("td.sentence")].some((cell) => cell.offsetWidth < 0.55 * table.clientWidth);
  table.classList.toggle("stacked", PHONE.matches && (isSqueezed || table.scrollWidth > table.clientWidth + 1));
}

const tables = document.querySelectorAll("main table");
const fitAll = () => tables.forEach(fit);
tables.forEach(label);
fitAll();
addEventListener("resize", fitAll);
addEventListener("toggle", fitAll, true); // a folded table has no width until it is opened
