"""Mutation testing: injects faults into a copy of the library, one at a time. Each must fail a test.

Usage: mutants.py [SUBSTRING...], for only the faults whose names contain one of those.
"""

# ruff: noqa: E501
import filecmp
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
WORK_DIRECTORY = ROOT / "build-mutants"

SLOW_TESTS = "*RandomTest.*:*Threads*:FaultInjectionTest.*:IdleReleaseTest.*:*FailedDriverCall*"

# By file under allocator/: the fault, the code as it is, and what replaces it.
FAULTS = {
    "streams/stream_registry.cc": [
        ("cross-stream reuse does not wait", "Cuda().StreamWaitEvent(user.handle, entry.event, 0)", "CUDA_SUCCESS"),
        ("an old wait covers later frees", " && position.sequence <= awaited_sequences->second", ""),
        ("the oldest position is awaited", "std::max(same->sequence, position.sequence)", "std::min(same->sequence, position.sequence)"),
        ("incomplete blocks become shared", "if (!IsReusableByAnyStream(heap_[id].position())) continue;", ""),
        ("an event is recorded on a capturing stream", ": IsCapturing(*stream.context, stream.handle)) {", ": false) {"),
        ("one device's wait covers a peer", "if (stream.context == &context_) stream.timeline.MarkCompleted", "stream.timeline.MarkCompleted"),
        ("an existing graph's memory is reused", "stream->graph_pool->IsUnreferenced() && !stream->IsPrivate()", "!stream->IsPrivate()"),
        ("a context event is recorded in a capture", "no_capture && !IsAnyAttachedStreamCapturing()", "true"),
        ("any miss uses the legacy stream", "is_miss && !MayThreadUseLegacyStream()", "is_miss && false"),
        ("a capture ends with its announcement", "stream.outlasts_announcement = IsCapturing(*stream.context, stream.handle);", "stream.outlasts_announcement = false;"),
    ],
    "streams/stream_timeline.cc": [
        ("an event covers one sequence number too many", "recorded_events_, sequence, {}", "recorded_events_, sequence - 1, {}"),
        ("events leak", "Cuda().EventDestroy(entry.event);", "entry.event = nullptr;"),
    ],
    "streams/stream_use_tracker.cc": [
        ("a recorded use is ignored", "&stream != freeing) positions.push_back", "&stream == nullptr) positions.push_back"),
        ("a graph does not retain what it uses", "if (!record.IsPrivate()) record.graphs.Add(capture);", ""),
        ("a pending block loses the position of its free", "streams_.IsReusableByAnyStream(record.freed) ? StreamPosition{} : record.freed", "StreamPosition{}"),
    ],
    "streams/stream_identity.cc": [
        ("threads share a default stream", ".key = GetThreadKey()", ".key = StreamKey()"),
    ],
    "streams/capture_tracker.cc": [
        ("an unannounced capture is not observed", "if (!is_announced && !observer_streams_.contains(id)) ObserveCapture(handle, id);", ""),
    ],
    "cache/central_cache.cc": [
        ("a free on an unattached stream gets no event", "streams_.RecordEvent(stream, kEventAtFree);", ""),
        ("pinned memory is reused in stream order", "is_host_ || request.is_for_any_stream", "request.is_for_any_stream"),
        ("a block for any stream is ordered on one", "is_host_ || request.is_for_any_stream", "is_host_"),
    ],
    "cache/central_cache_reuse.cc": [
        ("a remapped block's pages are shared at once", "InsertFreeBlock(primary, free_list, freed.sequence, coalesces_shared)", "InsertFreeBlock(primary, heap_.free_list(FreeListId::kShared), 0, false)"),
        ("a pending block is reused without a wait", "counters_.stream_waits += streams_.EnqueueWaits(user, positions);", ""),
    ],
    "cache/central_cache_memory.cc": [
        ("pages are unmapped early", "PollStreams(nullptr, reason);", "for (StreamState* stream : streams_.active()) stream->timeline.MarkCompleted(stream->timeline.AdvanceSequence()); PollStreams(nullptr, reason);"),
        ("unlisted fragments are never awaited", "missing_bytes == bytes &&", "false &&"),
        ("an alias mapping is evicted under enqueued work", "!streams_.IsReusableByAnyStream({entry.first, entry.second})", "false"),
    ],
    "memory/pool_memory.cc": [
        ("a failed remap loses its blocks", "cache_.CancelRemap(miss, taken); throw;", "throw;"),
    ],
    "memory/pool_memory_release.cc": [
        ("a segment is freed in a capture", "release.is_capturing || !no_capture", "release.is_capturing"),
        ("a pool closes without waiting", "cache_.reserved_bytes() + cache_.overflow_bytes() > 0", "false"),
        ("cache decay unmaps a graph's input", "!page.was_in_use_at_capture || !release.is_automatic", "true"),
    ],
    "cache/central_cache_queries.cc": [
        ("a private pool's cache is reported as available", "streams_.GetStream(list_id).IsRetained();", "false;"),
    ],
    "policy/growth_policy.cc": [
        ("small requests share the pages of large ones", "shares_pages ? kMinGrowthBytes : 0", "inputs.available_bytes / 64"),
        ("no boundary page is created", "has_remainder && std::min", "false && std::min"),
    ],
    "policy/memory_budget.cc": [
        ("the limit is a byte too low", "SaturatingSubtract(budget.limit_bytes, inputs.pool_bytes)", "SaturatingSubtract(budget.limit_bytes - 1, inputs.pool_bytes)"),
        ("the limit is a page too high", "SaturatingSubtract(budget.limit_bytes, inputs.pool_bytes)", "SaturatingSubtract(budget.limit_bytes, SaturatingSubtract(inputs.pool_bytes, 2 * kMiB))"),
        ("a fraction omits the context", " + budget.outside_pools_bytes.value_or(0)", ""),
        ("no headroom is left", "SaturatingSubtract(budget.device_free_bytes, budget.headroom_bytes)", "budget.device_free_bytes"),
    ],
    "pool/slow_path.cc": [
        ("max_growth is ignored", "range.min_bytes + *max_growth", "preferred_bytes + *max_growth"),
        ("nothing is remapped under pressure", "Remap(max_wait_cost, kUnlimitedGrowth, /*can_create_mapping=*/true)", "nullptr"),
    ],
    "pool/reclaimer.cc": [
        ("a callback is called from within itself", "std::exchange(is_in_callback, true)", "false"),
        ("pending frees are never awaited", 'Stage{"WaitForPendingFrees", &Reclaimer::WaitForPendingFrees},', ""),
        ("callbacks run before the headroom is used", 'Stage{"EnableDeviceHeadroom", &Reclaimer::EnableDeviceHeadroom},', ""),
    ],
    "pages/page_mapper.cc": [
        ("a failed mapping is not undone", "while (mapped > 0)", "while (false)"),
        ("a rejected release is not retried", "result != CUDA_SUCCESS) return result;", "result != CUDA_SUCCESS) continue;"),
    ],
    "pages/page_heap.cc": [
        ("a partly used page counts as free", "it->second.end() <= run.end()", "it->second.address < run.end()"),
        ("a released page stays in an alias mapping", "aliases_.UnmapPages(pages);", ""),
        ("a peer cannot access older pages", "if (!page.is_segment && !page.is_suspended) mapper_.UpdateAccess(page);", ""),
    ],
    "pool/suspender.cc": [
        ("suspend: a peer's work is not awaited", 'Check(Cuda().CtxSynchronize(), "cuCtxSynchronize");', ""),
        ("suspend: a failure leaves tags suspended", "for (const TagIndex tag : new_tags) EndSuspension(tag);", ""),
        ("suspend: a second call replaces the copy", "if (images_.contains(tag)) continue;", ""),
        ("suspend: idle handles stay", "memory_.device().ReleaseIdleResources();", ""),
    ],
    "pages/host_store.cc": [
        ("suspend: a partial extent is restored from its start", "offset + (start - saved.address)", "offset"),
        ("suspend: a worker's error is ignored", "if (error) std::rethrow_exception(error);", ""),
    ],
    "pages/page_heap_suspend.cc": [
        ("suspend: a failed resume leaks handles", "for (const Page* page : pages.first(created_count)) mapper_.DestroyPage(*page);", ""),
    ],
    "memory/pool_memory_suspend.cc": [
        ("suspend: exported pages are released", " || exported_pages.contains(page)", ""),
        ("suspend: resume ignores the limit", "missing_bytes > 0 || ", ""),
    ],
    "cache/central_cache_tags.cc": [
        ("suspend: a graph's pending block is not copied", "std::ranges::copy(uses_.ListPendingIds(), std::back_inserter(ids));", ""),
        ("suspend: a tag scope applies to every thread", "if (scope.thread == std::this_thread::get_id()) tag", "tag"),
    ],
    "pool/slow_path_overflow.cc": [
        ("overflow: a capture uses host pages", "!miss_.is_capturing && ", ""),
    ],
    "memory/pool_memory_overflow.cc": [
        ("overflow: the option is exceeded", "options().host_overflow - cache_.overflow_bytes()", "options().host_overflow"),
        ("overflow: idle host pages stay", "ReleasePages(release);", ""),
    ],
    "libraries/handle_pool.cc": [
        ("a graph's handle is destroyed", " && handle->graphs.AreUnreferenced()", ""),
        ("a handle keeps its last pointer mode", "if (status == 0) status = api.set_pointer_mode(lease, kDefaultMode);", ""),
    ],
}  # fmt: skip


