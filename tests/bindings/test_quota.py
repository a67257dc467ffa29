"""A limit or fraction from `millpond run --options` bounds the whole process."""

import pytest
from running_jobs import GIB, MIB


@pytest.mark.parametrize("options", ["limit=3GiB", "fraction=0.25"])
def test_pools_share_the_quota_and_release_cache_to_each_other(options, start_job):
    job = start_job("--options", options)
    job.execute("""
first, second = (millpond.Pool(0, limit="8GiB", fraction=1) for _ in range(2))
block = first.allocate(2 * GIB)
""")
    message = job.evaluate("try_allocate(second, 2 * GIB)")
    assert "the process's quota, 3.00 GiB" in message
    assert "[millpond:cap-too-low]" in message
    job.execute("first.free(block); second.allocate(2 * GIB)")
    pools = job.list_pools()
    assert sum(pool["held_bytes"] for pool in pools) <= 3 * GIB
    assert {pool["quota_bytes"] for pool in pools} == {3 * GIB}


def test_library_handles_count_and_take_the_place_of_cache(start_job):
    job = start_job("--options", "limit=160MiB")
    job.execute("runtime.cudaFree(ctypes.c_void_p(cuda_malloc(150 * MIB)))")
    # An emulated cuBLAS handle takes 64 MiB.
    assert job.evaluate("[create_cublas_handle() for _ in range(3)]") == [True, True, False]
    assert job.evaluate("cuda_malloc(40 * MIB)") is None
    assert job.evaluate("cuda_malloc(30 * MIB)")


def test_jobs_that_size_from_free_memory_share_one_device(start_job):
    device = start_job("--without-millpond")
    quotas = {"limit=6GiB": 6 * GIB, "fraction=0.25": 3 * GIB, "limit=3GiB": 3 * GIB}
    jobs = [start_job("--options", options, beside=device) for options in quotas]
    for job in jobs:
        job.start_statements("""
assert create_cublas_handle()
free, total = get_memory_info()
result = {"free": free, "total": total, "failures": 0, "overruns": 0}
for _ in range(10):
    cache = cuda_malloc(free)
    result["failures"] += cache is None
    result["overruns"] += cuda_malloc(64 * MIB) is not None
    runtime.cudaFree(ctypes.c_void_p(cache))
    millpond.default_pool(0).empty_cache()
assert cuda_malloc(free)
""")
    for job, quota in zip(jobs, quotas.values(), strict=True):
        expected = {"free": quota - 64 * MIB, "total": quota, "failures": 0, "overruns": 0}
        assert job.get_result() == expected
    assert device.evaluate("get_memory_info()") == [0, 12 * GIB]
