"""The operator's commands, applied to this process."""

import json
import os
import subprocess

import millpond
import pytest
import torch
from millpond._layout import PROGRAM

GIB = 1 << 30


def run_on_this_process(subcommand, *arguments):
    return subprocess.check_output([PROGRAM, subcommand, str(os.getpid()), *arguments])


def read_default_pool_status():
    pools = json.loads(run_on_this_process("ps", "--json"))["pools"]
    return next(pool for pool in pools if pool["is_default"] and pool["device"] == 0)


@pytest.mark.emulated
def test_trim_releases_freed_tensors():
    torch.ones(GIB, dtype=torch.uint8, device="cuda")
    torch.cuda.synchronize()
    assert read_default_pool_status()["cached_bytes"] >= GIB
    run_on_this_process("trim")
    assert read_default_pool_status()["held_bytes"] == torch.cuda.memory_reserved() < GIB


@pytest.mark.emulated
def test_mem_get_info_reports_the_quota_and_its_free_bytes_can_be_allocated():
    torch.ones(1, device="cuda")
    run_on_this_process("set", "limit=2GiB")
    try:
        free, total = torch.cuda.mem_get_info()
        assert GIB < free < total == 2 * GIB
        kv_cache = torch.empty(free, dtype=torch.uint8, device="cuda")
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty_like(kv_cache)
    finally:
        run_on_this_process("set", "limit=default")
    assert torch.cuda.mem_get_info()[1] > 2 * GIB


def test_mem_get_info_stays_within_the_limit_of_the_default_pool():
    pool = millpond.default_pool(0)
    pool.set_options(limit=GIB)
    try:
        free, total = torch.cuda.mem_get_info()
        assert 0 < free <= GIB < total
        torch.empty(free, dtype=torch.uint8, device="cuda")
    finally:
        pool.set_options(limit="default")