def apply_mutation(source, original, replacement):
    pattern = r"\s*".join(map(re.escape, original.split()))
    mutated, count = re.subn(pattern, lambda _: replacement, source)
    assert count == 1, f"The source has this {count} times: {original}"
    return mutated


def find_first_failure():
    """The first test that fails, or None if every test passes."""
    subprocess.run(["cmake", "--build", WORK_DIRECTORY / "build"], check=True, capture_output=True)
    return run_tests(f"-{SLOW_TESTS}") or run_tests(SLOW_TESTS)


def run_tests(test_filter):
    tests = [
        ROOT / "build/bin/millpond_tests",
        "--gtest_fail_fast",
        f"--gtest_filter={test_filter}",
    ]
    environment = os.environ | {
        "LD_PRELOAD": str(WORK_DIRECTORY / "build/lib/libmillpond.so"),
    }
    try:
        process = subprocess.run(
            tests, env=environment, capture_output=True, timeout=120, check=False
        )
        output, outcome = process.stdout, "crashes" if process.returncode < 0 else "fails"
        if process.returncode == 0:
            return None
    except subprocess.TimeoutExpired as timeout:
        output, outcome = timeout.stdout, "hangs"
    names = (
        re.findall(rb"\[  FAILED  \] (\w+\.\w+)", output)
        or re.findall(rb"\[ RUN +\] (\S+)", output)[-1:]
    )
    return f"{names[0].decode()} {outcome}"


