"""End-to-end tests of the replay, fit and bench subcommands."""

import json
import os
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BUILD = Path(os.environ.get("MILLPOND_BUILD", ROOT / "build"))
TRACES = ROOT / "bench/traces"
CONV_TRACE = TRACES / "resnet50-multires.csv"
MULTI_STREAM_TRACE = TRACES / "conv-server-8streams.csv"
MIB = 1 << 20


def run_millpond(*arguments, expected_status=0, **run_options):
    process = subprocess.run(
        [BUILD / "bin/millpond", *map(str, arguments)],
        capture_output=True,
        text=True,
        check=False,
        **run_options,
    )
    assert process.returncode == expected_status, process.stdout + process.stderr
    return process.stdout + process.stderr


def run_millpond_json(*arguments, **run_options):
    return json.loads(run_millpond(*arguments, "--json", **run_options))


@pytest.mark.parametrize("trace", sorted(TRACES.glob("*.csv")), ids=lambda path: path.stem)
def test_recorded_trace_has_low_overhead_and_no_violations(trace):
    unconstrained = run_millpond_json("replay", trace)
    assert unconstrained["peak_held_bytes"] <= unconstrained["peak_live_bytes"] * 1.03 + 64 * MIB
    assert unconstrained["stream_waits"] <= 138
    capacity = unconstrained["peak_live_bytes"] * 103 // 100
    for arguments in ([], ["--raw-streams"], ["--seed", 1], ["--lag", 2000]):
        constrained = run_millpond_json("replay", trace, "--capacity", capacity, *arguments)
        assert (constrained["completed"], constrained["violations"]) == (True, 0)
        assert constrained["peak_held_bytes"] <= capacity


def test_counts_exclude_replayer_calls():
    trace = "op,id,bytes,stream\nalloc,1,3000000,0\nuse,1,,1\nfree,1,,2\nalloc,2,100,0\n"
    plain = run_millpond_json("replay", "/dev/stdin", "--allocator", "cuda-malloc", input=trace)
    assert plain["peak_live_bytes"] == 3000000
    assert plain["peak_held_bytes"] == 4 * MIB
    assert (plain["memory_calls"], plain["memory_calls_second_half"]) == (3, 2)
    assert (plain["host_syncs"], plain["stream_waits"], plain["event_records"]) == (0, 0, 0)


def test_fit_returns_capacity_at_which_replay_completes():
    fit = run_millpond_json("fit", CONV_TRACE)
    assert fit["peak_live_bytes"] <= fit["min_capacity_bytes"] <= fit["peak_live_bytes"] * 1.01
    assert run_millpond_json("replay", CONV_TRACE, "--capacity", fit["min_capacity_bytes"])[
        "completed"
    ]


def test_out_of_memory_failure_reports_cause():
    failed = run_millpond_json("replay", CONV_TRACE, "--capacity", "8GiB", expected_status=1)
    assert not failed["completed"]
    assert "Bound:  device memory" in failed["failure"]
    assert "the limit option" in run_millpond(
        "fit", CONV_TRACE, "--options", "limit=1GiB", expected_status=1
    )
    assert "did not fit" in run_millpond("replay", CONV_TRACE, "--capacity", 0, expected_status=1)


def test_timing_is_reported_only_with_time_flag():
    assert run_millpond_json("replay", CONV_TRACE, "--time")["ns_per_op"] > 0
    assert "Warm call" not in run_millpond("replay", CONV_TRACE)


def test_conv_workloads_have_low_overhead_and_no_violations():
    results = run_millpond_json("bench", "conv", "--no-largest-batch", "--allocator=millpond")[
        "results"
    ]
    assert len({item["workload"] for item in results}) == 12
    for item in results:
        assert item["peak_held_bytes"] <= item["peak_live_bytes"] * 1.03 + 64 * MIB, item
        assert item["convolutions"] > 0
        assert item["ns_per_op"] > 0
    assert [item for item in results if item["violations"] or not item["completed"]] == []


def test_every_allocator_recovers_from_out_of_memory():
    arguments = ["bench", "--network=vgg16", "--workload=server", "--capacity=16GiB"]
    for item in run_millpond_json(*arguments)["results"]:
        assert item.get("largest_batch", 0) > 0 or item["allocator"] == "tf-bfc"
        assert item["violations"] == 0 or item["ignores_streams"]


def test_largest_batch_fits_and_next_size_fails():
    arguments = ["bench", "--network=vgg16", "--workload=fixed", "--allocator=millpond"]
    arguments += ["--capacity=8GiB", "--resolution=224"]
    largest = run_millpond_json(*arguments)["results"][0]["largest_batch"]
    arguments.append("--no-largest-batch")
    assert run_millpond_json(*arguments, "--batch", largest)["results"][0]["fallbacks"] > 0
    assert "did not fit" in run_millpond(*arguments, "--batch", largest + 1, expected_status=1)


