// Renders the report's sections from the JSON that page.cc writes.

const data = JSON.parse(document.getElementById("data").textContent);
const { moment, metadata, holders } = data;
const millpondRun = data.runs[0];
const isSnapshot = metadata.format === "failure-snapshot";
const isLiveSnapshot = isSnapshot && !metadata.explanation;
const isEmulated = !isSnapshot || metadata.device_name === "Millpond emulator";
const renderSourceBadge = () => renderBadge(isEmulated ? "emulated" : "recorded");
const momentLabel = isLiveSnapshot ? "at the snapshot" : { peak: "at the peak", failure: "at the failure", "recorded-failure": "at the recorded failure" }[moment.kind];
const isRecorded = (grouping) => holders[grouping].largest.some(({ name }) => name);
const hasSeveralGroups = (grouping) => isRecorded(grouping) && holders[grouping].largest.length > 1;
const defaultGrouping = hasSeveralGroups("kind") && holders.kind.largest[0].name
  ? "kind"
  : ["stack", "client", "stream"].find(hasSeveralGroups) ?? "size";
const formatRatioToPeak = (bytes) => (bytes / (data.peak_live_bytes || 1)).toFixed(3);

const STAGE_DESCRIPTIONS = {
  "reuse finished blocks": "Reused freed blocks whose queued work had completed",
  grow: "Allocated memory from the driver",
  "borrow from other streams": "Reused another stream's blocks, after a cross-stream wait",
  defragment: "Remapped free pages to a contiguous address range",
  "release idle memory": "Released cached memory to the driver",
  "pressure callbacks": "Called the program's pressure callbacks",
  "wait for pending frees": "Blocked the host until queued work completed",
  "spend the headroom": "Allocated from the memory that the headroom option keeps free",
};

function renderHeading() {
  const kind = { trace: "Trace", "pytorch-snapshot": "PyTorch memory snapshot", "pytorch-profile": "PyTorch profile",
    "rmm-log": "RMM log" }[metadata.format];
  const facts = isSnapshot
    ? `${isLiveSnapshot ? "Snapshot of a running job" : "Out-of-memory snapshot"}, recorded on: ${metadata.device_name}`
    : `${kind} of ${formatPlural(data.rows, "row")} on ${formatPlural(data.streams, "stream")}, replayed on an ` +
      `emulated device of ${formatSize(data.capacity_bytes)}${data.options && ` with ${data.options}`}`;
  return html("header", {}, html("h1", {}, data.title), renderNote(facts));
}

function renderSummary() {
  const largest = holders[defaultGrouping].largest.find(({ name }) => name);
  return html("p", { class: "summary" },
    `A${momentLabel.slice(1)}, `, html("b", {}, formatSize(moment.live_bytes)),
    ` was allocated in ${formatPlural(moment.live_blocks, "block")}, and Millpond reserved ${formatSize(moment.held_bytes)}`,
    isEmulated ? " (emulated). " : ". ",
    largest && [`The largest ${holders[defaultGrouping].largest[0].name ? "" : "known "}group by ${defaultGrouping} is `,
      html("b", {}, html("bdi", {}, largest.label)),
      `, with ${formatPercent(largest.bytes, moment.live_bytes)}.`]);
}

function renderTiles() {
  const renderTile = (title, value, caption) =>
    html("div", { class: "tile" }, html("span", {}, title), html("b", {}, value), html("span", {}, caption));
  if (isSnapshot) {
    const { bytes } = metadata.failures[0] ?? {};
    return html("div", { class: "tiles" },
      !isLiveSnapshot && renderTile("Requested", bytes ? formatSize(bytes) : "unknown", bytes ? "allocation failed" : "by a library call"),
      renderTile("Allocated", formatSize(moment.live_bytes), formatPlural(moment.live_blocks, "block")),
      renderTile("Cached", formatSize(moment.cached_bytes), `and ${formatSize(moment.pending_bytes)} pending`),
      renderTile("Reserved", formatSize(moment.held_bytes), `${formatSize(metadata.peak_held_bytes)} at peak`));
  }
  const renderReservedTile = (title, bytes) => renderTile(title, formatSize(bytes), `${formatRatioToPeak(bytes)} times peak allocated`);
  const torch = data.runs.find(({ allocator, failure }) => allocator === "torch" && !failure);
  return html("div", { class: "tiles" },
    renderTile("Peak allocated", formatSize(data.peak_live_bytes), "sum of the requested sizes"),
    millpondRun.failure
      ? renderTile("Millpond, emulated", "did not fit", `at row ${formatCount(millpondRun.rows_done + 1)}`)
      : renderReservedTile("Millpond reserved, emulated", millpondRun.peak_held_bytes),
    metadata.peak_held_bytes > 0
      ? renderReservedTile("Reserved in the recorded run", metadata.peak_held_bytes)
      : torch && renderReservedTile("PyTorch reserved, emulated", torch.peak_held_bytes),
    renderTile("Millpond's driver calls, emulated", formatCount(millpondRun.memory_calls),
      `and ${formatPlural(millpondRun.stream_waits, "wait")} between streams`));
}

