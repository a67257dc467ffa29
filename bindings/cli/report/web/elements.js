// DOM helpers. Strings become text nodes only, so a name from a trace cannot inject markup.

function populateNode(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  for (const child of children.flat(Infinity)) if (child) node.append(child);
  return node;
}
const html = (tag, attributes, ...children) =>
  populateNode(document.createElement(tag), attributes, children);
// Taking the SVG namespace from the parser keeps URLs out of the page.
const SVG = document.querySelector("template").content.firstChild.namespaceURI;
const svg = (tag, attributes, ...children) =>
  populateNode(document.createElementNS(SVG, tag), attributes, children);

const UNITS = ["B", "KiB", "MiB", "GiB", "TiB"];
const getUnitIndex = (bytes) => Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), UNITS.length - 1);
function formatSize(bytes) {
  const unit = getUnitIndex(bytes);
  return `${(bytes / 1024 ** unit).toFixed(unit ? 2 : 0)} ${UNITS[unit]}`;
}
const formatCount = (number) => number.toLocaleString("en-US");
const formatPlural = (number, noun) => `${formatCount(number)} ${noun}${number === 1 ? "" : "s"}`;
const formatPercent = (part, whole) => `${((100 * part) / (whole || 1)).toFixed(1)}%`;
const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);

const COLOR_COUNT = 8;
const getRankColor = (rank) => (rank >= 0 && rank < COLOR_COUNT ? `var(--c${rank})` : "var(--other)");

const renderNote = (...children) => html("p", { class: "faint" }, children);
const renderBadge = (text) => html("span", { class: "badge" }, text);
const renderSwatch = (color) => html("i", { class: "swatch", style: `background:${color}` });
const renderLegend = (entries) =>
  html("div", { class: "legend" },
    entries.map(({ name, color }) => html("span", {}, renderSwatch(color), name)));
const renderBar = (part, whole, color) =>
  html("div", { class: "bar" },
    html("div", { style: `width:${formatPercent(part, Math.max(part, whole))};background:${color}` }));
const renderSection = (id, title, ...children) =>
  html("section", { id, class: id }, html("h2", {}, title), children);
const renderTable = (kind, titles, rows) =>
  html("table", { class: kind },
    html("tr", {}, titles.map((title) => html("th", {}, title))),
    rows.map((cells) => html("tr", {}, cells.map((cell) => html("td", {}, cell)))));

// `describe` returns the tooltip's lines for a pointer event, or a falsy value to hide it.
function attachTooltip(node, describe) {
  const tip = document.getElementById("tip");
  node.addEventListener("pointerleave", () => (tip.hidden = true));
  node.addEventListener("pointermove", (event) => {
    const lines = describe(event);
    tip.hidden = !lines;
    if (!lines) return;
    tip.textContent = lines.filter(Boolean).join("\n");
    const left = Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 24);
    const top = Math.min(event.clientY + 14, innerHeight - tip.offsetHeight - 8);
    tip.style.inset = `${top}px auto auto ${Math.max(left, 0)}px`;
  });
  return node;
}
