// Any table sorts by a click on a heading. Cells are compared as the quantities that they spell.
const SCALES = { "µs": 1e-6, ms: 1e-3, min: 60, h: 3600, kB: 1e3, MB: 1e6, GB: 1e9, TB: 1e12, kJ: 1e3, MJ: 1e6, GJ: 1e9, TJ: 1e12 };
const byName = new Intl.Collator("en", { numeric: true }).compare;
// By a table's first heading, so that it outlasts the live page's updates.
const orders = new Map();

function amountIn(text) {
  const [, digits, unit] = /^[≥~ ]*(-?\d[\d,]*\.?\d*(?:e[-+]\d+)?) ?(\p{L}*)/u.exec(text) ?? [];
  return digits ? digits.replaceAll(",", "") * (Object.hasOwn(SCALES, unit) ? SCALES[unit] : 1) : NaN;
}

function sortTable(table) {
  const [head, ...rows] = table.rows, order = orders.get(head.cells[0].textContent);
  const column = [...head.cells].findIndex((cell) => cell.textContent === order?.heading);
  if (column < 0) return;
  for (const cell of head.cells) cell.removeAttribute("aria-sort");
  head.cells[column].setAttribute("aria-sort", order.sign > 0 ? "ascending" : "descending");
  const textOf = (row) => row.cells[column]?.textContent.trim() ?? "-";
  const isUnknown = (row) => textOf(row) === "-";
  const compare = isOfText(head.cells[column]) ? byName : (a, b) => amountIn(a) - amountIn(b) || byName(a, b);
  rows.sort((a, b) => isUnknown(a) - isUnknown(b) || order.sign * compare(textOf(a), textOf(b)));
  rows[0]?.parentNode.append(...rows);
}

function isOfText(heading) {
  return heading.matches(":first-child, .text");
}

function makeSortable(root) {
  for (const heading of root.querySelectorAll("th")) heading.tabIndex = 0;
  for (const table of root.querySelectorAll("table")) sortTable(table);
}

function chooseOrder(event) {
  if (!event.target.matches?.("th") || !["Enter", " ", undefined].includes(event.key)) return;
  event.preventDefault();
  const heading = event.target, table = heading.closest("table");
  const sign = { ascending: -1, descending: 1 }[heading.getAttribute("aria-sort")] ?? (isOfText(heading) ? 1 : -1);
  orders.set(table.rows[0].cells[0].textContent, { heading: heading.textContent, sign });
  sortTable(table);
}
addEventListener("click", chooseOrder);
addEventListener("keydown", chooseOrder);
makeSortable(document);
