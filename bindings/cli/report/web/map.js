// The address map: blocks in address order, wrapped into lines, omitting gaps between ranges.

// In the order of `cell.bytes`. Allocated blocks use the color of their group.
const STATES = [
  { name: "allocated" },
  { name: "cached", color: "var(--cached)" },
  { name: "pending (freed, still in use)", color: "var(--pending)" },
  { name: "remapped to another address (uses no memory)", color: "var(--remapped)" },
];
const GROUPINGS = ["stream", "client", "stack", "size", "kind", "module"];

function describeCell(cell, names) {
  const [stream, client, stack] = (cell.names ?? []).map((index) => names[index]);
  const isMerged = cell.blocks > 1;
  return [
    `${isMerged ? `${formatPlural(cell.blocks, "small block")} from` : "Block at"} ${cell.address}`,
    ...cell.bytes.map((bytes, state) => bytes > 0 && `${formatSize(bytes)} ${STATES[state].name}`),
    stream && (isMerged ? `The largest is on ${stream}` : `On ${stream}`),
    client,
    stack,
  ];
}

function renderAddressMap({ cells, names }, grouping) {
  const [width, left, lines, pitch, thickness] = [1040, 104, 10, 21, 18];
  const minLineBytes = sum(cells.map((cell) => sum(cell.bytes))) / lines;
  const granularity = Math.max(2 ** Math.floor(Math.log2(minLineBytes / 32)), 1);
  const bytesPerLine = Math.ceil(minLineBytes / granularity) * granularity;
  const scale = (width - left) / bytesPerLine;
  const cellByRect = new Map();
  const [blocks, labels] = [[], []];
  let [line, used] = [-1, bytesPerLine];

  for (const cell of cells) {
    let offset = 0;
    cell.bytes.forEach((bytes, state) => {
      const color = STATES[state].color ?? getRankColor(cell.ranks?.[GROUPINGS.indexOf(grouping)]);
      while (bytes > 0) {
        if (used >= bytesPerLine && line < lines - 1) {
          [line, used] = [line + 1, 0];
          labels.push(svg("text", { class: "address", x: 0, y: line * pitch + 13 },
            `0x${(BigInt(cell.address) + BigInt(offset)).toString(16)}`));
        }
        const [x, y] = [left + used * scale, line * pitch];
        if (cell.starts_range && offset === 0) {
          labels.push(svg("line", { class: "range", x1: x, x2: x, y1: y, y2: y + thickness }));
        }
        const fits = line === lines - 1 || bytes < bytesPerLine - used;
        const rectBytes = fits ? bytes : bytesPerLine - used;
        const hasBorder = cell.blocks === 1 && rectBytes * scale > 3;
        blocks.push(svg("rect", { x, y, width: rectBytes * scale, height: thickness, fill: color,
          class: hasBorder ? "bordered" : "" }));
        cellByRect.set(blocks.at(-1), cell);
        [used, bytes, offset] = [fits ? used + rectBytes : bytesPerLine, bytes - rectBytes, offset + rectBytes];
      }
    });
  }
  const node = svg("svg", { class: "map", viewBox: `0 0 ${width} ${lines * pitch}`, role: "img",
    "aria-label": "Blocks in address order" }, blocks, labels);
  attachTooltip(node, ({ target }) => cellByRect.has(target) && describeCell(cellByRect.get(target), names));
  return [node, renderNote(`Each line spans ${formatSize(bytesPerLine)}. A tick marks the start of an address range.`)];
}

function renderMapLegend(map, holders, grouping) {
  const column = GROUPINGS.indexOf(grouping);
  const colors = new Set(
    map.cells.filter(({ ranks }) => ranks).map(({ ranks }) => getRankColor(ranks[column])));
  const groupEntries = [
    ...holders[grouping].largest.slice(0, COLOR_COUNT)
      .map((group, rank) => ({ name: group.label, color: getRankColor(rank) })),
    { name: "other allocated blocks", color: getRankColor(-1) },
  ];
  return renderLegend([
    ...groupEntries.filter(({ color }) => colors.has(color)),
    ...STATES.filter((_, state) => state > 0 && map.cells.some((cell) => cell.bytes[state] > 0)),
  ]);
}