function renderFailure() {
  const explanation = isSnapshot ? metadata.explanation : millpondRun.failure;
  const last = !isSnapshot && metadata.failures.at(-1);
  if (!explanation && !last) return null;
  const replay = data.failed_request_replay;
  return renderSection("failure", "Out of memory",
    last && html("p", {}, `The recorded run failed to allocate ${formatSize(last.bytes)} after row ${formatCount(last.row)}`,
      metadata.failure_count > 1 ? `, the last of ${formatCount(metadata.failure_count)} failures.` : "."),
    replay && html("p", {}, `On an emulated device with the same ${formatSize(replay.capacity_bytes)} available, Millpond `,
      replay.served ? html("b", { class: "good" }, "serves that request") : html("b", { class: "bad" }, "also runs out of memory"), "."),
    explanation && html("pre", {}, explanation));
}

function renderOverflow() {
  const overflow = data.host_overflow;
  return overflow && renderSection("overflow", "Host overflow",
    overflow.recorded_allocations > 0 && html("p", {},
      `The recorded run served ${formatPlural(overflow.recorded_allocations, "request")}, ${formatSize(overflow.recorded_bytes)} in total, ` +
      `from host memory, first at row ${formatCount(overflow.first_recorded_row)}.`),
    overflow.replayed_allocations > 0 && html("p", {},
      `The emulated replay served ${formatPlural(overflow.replayed_allocations, "request")} from host memory, ` +
      `and reserved up to ${formatSize(overflow.replayed_peak_bytes)} of it.`),
    renderNote("Kernels access host memory about 60 times slower than device memory."));
}

const renderWarnings = () => data.warnings.length > 0 &&
  renderSection("warnings", "About this file",
    data.warnings.map((text) => html("p", {}, `${text[0].toUpperCase()}${text.slice(1)}.`)));

const makeAllocatedSeries = (color) => ({ name: "allocated", color, points: data.live });

function renderTimeline() {
  const series = [makeAllocatedSeries("var(--allocated)"),
    { name: "reserved by Millpond, emulated", color: "var(--reserved)", points: millpondRun.held }];
  if (metadata.held.length) {
    series.push({ name: "reserved in the recorded run", color: "var(--recorded)", points: metadata.held });
  }
  const marks = metadata.failures.map(({ row }) => ({ row, isFailure: true }));
  marks.push({ row: moment.rows_done, text: momentLabel.replace("at the ", ""), isFailure: moment.kind !== "peak" });
  return renderSection("timeline", "Allocated and reserved bytes over time", renderChart(data, series, marks, 250),
    renderNote(data.rows_per_point > 1 && `Each point is the maximum of ${formatCount(data.rows_per_point)} rows. `,
      metadata.early_rows > 0 &&
        `The first ${formatPlural(metadata.early_rows, "row")} represent blocks allocated before the recording began.`));
}

function renderAddressMaps() {
  const container = html("div", {});
  const render = (map, grouping) => map.cells.some(({ bytes }) => sum(bytes) > 0)
    ? [renderMapLegend(map, holders, grouping), renderAddressMap(map, grouping)]
    : renderNote("No memory was reserved.");
  const buttons = GROUPINGS.filter(isRecorded).map((grouping) => {
    const button = html("button", {}, grouping);
    button.addEventListener("click", () => setColorGrouping(grouping));
    return button;
  });
  function setColorGrouping(grouping) {
    for (const button of buttons) button.setAttribute("aria-pressed", button.textContent === grouping);
    container.replaceChildren(html("div", {}, render(data.map, grouping), metadata.map && [
      html("h3", {}, "The recorded run's address map, at the time of its snapshot", renderBadge("recorded")),
      render(metadata.map, grouping)]));
  }
  setColorGrouping(defaultGrouping);
  return renderSection("addresses", [`Millpond's address map ${momentLabel}`, renderSourceBadge()],
    buttons.length > 0 && html("div", { class: "choices faint" }, "Color by", buttons), container);
}

