"""Suspend, resume and host overflow through the Python package, the trace and the report."""

from test_python import run_emulated
from test_report import render_page, run_json


def test_suspend_and_resume_keep_contents_by_tag():
    run_emulated("""
import ctypes, pytest
runtime, pool = ctypes.CDLL("libcudart.so.13"), millpond.default_pool(0)
def copy(destination, source):
    assert runtime.cudaMemcpy(destination, source, ctypes.c_size_t(8), 4) == 0
pointers = {}
for tag in ("weights", "cache", ""):
    with pool.tag(tag):
        pointers[tag] = ctypes.c_void_p(pool.allocate(4 * MiB))
copy(pointers["weights"], b"contents")
result = pool.suspend({"cache": "discard", "": "leave"})
assert (result.copied_bytes, result.shared_bytes) == (4 * MiB, 0), result
assert result.released_bytes >= pool.statistics().suspended_bytes >= 8 * MiB
with pool.tag("cache"), pytest.raises(ValueError, match="'cache' is suspended"):
    pool.allocate(1)
for actions in ({"typo": "keep"}, {"cache": "typo"}):
    with pytest.raises(ValueError, match="typo"):
        pool.suspend(actions)
pool.resume("weights", retain_host_memory=True)
assert pool.statistics().host_copy_bytes > 0 and pool.statistics().suspended_bytes > 0
copy(output := ctypes.create_string_buffer(8), pointers["weights"])
assert output.raw == b"contents"
pool.resume()
assert pool.statistics().host_copy_bytes == pool.statistics().suspended_bytes == 0
""")


def test_overflow_appears_in_statistics_trace_and_report(tmp_path):
    trace, page = tmp_path / "trace.csv", tmp_path / "page.html"
    output = run_emulated(f"""
pool = millpond.Pool(0, limit="64MiB", host_overflow="32MiB")
assert pool.options().host_overflow == 32 * MiB
with pool.record({str(trace)!r}):
    for size in (64, 8, 12):
        pool.allocate(size * MiB)
statistics = pool.statistics()
assert (statistics.overflow_allocations, statistics.peak_overflow_bytes) == (2, 20 * MiB)
""")
    assert output.count("host_overflow") == 1
    arguments = ["--allocator=millpond", "--options", "limit=64MiB,host_overflow=1GiB"]
    summary = run_json("report", trace, "-o", page, *arguments)
    assert summary["host_overflow"] == {
        "recorded_allocations": 2,
        "recorded_bytes": 20 << 20,
        "first_recorded_row": 2,
        "replayed_allocations": 2,
        "replayed_peak_bytes": 20 << 20,
    }
    assert "served 2 requests" in render_page(page)
