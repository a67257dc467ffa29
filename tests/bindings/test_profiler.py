import re
import sys

from programs import BUILD, run

SCRIPT = """
import contextlib, os, millpond
pool = millpond.Pool(0)
pool.free(pool.allocate(64 << 20))
os.write(2, b"phase")
pool.allocate(64 << 20)
os.write(2, b"phase")
with contextlib.suppress(millpond.OutOfMemoryError):
    pool.allocate(1000 << 20)
"""


def test_slow_path_stages_are_nvtx_ranges_and_a_hit_has_none():
    output = run(
        *(BUILD / "bin/millpond", "run", "--emulate", "1GiB", "--", sys.executable, "-c", SCRIPT),
        NVTX_INJECTION64_PATH=str(BUILD / "lib/libmillpond_nvtx_recorder.so"),
    )
    miss, hit, failure = (
        re.findall(r"range Millpond (\d \w+)", phase) for phase in output.split("phase")
    )
    assert miss[:3] == ["0 SlowPath", "1 ReuseCompletedBlocks", "1 GrowWithinTarget"]
    assert hit == []
    assert failure[0] == "0 SlowPath"
    assert {"1 GrowWithinLimit", "1 ReleaseFreePages", "1 WaitForPendingFrees"} <= set(failure)