def copy_if_changed(source, target):
    """An older modification time would leave the last fault in the build."""
    if not Path(target).exists() or not filecmp.cmp(source, target, shallow=False):
        shutil.copy(source, target)


def prepare_build():
    for part in ("allocator", "bindings/c"):
        shutil.copytree(
            ROOT / part, WORK_DIRECTORY / part, dirs_exist_ok=True, copy_function=copy_if_changed
        )
    shutil.copy2(ROOT / "CMakeLists.txt", WORK_DIRECTORY)
    settings = ["BUILD_TYPE=Debug", "CXX_FLAGS_DEBUG=-Og", "UNITY_BUILD=OFF"]
    command = [
        "cmake",
        "-GNinja",
        "-S",
        WORK_DIRECTORY,
        "-B",
        WORK_DIRECTORY / "build",
        "-DMILLPOND_BUILD_TOOLS=OFF",
    ]
    command += [f"-DMILLPOND_WHEELS={ROOT}/build/wheels", *(f"-DCMAKE_{each}" for each in settings)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    # The library looks for the emulator in its own directory.
    if not (plugin_directory := WORK_DIRECTORY / "build/lib/millpond").exists():
        plugin_directory.parent.mkdir(exist_ok=True)
        plugin_directory.symlink_to(ROOT / "build/lib/millpond")
    failure = find_first_failure()
    assert failure is None, f"Without a mutation, {failure}."


def main(substrings):
    prepare_build()
    outcomes = []
    for name, faults in FAULTS.items():
        file = WORK_DIRECTORY / "allocator" / name
        source = file.read_text()
        for fault, original, replacement in faults:
            if substrings and not any(substring in fault for substring in substrings):
                continue
            try:
                file.write_text(apply_mutation(source, original, replacement))
                outcomes.append(find_first_failure())
            finally:
                file.write_text(source)
            print(f"{fault}: {outcomes[-1] or 'SURVIVED'}", flush=True)
    print(f"{sum(map(bool, outcomes))} of {len(outcomes)} mutants were detected.")
    return not outcomes or not all(outcomes)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
