"""Memory history, snapshots and the profiler."""

import pickle

import torch
from torch.cuda import _memory_viz

MiB = 2**20


def allocate_tensor(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def check_trace_replays_in_viewer(snapshot):
    """The viewer fails on a block outside all segments, or on a mapping that spans two."""
    segments = [(s["address"], s["address"] + s["total_size"]) for s in snapshot["segments"]]

    def find_enclosing_segment(start, end):
        (found,) = (item for item in segments if item[0] <= start and end <= item[1])
        return found

    for event in reversed(snapshot["device_traces"][0]):
        start = event.get("addr", 0)
        end = start + event["size"]
        if event["action"] in ("alloc", "free_completed"):
            find_enclosing_segment(start, start + 1)
        elif event["action"] == "segment_map":
            segment_range = find_enclosing_segment(start, end)
            segments.remove(segment_range)
            segments += [
                p for p in ((segment_range[0], start), (end, segment_range[1])) if p[0] < p[1]
            ]
        elif event["action"] == "segment_unmap":
            adjacent = [item for item in segments if item[1] == start or item[0] == end]
            segments = [item for item in segments if item not in adjacent]
            segments.append(
                (min([start, *(a for a, _ in adjacent)]), max([end, *(b for _, b in adjacent)]))
            )


def test_snapshot_has_stacks_and_opens_in_viewer(tmp_path):
    torch.cuda.memory._record_memory_history(stacks="python")
    total = torch.cuda.get_device_properties().total_memory
    torch.cuda.set_per_process_memory_fraction(1024 * MiB / total)
    blocks = [allocate_tensor(64 * MiB) for _ in range(15)]
    del blocks[::2]
    allocate_tensor(300 * MiB)
    remapped = allocate_tensor(200 * MiB)
    with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()):
        private = allocate_tensor(3 * MiB)
    torch.cuda.memory._dump_snapshot(tmp_path / "snapshot.pickle")
    snapshot = pickle.loads((tmp_path / "snapshot.pickle").read_bytes())

    live = {
        item["address"]: (item, segment["segment_pool_id"])
        for segment in snapshot["segments"]
        for item in segment["blocks"]
        if item["state"] == "active_allocated"
    }
    assert sum(item["size"] for item, _ in live.values()) == torch.cuda.memory_allocated()
    assert live[remapped.data_ptr()][0]["frames"][0]["name"] == "allocate_tensor"
    assert live[private.data_ptr()][1] == pool.id
    actions = [event["action"] for event in snapshot["device_traces"][0]]
    assert (actions.count("alloc"), actions.count("free_completed")) == (18, 9)
    check_trace_replays_in_viewer(snapshot)
    assert "total_reserved" in _memory_viz.segsum(snapshot)
    assert "<html>" in _memory_viz.trace_plot(snapshot)


def test_out_of_memory_is_reported_to_observer_and_history():
    notifications = []
    torch._C._cuda_attach_out_of_memory_observer(lambda *arguments: notifications.append(arguments))
    torch.cuda.memory._record_memory_history(stacks="python", max_entries=2)
    for size in (1, 2, 3, 2**44):
        try:
            allocate_tensor(size)
        except torch.OutOfMemoryError:
            break
    assert [arguments[:2] for arguments in notifications] == [(0, 2**44)]
    events = torch.cuda.memory._snapshot()["device_traces"][0]
    assert [event["action"] for event in events] == ["free_completed", "oom"]


def test_profiler_records_allocations_and_frees():
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        allocate_tensor(8 * MiB)
    usage = {event.key: event.self_device_memory_usage for event in profile.key_averages()}
    assert (usage["aten::empty"], usage["[memory]"]) == (8 * MiB, -8 * MiB)