def test_save_trace_replays_and_does_not_overwrite(tmp_path):
    trace_path = tmp_path / "run.csv"
    arguments = ["bench", "conv", "--network=unet", "--workload=server", "--resolution=64-128"]
    arguments += ["--allocator=millpond", "--no-largest-batch", "--save-trace", trace_path]
    (run,) = run_millpond_json(*arguments)["results"]
    (replayed,) = run_millpond_json("bench", trace_path, "--allocator=millpond")["results"]
    assert replayed["workload"] == "run"
    for key in ("peak_live_bytes", "rows", "streams"):
        assert replayed[key] == run[key]
    original_bytes = trace_path.read_bytes()
    assert "File exists" in run_millpond(*arguments, expected_status=2)
    assert trace_path.read_bytes() == original_bytes


def test_missing_cudnn_fails_only_conv_workloads():
    environment = os.environ | {"MILLPOND_CUDNN": "nowhere/libcudnn.so.9"}
    assert "nowhere/libcudnn.so.9" in run_millpond(
        "bench", "conv", expected_status=2, env=environment
    )
    assert run_millpond_json("replay", CONV_TRACE, env=environment)["completed"]


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ([], "replay"),
        (["bench", "--resolution", "100"], "multiple of 32"),
        (["bench", "--resolution", "256-128"], "ascending range"),
        (["bench", "--batch", "0"], "not in range"),
        (["bench", "--network", "alexnet"], "alexnet not in"),
        (["bench", "--save-trace", "all.csv"], "one --network"),
        (["bench", CONV_TRACE, "--batch", "8"], "not for traces"),
        (["run", "--emulate=1GiB", "--patience=5", "--", "true"], "--patience"),
        (["replay"], "TRACE is required"),
        (["replay", "missing.csv"], "No such file"),
        (["replay", ROOT / "LICENSE"], "no header"),
        (["replay", CONV_TRACE, "--allocator", "best"], "best not in"),
        (["replay", CONV_TRACE, "--capacity", "8G"], "not a size"),
        (["replay", CONV_TRACE, "--options", "limt=1"], "The options are"),
        (["replay", CONV_TRACE, "--allocator", "cuda-malloc", "--options", "debug"], "no options"),
        (["replay", CONV_TRACE, "--allocator", "cuda-async"], "needs a real GPU"),
        (
            ["replay", CONV_TRACE, "--device", "cuda", "--capacity", "1GiB"],
            "configures the emulator",
        ),
    ],
)
def test_invalid_arguments_exit_2_with_cause(arguments, expected_message):
    assert expected_message in run_millpond(*arguments, expected_status=2)


def test_missing_gpu_is_reported():
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    output = run_millpond(
        "replay", CONV_TRACE, "--device", "cuda", expected_status=2, env=environment
    )
    assert "NVIDIA driver" in output or "libcuda.so.1" in output


def test_rmm_matches_reference_or_is_reported_unavailable():
    if not (BUILD / "lib/millpond/librmm_baseline.so").exists():
        assert "./dev peers" in run_millpond(
            "replay", CONV_TRACE, "--allocator", "rmm", expected_status=2
        )
        return
    # Reference values from an independent measurement on a different mock driver.
    rmm = run_millpond_json("replay", MULTI_STREAM_TRACE, "--allocator", "rmm")
    assert round(rmm["peak_held_bytes"] / rmm["peak_live_bytes"], 3) == 2.340
    assert (rmm["memory_calls"], rmm["stream_waits"], rmm["violations"]) == (20, 277, 0)
    assert not run_millpond_json(
        "replay", CONV_TRACE, "--allocator", "rmm", "--capacity", "8GiB", expected_status=1
    )["completed"]


@pytest.mark.parametrize(
    ("name", "library", "expected_ratio"),
    [
        ("torch", "torch", 6.476),
        ("torch-expandable", "torch", 4.403),
        ("tf-bfc", "bfc", 1.376),
        ("cub", "cub", 1.015),
    ],
)
def test_baseline_matches_reference_and_resets_between_runs(name, library, expected_ratio):
    if not (BUILD / f"lib/millpond/lib{library}_baseline.so").exists():
        pytest.skip("Requires ./dev peers.")
    first, second = run_millpond_json(
        "bench", MULTI_STREAM_TRACE, MULTI_STREAM_TRACE, "--allocator", name
    )["results"]
    assert first["peak_held_bytes"] / first["peak_live_bytes"] == pytest.approx(
        expected_ratio, rel=0.02
    )
    assert (first["violations"] > 0) == first["ignores_streams"] == (name == "tf-bfc")
    for key in ("peak_held_bytes", "memory_calls", "violations"):
        assert first[key] == second[key]
