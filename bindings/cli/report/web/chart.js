// Charts of bytes over a trace's rows.

// Returns the smallest of 1, 2 and 5 times a power of ten that is at minStep `minStep`.
function roundStep(minStep) {
  const power = 10 ** Math.floor(Math.log10(Math.max(minStep, 1)));
  return [1, 2, 5, 10].map((factor) => factor * power).find((step) => step >= minStep);
}

// A series is {name, color, points}. The first is container as an area and the others as lines, with
// earlier lines on top. A mark is {row, text, isFailure}.
function renderChart(data, series, marks, height) {
  const [width, left, right, top, bottom] = [1040, 62, 1032, 20, height - 22];
  const maxBytes = Math.max(1, ...series.flatMap(({ points }) => points));
  const unit = getUnitIndex(maxBytes / 2);
  const step = roundStep(maxBytes / 1024 ** unit / 5);
  const ceiling = maxBytes * 1.04;
  const x = (row) => left + ((right - left) * Math.min(row, data.rows)) / data.rows;
  const y = (bytes) => bottom - ((bottom - top) * bytes) / ceiling;
  const parts = [];

  for (let level = 0; level * 1024 ** unit <= ceiling; level += step) {
    const gridY = y(level * 1024 ** unit);
    parts.push(svg("line", { class: "grid", x1: left, x2: right, y1: gridY, y2: gridY }),
      svg("text", { x: left - 8, y: gridY + 4, "text-anchor": "end" }, `${level} ${UNITS[unit]}`));
  }
  for (let row = 0; x(row) < right - 30; row += roundStep(data.rows / 8)) {
    parts.push(svg("text", { x: x(row), y: height - 5, "text-anchor": row ? "middle" : "start" },
      row ? formatCount(row) : "row 0"));
  }
  const [area, ...lines] = series;
  for (const { points, color } of [area, ...lines.reverse()].filter(({ points }) => points.length)) {
    const steps = points
      .map((bytes, i) => `V${y(bytes).toFixed(1)}H${x((i + 1) * data.rows_per_point).toFixed(1)}`)
      .join("");
    parts.push(points === area.points
      ? svg("path", { d: `M${left} ${bottom}${steps}V${bottom}Z`, fill: color, opacity: 0.45 })
      : svg("path", { d: `M${left} ${y(points[0])}${steps}`, fill: "none", stroke: color,
        "stroke-width": 1.8, "stroke-linejoin": "round" }));
  }
  for (const { row, text, isFailure } of marks) {
    const kind = isFailure ? "bad" : "";
    const anchor = x(row) > right - 90 ? "end" : x(row) < left + 90 ? "start" : "middle";
    parts.push(svg("line", { class: `mark ${kind}`, x1: x(row), x2: x(row), y1: top - 4, y2: bottom }),
      text && svg("text", { class: kind, x: x(row), y: 11, "text-anchor": anchor }, text));
  }

  const cursor = svg("line", { class: "cursor", y1: top, y2: bottom, visibility: "hidden" });
  const node = svg("svg", { class: "chart", viewBox: `0 0 ${width} ${height}`, role: "img",
    "aria-label": series.map(({ name }) => name).join(", ") }, parts, cursor);
  node.addEventListener("pointerleave", () => cursor.setAttribute("visibility", "hidden"));
  attachTooltip(node, (event) => {
    const box = node.getBoundingClientRect();
    const pointerX = ((event.clientX - box.left) * width) / box.width;
    if (pointerX < left || pointerX >= right) return null;
    populateNode(cursor, { x1: pointerX, x2: pointerX, visibility: "visible" }, []);
    const point = Math.floor((((pointerX - left) / (right - left)) * data.rows) / data.rows_per_point);
    return [`Row ${formatCount(point * data.rows_per_point + 1)}`,
      ...series.map(({ name, points }) => point < points.length && `${name}: ${formatSize(points[point])}`)];
  });
  return [renderLegend(series), node];
}

// Draws a tick at each nonzero point.
function renderTickStrip(data, points) {
  const ticks = points.map((runs, i) => (runs ? `M${(i + 0.5) * data.rows_per_point} 0v1` : ""));
  return svg("svg", { class: "ticks", viewBox: `0 0 ${data.rows} 1`, preserveAspectRatio: "none" },
    svg("path", { d: ticks.join(""), stroke: "var(--reserved)", "stroke-width": 1.5,
      "vector-effect": "non-scaling-stroke" }));
}