function renderGroupTable(grouping) {
  const { largest, rest } = holders[grouping];
  const title = html("h3", {}, `By ${grouping}`);
  if (!isRecorded(grouping)) return html("div", {}, title, renderNote(`No allocated block has a recorded ${grouping}.`));
  const row = (name, { bytes, blocks }, rank) =>
    [name, formatCount(blocks), formatSize(bytes), formatPercent(bytes, moment.live_bytes), renderBar(bytes, moment.live_bytes, getRankColor(rank))];
  const renderGroupName = (group) => grouping === "stack" && group.name
    ? html("details", {}, html("summary", {}, group.label), html("pre", {}, group.name))
    : grouping === "size" ? group.label.replace("blocks of ", "") : group.label;
  const rows = largest.map((group, rank) => row(renderGroupName(group), group, rank));
  const render = (shown) => {
    const hidden = [...largest.slice(shown), rest];
    const others = hidden.length - 1 + rest.count;
    const total = { bytes: sum(hidden.map(({ bytes }) => bytes)), blocks: sum(hidden.map(({ blocks }) => blocks)) };
    const more = shown < largest.length && html("button", {}, "more");
    const container = renderTable("holders", ["", "Blocks", "Allocated", "Share", ""],
      [...rows.slice(0, shown), ...(others ? [row([formatPlural(others, "other"), more], total, -1)] : [])]);
    if (more) more.addEventListener("click", () => container.replaceWith(render(largest.length)));
    return container;
  };
  return html("div", { id: `by-${grouping}` }, title, render(COLOR_COUNT),
    metadata.early_rows > 0 && largest.some(({ name }) => !name) &&
      renderNote(`Blocks allocated before the recording began have no ${grouping}.`));
}

const renderLargestGroups = () =>
  renderSection("largest", `Largest block groups ${momentLabel}`,
    isRecorded("kind") && html("div", { class: "columns" }, renderGroupTable("kind"), renderGroupTable("module")),
    isRecorded("stack") && renderGroupTable("stack"),
    html("div", { class: "columns" },
      html("div", {}, renderGroupTable("stream"), renderGroupTable("client"), !isRecorded("stack") && renderGroupTable("stack")),
      renderGroupTable("size")));

function renderStages() {
  const isTried = ({ name }) => metadata.stages_tried.includes(name);
  const isShown = (stage) => stage.count > 0 || isTried(stage);
  const unusedStages = data.slow_path_stages.filter((stage) => !isShown(stage)).map(({ name }) => name);
  const rows = data.slow_path_stages.filter(isShown).map((stage) => [
    [stage.name, html("div", { class: "faint" }, Object.hasOwn(STAGE_DESCRIPTIONS, stage.name) && STAGE_DESCRIPTIONS[stage.name])],
    formatCount(stage.count),
    ...(isSnapshot
      ? (isLiveSnapshot ? [] : [isTried(stage) ? "yes" : "no"])
      : [formatCount(stage.first_row + 1), formatCount(stage.last_row + 1), renderTickStrip(data, stage.runs)]),
  ]);
  return renderSection("stages", ["Slow path stages", renderSourceBadge()],
    renderNote("The stages that Millpond ran on cache misses."),
    renderTable("wide", ["", "Count", ...(isLiveSnapshot ? [] : isSnapshot ? ["Tried for this request"] : ["First row", "Last row", "When"])], rows),
    unusedStages.length > 0 && renderNote(`Never ran: ${unusedStages.join(", ")}.`));
}

function renderAllocators() {
  const getRunColor = (i) => (i ? getRankColor([0, 1, 3, 4, 5, 6, 7][i - 1]) : "var(--reserved)");
  const maxBytes = Math.max(...data.runs.map((run) => run.peak_held_bytes));
  const renderViolations = (run) => run.violations > 0 && html("div", { class: "bad" },
    run.ignores_streams ? "ignores streams, which is unsafe here" : formatPlural(run.violations, "violation"));
  const rows = data.runs.map((run, i) => [
    [renderSwatch(getRunColor(i)), run.allocator, renderViolations(run)],
    ...(run.failure
      ? [html("span", { class: "bad" }, "did not fit"), "", html("span", { class: "faint" }, `failed at row ${formatCount(run.rows_done + 1)}`)]
      : [formatSize(run.peak_held_bytes), formatRatioToPeak(run.peak_held_bytes), renderBar(run.peak_held_bytes, maxBytes, getRunColor(i))]),
    formatCount(run.memory_calls), formatCount(run.stream_waits), formatCount(run.host_syncs),
  ]);
  const series = data.runs.map((run, i) => ({ name: run.allocator, color: getRunColor(i), points: run.held }));
  return renderSection("allocators", ["The same trace under each allocator", renderSourceBadge()],
    renderTable("wide", ["", "Peak reserved", "Ratio to allocated", "", "Driver calls", "Stream waits", "Host waits"], rows),
    data.unavailable_allocators.map(({ allocator, reason }) => renderNote(`${allocator} was skipped because ${reason}.`)),
    html("h3", {}, "Reserved bytes over time"),
    renderChart(data, [makeAllocatedSeries("var(--other)"), ...series], [], 230));
}

document.title = `${data.title}: Millpond report`;
populateNode(document.querySelector("main"), {}, [
  renderHeading(), renderSummary(), renderTiles(), renderFailure(), renderOverflow(), renderWarnings(), !isSnapshot && renderTimeline(), renderAddressMaps(),
  renderLargestGroups(), renderStages(), !isSnapshot && renderAllocators(),
  html("footer", {}, `Millpond ${data.version}. `, isEmulated &&
    "Emulated statistics come from the real allocators running on an emulated CUDA driver, not from a GPU."),
]);
