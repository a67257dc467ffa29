"""millpond report, and its page as Chromium renders it."""

import gzip
import html
import json
import re
import shutil
import subprocess

import pytest
from programs import BUILD, ROOT, run
from torch_profiles import dump_profile, make_memory_event, make_scope
from torch_snapshots import block, dump, entry, frames, freed, oom, segment

MILLPOND = BUILD / "bin/millpond"
SAMPLES = ROOT / "tests/bench/samples"
MULTI_STREAM_TRACE = ROOT / "bench/traces/conv-server-8streams.csv"
MIB = 1 << 20
MILLPOND_ONLY = "--allocator=millpond"


def run_json(*arguments, status=0):
    process = subprocess.run(
        [MILLPOND, *map(str, arguments), "--json"], capture_output=True, check=False
    )
    assert process.returncode == status, process.stdout + process.stderr
    return json.loads(process.stdout)


@pytest.fixture
def page(tmp_path):
    return tmp_path / "page.html"


def render_page(page, script=""):
    """Returns the page's main element after its own scripts and then `script` have run."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        pytest.skip("Chromium is not installed")
    copy = page.with_name("browsed.html")
    copy.write_bytes(page.read_bytes().replace(b"</body>", f"<script>{script}</script>".encode()))
    arguments = ["--headless", "--no-sandbox", "--disable-gpu", "--enable-logging=stderr"]
    arguments += ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    arguments += [f"--user-data-dir={page.parent}/profile", "--dump-dom", copy.as_uri()]
    process = subprocess.run(
        [chromium, *arguments], capture_output=True, text=True, check=True, timeout=120
    )
    assert "CONSOLE" not in process.stderr
    main = re.search(r"</noscript>(.*)</main>", process.stdout, re.DOTALL)[1]
    assert not re.search(r"NaN|undefined|Infinity|\[object", main)
    return main


def extract_text(main, section=None):
    if section is not None:
        main = re.search(rf'<section id="{section}".*?</section>', main, re.DOTALL)[0]
    return html.unescape(" ".join(re.sub(r"<[^>]*>", " ", main).split()))


def test_report_matches_replay_for_every_allocator(page):
    report = run_json("report", MULTI_STREAM_TRACE, "-o", page)
    assert {"millpond", "cuda-malloc"} <= {item["allocator"] for item in report["results"]}
    assert "cuda-async" in report["unavailable"]
    assert run_json("replay", MULTI_STREAM_TRACE).items() <= report.items()
    assert report["moment"]["live_bytes"] == report["peak_live_bytes"]
    for item in report["holders"].values():
        total = sum(group["bytes"] for group in item["largest"]) + item["rest"]["bytes"]
        assert total == report["peak_live_bytes"]

    main = render_page(page)
    for item in report["results"]:
        row = f"{item['peak_held_bytes'] / 2**30:.2f} GiB"
        assert re.search(rf"{item['allocator']} [a-z, ]*{row}", extract_text(main, "allocators"))
    for stage in report["slow_path_stages"]:
        ran, _, never = extract_text(main, "stages").partition("Never ran")
        assert stage["name"] in (ran if stage["count"] else never)
    assert "reserved by Millpond, emulated" in extract_text(main, "timeline")
    assert main.count("<rect") >= len(report["holders"]["size"]["largest"])
    assert not re.search(r"https?:|\b(src|href)=|url\(|@import", page.read_text())


def test_out_of_memory_trace_shows_state_at_failure(page):
    report = run_json(
        "report", MULTI_STREAM_TRACE, "-o", page, "--capacity=8GiB", MILLPOND_ONLY, status=1
    )
    assert report["moment"]["kind"] == "failure"
    assert report["moment"]["rows_done"] == report["rows_done"]
    assert 0 < report["moment"]["live_bytes"] <= 8 << 30
    main = render_page(page)
    assert "Bound: device memory" in extract_text(main, "failure")
    assert "address map at the failure" in extract_text(main, "addresses")


@pytest.mark.parametrize("flag", ["--capacity=0", "--options=preallocate=100GiB"])
def test_failure_at_first_allocation_still_writes_page(page, flag):
    run_json("report", SAMPLES / "trace-v1.csv", "-o", page, flag, status=1)
    assert "No memory was reserved" in extract_text(render_page(page), "addresses")


def test_blocks_are_grouped_by_stream_client_and_stack(page):
    holders = run_json("report", SAMPLES / "trace-v2.csv", "-o", page, MILLPOND_ONLY)["holders"]
    found = {
        grouping: [(item["name"], item["bytes"]) for item in holders[grouping]["largest"]]
        for grouping in ("stream", "client", "stack")
    }
    assert found == {
        "stream": [("stream 0", 3000000), ("stream 1", 4096)],
        "client": [("trainer", 3000000), ('loader "a", first', 4096)],
        "stack": [("forward (model.py:12)\nmain (train.py:40)", 3000000), ("", 4096)],
    }


def test_address_map_shows_tooltip_on_hover(page):
    run_json("report", SAMPLES / "trace-v2.csv", "-o", page, MILLPOND_ONLY)
    main = render_page(
        page,
        """
        [...document.querySelectorAll("button")].find((b) => b.textContent === "client").click();
        const largest = document.querySelector('rect[fill="var(--c0)"]');
        largest.dispatchEvent(new PointerEvent("pointermove", { bubbles: true }));
        const tip = document.getElementById("tip");
        document.querySelector("footer").append("Tip: ", tip.textContent);
        """,
    )
    assert 'trainer loader "a", first' in extract_text(main, "addresses")
    assert re.search(
        r"Tip: Block at 0x\w+ 2.86 MiB allocated On stream 0 trainer", extract_text(main)
    )


def test_names_from_trace_are_escaped(tmp_path, page):
    names = ["</script><img src=x onerror=alert(1)>", "<!--<script>", "%DATA% &amp; ${x}", "\udcff"]
    trace = tmp_path / "<img src=y>.csv"
    rows = (f"alloc,{i},{MIB},0,{name},{name}\n" for i, name in enumerate(names))
    trace.write_text("op,id,bytes,stream,client,stack\n" + "".join(rows), errors="surrogateescape")
    run_json("report", trace, "-o", page, MILLPOND_ONLY)
    main = render_page(page)
    assert not re.search("<img|<script", main)
    assert trace.name in extract_text(main)
    for name in [*names[:-1], "\N{REPLACEMENT CHARACTER}"]:
        assert extract_text(main, "largest").count(name) == 3


@pytest.mark.parametrize(("requested_bytes", "is_served"), [(150 * MIB, True), (190 * MIB, False)])
def test_recorded_pytorch_failure_is_replayed_at_same_capacity(
    tmp_path, page, requested_bytes, is_served
):
    base, half = 0x7F0000000000, 100 * MIB
    stack = [
        {"name": "malloc", "filename": "??", "line": 0},
        {"name": "linear", "filename": "/env/site-packages/torch/nn/linear.py", "line": 3},
        *frames("attention"),
    ]
    history = [
        entry("alloc", base, half),
        entry("alloc", base + half, 40 * MIB, frames=stack, user_metadata="decoder"),
        *freed(base, half),
        oom(requested_bytes, device_free=20 * MIB),
    ]
    blocks = block(half, "inactive"), block(40 * MIB), block(60 * MIB, "inactive")
    (tmp_path / "oom.pickle").write_bytes(dump([segment(base, *blocks)], history))
    report = run_json("report", tmp_path / "oom.pickle", "-o", page, MILLPOND_ONLY)
    expected_replay = {
        "requested_bytes": requested_bytes,
        "capacity_bytes": 220 * MIB,
        "served": is_served,
    }
    assert report["failed_request_replay"] == expected_replay
    assert report["moment"]["live_bytes"] == 40 * MIB
    assert report["holders"]["client"]["largest"][0]["name"] == "decoder"
    (group,) = report["holders"]["stack"]["largest"]
    assert group["headline"].startswith("attention (/project/model.py:7) → linear (")
    assert group["name"].startswith("linear")
    main = render_page(page)
    assert ("serves that request" in extract_text(main, "failure")) == is_served
    assert "The recorded run's address map" in extract_text(main, "addresses")


def test_backward_stack_is_summarized_by_operator(tmp_path, page):
    names = ["torch::unwind::unwind()", "at::_ops::mm::call(at::Tensor const&)"]
    names += ["torch::autograd::generated::MmBackward0::apply(std::vector<at::Tensor>&&)", "clone"]
    stack = [{"name": name, "filename": "??", "line": 0} for name in names]
    (tmp_path / "run.pickle").write_bytes(dump([], [entry("alloc", 4096, 100, frames=stack)]))
    holders = run_json("report", tmp_path / "run.pickle", "-o", page, MILLPOND_ONLY)["holders"]
    assert holders["stack"]["largest"][0]["headline"].endswith("::MmBackward0::apply")


def get_bytes_by_label(report, grouping):
    return {group["label"]: group["bytes"] for group in report["holders"][grouping]["largest"]}


def test_compressed_profile_is_grouped_by_kind_and_module(tmp_path, page):
    scopes = [
        make_scope("torch/nn/modules/module.py(9): _apply", 0, 2),
        make_scope("nn.Module: Net_0", 2, 9),
        make_scope("nn.Module: <img src=x>_0", 2.5, 3.5),
        make_scope("aten::mm", 2.8, 3.2, "cpu_op") | {"args": {"Sequence number": 7}},
        make_scope("autograd::engine::evaluate_function: MmBackward0", 4, 9, "cpu_op", thread=2)
        | {"args": {"Sequence number": 7}},
        make_scope("Optimizer.step#Adam.step", 10, 13, "user_annotation"),
        make_scope("aten::zeros_like", 10.5, 11.5, "cpu_op"),
        make_scope("aten::empty", 10.8, 11.2, "cpu_op"),
        make_scope("aten::_foreach_sqrt", 11.8, 12.2, "cpu_op"),
    ]
    events = [make_memory_event(time, time << 30, time * MIB) for time in (1, 3, 4, 11, 12, 14)]
    events.append(make_memory_event(5, 5 << 30, 5 * MIB, thread=2))
    path = tmp_path / "run.json.gz"
    path.write_bytes(gzip.compress(dump_profile(*reversed(scopes), *events)))
    report = run_json("report", path, "-o", page, MILLPOND_ONLY)
    assert get_bytes_by_label(report, "kind") == {
        "parameters": MIB,
        "activations": 7 * MIB,
        "gradients": 5 * MIB,
        "optimizer state": 11 * MIB,
        "optimizer temporaries": 12 * MIB,
        "unknown": 14 * MIB,
    }
    assert get_bytes_by_label(report, "module") == {
        "Net_0": 4 * MIB,
        "Net_0/<img src=x>_0": 8 * MIB,
        "unknown": 38 * MIB,
    }
    main = render_page(
        page,
        '[...document.querySelectorAll("button")].find((b) => b.textContent === "module").click()',
    )
    assert "<img" not in main
    assert "PyTorch profile of 7 rows" in extract_text(main)
    assert "Net_0/<img src=x>_0" in extract_text(main, "addresses")
    assert "optimizer state 1 11.00 MiB" in extract_text(main, "largest")


def make_stack(*descriptions):
    """Each description is "function file line"."""
    fields = (description.split() for description in descriptions)
    return [{"name": name, "filename": file, "line": int(line)} for name, file, line in fields]


def test_snapshot_is_grouped_by_kind_and_module(tmp_path, page):
    modules, optim = "/site-packages/torch/nn/modules", "/site-packages/torch/optim"
    call = f"_call_impl {modules}/module.py 1"
    linear = f"forward {modules}/linear.py 5", call, "forward /project/net.py 8", call
    stacks = [
        make_stack(f"__init__ {modules}/linear.py 2"),
        make_stack(*linear, f"step {optim}/lbfgs.py 3"),
        make_stack("torch::autograd::Engine::evaluate_function() ?? 0"),
        make_stack(f"_init_group {optim}/adam.py 1"),
        make_stack(f"_multi_tensor_sgd {optim}/sgd.py 1"),
        make_stack(f"_multi_tensor_adam {optim}/adam.py 1"),
        make_stack("at::cuda::allocateCUDABlasWorkspace() ?? 0", "torch::autograd::Engine::f ?? 0"),
    ]
    history = [entry("alloc", 4096 << i, 1 << i, frames=stack) for i, stack in enumerate(stacks)]
    (tmp_path / "run.pickle").write_bytes(dump([], history))
    report = run_json("report", tmp_path / "run.pickle", "-o", page, MILLPOND_ONLY)
    assert get_bytes_by_label(report, "kind") == {
        "parameters": 1,
        "activations": 2,
        "gradients": 4,
        "optimizer state": 24,
        "optimizer temporaries": 32,
        "library workspaces": 64,
    }
    assert get_bytes_by_label(report, "module") == {
        "linear.py, called at net.py:8": 2,
        "unknown": 125,
    }


def test_labels_are_unique_and_name_the_difference(tmp_path, page):
    callers = ["encode /a/net.py 1", "decode /a/net.py 2", "decode /b/net.py 2"]
    stacks = [make_stack("project /a/net.py 9", caller) for caller in callers]
    history = [entry("alloc", (i + 1) << 30, MIB + i, frames=s) for i, s in enumerate(stacks)]
    (tmp_path / "run.pickle").write_bytes(dump([], history))
    report = run_json("report", tmp_path / "run.pickle", "-o", page, MILLPOND_ONLY)
    labels = get_bytes_by_label(report, "stack")
    assert len(labels) == 3
    assert labels["project (net.py:9), via encode (net.py:1)"] == MIB
    assert "/b/net.py" in next(iter(labels))
    assert list(get_bytes_by_label(report, "size"))[-1] == f"blocks of 1.00 MiB ({MIB} bytes)"
    legend = extract_text(render_page(page), "addresses")
    assert all(label in legend for label in labels)


def test_failure_snapshot_shows_pool_state(tmp_path, page):
    snapshot_path = tmp_path / "oom.json"
    arguments = [MULTI_STREAM_TRACE, "--capacity=8GiB", f"--options=oom_snapshot={snapshot_path}"]
    replayed = run_json("report", *arguments, "-o", page, MILLPOND_ONLY, status=1)
    report = run_json("report", snapshot_path, "-o", page)
    assert report["failure"] == replayed["failure"]
    assert report["slow_path_stages"] == replayed["slow_path_stages"]
    assert report["holders"]["size"] == replayed["holders"]["size"]
    main = render_page(page)
    assert "Bound: device memory" in extract_text(main, "failure")
    assert "emulated" in extract_text(main, "addresses")

    snapshot = json.loads(snapshot_path.read_text())
    for item in snapshot["blocks"]:
        item["client"] = "cudnn"
    snapshot_path.write_text(json.dumps(snapshot))
    (group,) = run_json("report", snapshot_path, "-o", page)["holders"]["client"]["largest"]
    assert (group["name"], group["bytes"]) == ("cudnn", snapshot["statistics"]["live_bytes"])


def test_million_rows_produce_bounded_page(tmp_path, page):
    with (tmp_path / "long.csv").open("w") as file:
        file.write("op,id,bytes,stream,stack\n")
        file.writelines(f"alloc,{i},{512 + i % 9000},0,site {i}\n" for i in range(500_000))
        file.write(f"alloc,500000,{8 << 30},0,spike\nfree,500000,,0\n")
        file.writelines(f"free,{i},,0\n" for i in range(500_000))
    report = run_json("report", tmp_path / "long.csv", "-o", page, MILLPOND_ONLY)
    assert report["moment"]["live_blocks"] == 500_001
    assert page.stat().st_size < MIB
    main = render_page(
        page, 'document.querySelector("footer").append(`Top: ${Math.max(...data.live)}`)'
    )
    assert main.count("<") < 30_000
    assert f"Top: {report['peak_live_bytes']}" in main
    assert "largest group by stack is spike" in extract_text(main)


def test_output_overwrites_only_html_files(tmp_path, page):
    trace = tmp_path / "trace.html"
    shutil.copy(SAMPLES / "trace-v1.csv", trace)
    (tmp_path / "link.html").symlink_to(trace)
    (tmp_path / "other.csv").write_text("user data")
    for output, message in [
        (trace, "is the input trace"),
        (tmp_path / "link.html", "is the input trace"),
        (tmp_path / "other.csv", "replaces only an .html file"),
        (tmp_path / "absent/page.html", "its directory does not exist"),
        (tmp_path, "not a file name"),
        ("/dev/full", "No space left"),
    ]:
        assert message in run(MILLPOND, "report", trace, "-o", output, MILLPOND_ONLY, status=2)
    assert trace.read_bytes() == (SAMPLES / "trace-v1.csv").read_bytes()

    page.write_text("old")
    run(MILLPOND, "report", tmp_path / "other.csv", "-o", page, status=2)
    assert page.read_text() == "old"
    assert f"Wrote {page}" in run(MILLPOND, "report", trace, "-o", page, MILLPOND_ONLY)
    assert page.read_text().startswith("<!doctype html>")
