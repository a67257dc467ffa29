"""ps, set, trim, snapshot and metrics. Each test selects its own processes by pid."""

import http.client
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import time
from contextlib import closing, contextmanager, suppress

import pytest
from programs import run
from running_jobs import GIB, MIB, MILLPOND

UNPRINTABLE_NAME = b'a"b\\c\nd\x1b[2J\xc2\x9b\xff'
START_FAKE_SERVER = """
import socket
listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
listener.bind("\\0millpond-server-1" + os.urandom(7).hex())
listener.listen()
"""


@pytest.fixture
def job(start_job):
    """Has 1 GiB allocated and 2 GiB cached in its default pool."""
    job = start_job()
    job.execute("pool = millpond.default_pool(0); block = pool.allocate(GIB)")
    job.execute("pool.free(pool.allocate(2 * GIB))")
    return job


@contextmanager
def start_command(*arguments):
    command = [MILLPOND, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout
        finally:
            process.kill()


def stop_job(job):
    os.kill(job.pid, signal.SIGSTOP)
    os.waitpid(job.pid, os.WUNTRACED)


def get_states(listing):
    return {process["pid"]: process["state"] for process in json.loads(listing)["processes"]}


def test_ps_lists_statistics_clients_and_failures_of_each_pool(job):
    job.execute("""
allocate_for_client(b"loader", 3 * MIB)
other = millpond.Pool(0, limit="64MiB")
for size in range(101, 111):
    try_allocate(other, size * MIB)
""")
    default, other = job.list_pools()
    expected = job.evaluate("__import__('dataclasses').asdict(pool.statistics())")
    assert sum(default["slow_path_stages"].values()) == sum(
        expected.pop("slow_path_stages").values()
    )
    assert {key: default[key] for key in expected} == expected
    assert (default["pid"], default["is_default"], default["limit_bytes"]) == (job.pid, True, None)
    assert [(c["name"], c["live_bytes"]) for c in default["clients"]] == [("loader", 3 * MIB)]
    assert (other["is_default"], other["limit_bytes"], other["failures"]) == (False, 64 * MIB, 10)
    assert [f["requested_bytes"] // MIB for f in other["recent_failures"]] == [*range(103, 111)]
    table = run(MILLPOND, "ps")
    assert re.search(rf"\b{job.pid} python\S* +1 +0 +1.00 GiB .* loader 3.00 MiB", table)
    assert "s ago: Out of memory on GPU 0: requested 110.00 MiB." in table


def test_client_names_stay_text(job):
    job.execute(f"allocate_for_client({UNPRINTABLE_NAME!r}, MIB)")
    job.execute(f"allocate_for_client({UNPRINTABLE_NAME[:-1]!r} + b'\\xfe', MIB)")
    assert 'a"b\\c d [2J \ufffd 1.00 MiB' in run(MILLPOND, "ps", job.pid)
    assert run(MILLPOND, "ps", "--json", job.pid).rstrip("\n").isprintable()
    assert job.list_pools()[0]["clients"][0]["name"] == UNPRINTABLE_NAME.decode(errors="replace")
    # The two names differ only in an invalid byte, and must not give duplicate series.
    (sample,) = re.findall(
        r"(?m)^millpond_client_live_bytes\{.*", run(MILLPOND, "metrics", job.pid)
    )
    assert sample.endswith(f'client="a\\"b\\\\c\\nd [2J \ufffd"}} {2 * MIB}')
    assert 'Client: a"b\\c d [2J \ufffd has' in job.evaluate("try_allocate(pool, 20 * GIB)")


def test_status_larger_than_a_packet_is_complete(job):
    job.execute("for i in range(200): allocate_for_client(b'%0200d' % i, 512)")
    assert [int(client["name"]) for client in job.list_pools()[0]["clients"]] == [*range(200)]


def test_stopped_process_is_listed_without_a_wait_and_is_not_changed(job, start_job):
    other = start_job()
    other.evaluate("cuda_malloc(MIB)")
    stop_job(job)
    command = [MILLPOND, "ps", "--json", "--timeout=1000000", str(job.pid), str(other.pid)]
    listing = subprocess.check_output(command, timeout=120)
    assert get_states(listing) == {job.pid: "stopped", other.pid: "running"}
    assert re.search(rf'up{{pid="{job.pid}".*}} 0', run(MILLPOND, "metrics", job.pid))
    assert "is stopped" in run(MILLPOND, "trim", job.pid, status=1)
    os.kill(job.pid, signal.SIGCONT)
    assert job.list_pools()[0]["cached_bytes"] >= 2 * GIB


def test_hung_and_incompatible_processes_are_listed(job, start_job):
    hung, incompatible = start_job(), start_job()
    hung.execute(START_FAKE_SERVER)
    incompatible.execute(START_FAKE_SERVER)
    incompatible.start_statements("""
while True:
    with listener.accept()[0] as connection, __import__("contextlib").suppress(OSError):
        connection.recv(100) and connection.send(b"not a message")
""")
    assert get_states(run(MILLPOND, "ps", "--json", job.pid, hung.pid, incompatible.pid)) == {
        job.pid: "running",
        hung.pid: "unresponsive",
        incompatible.pid: "incompatible",
    }
    assert "did not respond" in run(MILLPOND, "trim", "--timeout=0.01", hung.pid, status=1)
    assert "another version" in run(MILLPOND, "trim", incompatible.pid, status=1)


def test_watch_follows_a_process_that_stops_and_continues(job):
    with start_command("ps", "--watch", "--json", "--interval=0.01", job.pid) as output:
        states = (get_states(line)[job.pid] for line in output)
        assert "running" in states
        stop_job(job)
        assert "stopped" in states
        os.kill(job.pid, signal.SIGCONT)
        assert "running" in states


def test_trim_releases_cache_and_keeps_allocated_blocks(job):
    job.execute("pool.set_options(idle_seconds=0)")
    assert re.match(r"Released 2\.0\d GiB", run(MILLPOND, "trim", job.pid))
    statistics = job.list_pools()[0]
    assert statistics["live_bytes"] == GIB
    assert statistics["held_bytes"] < GIB + 64 * MIB


def test_set_lowers_and_raises_the_limit_of_every_pool(job):
    job.execute("other = millpond.Pool(0); other.free(other.allocate(GIB))")
    assert "warning" not in run(MILLPOND, "set", job.pid, "limit=1536MiB", "idle_seconds=7")
    assert sum(pool["held_bytes"] for pool in job.list_pools()) <= 1536 * MIB
    assert job.evaluate("[p.options().idle_seconds for p in (pool, other)]") == [7, 20]
    assert job.evaluate("get_memory_info()")[1] == 1536 * MIB
    assert "quota, 1.50 GiB" in job.evaluate("try_allocate(millpond.Pool(0), GIB)")
    run(MILLPOND, "set", job.pid, "limit=default")
    assert job.evaluate("bool(pool.allocate(4 * GIB) and other.allocate(4 * GIB))")


def test_set_applies_to_later_default_pools(start_job):
    job = start_job("--gpus", "2")
    job.evaluate("cuda_malloc(MIB)")
    run(MILLPOND, "set", job.pid, "preallocate=64MiB")
    job.execute("millpond.default_pool(1)")
    assert all(pool["held_bytes"] >= 62 * MIB for pool in job.list_pools())


def test_limit_below_allocated_bytes_frees_nothing_in_use_and_warns(job):
    output = run(MILLPOND, "set", job.pid, "limit=512MiB")
    assert "1.00 GiB is allocated on GPU 0, above the limit of 512.00 MiB" in output
    assert job.list_pools()[0]["live_bytes"] == GIB
    assert job.evaluate("runtime.cudaMemset(ctypes.c_void_p(block), 0, ctypes.c_size_t(GIB))") == 0
    job.execute("pool.free(block); runtime.cudaDeviceSynchronize(); pool.allocate(MIB)")
    assert job.list_pools()[0]["held_bytes"] <= 512 * MIB


def test_invalid_request_names_its_cause_and_changes_nothing(job, tmp_path):
    for arguments, expected in [
        (["set", job.pid, "limit=1GiB", "limt=2"], "Invalid option 'limt=2'"),
        (["set", job.pid, "limit=1GiB,debug"], "debug option can change only"),
        (["set", job.pid, "oom_snapshot=" + "x" * 20000], "exceeds 16384 bytes"),
        (["trim", os.getpid()], "has created no Millpond pool"),
        (["ps", os.getpid()], "not a Millpond process"),
        (["snapshot", job.pid, "--pool=9", "-o", tmp_path / "a.json"], "no pool 9"),
        (["snapshot", job.pid, "-o", tmp_path / "missing/a.json"], "No such file"),
        (["metrics", "--listen=65536"], "PORT or HOST:PORT"),
    ]:
        assert expected in run(MILLPOND, *arguments, status=2)
    assert job.list_pools()[0]["limit_bytes"] is None
    assert list(tmp_path.iterdir()) == []


def test_snapshot_opens_in_report_and_overwrites_nothing(job, tmp_path):
    job.execute("for _ in range(500): allocate_for_client(b'loader', 4096)")
    path = tmp_path / "job.json"
    run(MILLPOND, "snapshot", job.pid, "-o", path)
    text = path.read_text()
    blocks = json.loads(text)["blocks"]
    assert sum(block.get("requested", 0) for block in blocks) == GIB + 500 * 4096
    run(MILLPOND, "report", path, "-o", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "loader" in page
    assert '"failure_count":0' in page
    job.execute("pool.free(block)")
    assert "does not overwrite" in run(MILLPOND, "snapshot", job.pid, "-o", path, status=2)
    assert path.read_text() == text


def test_metrics_are_served_on_loopback_and_follow_the_job(job):
    with start_command("metrics", "--listen=0", job.pid) as output:
        port = re.fullmatch(r"Serving http://127.0.0.1:(\d+)/metrics\n", output.readline())[1]

        def fetch_path(path):
            with closing(http.client.HTTPConnection("127.0.0.1", int(port))) as connection:
                connection.request("GET", path)
                response = connection.getresponse()
                return response.status, response.read().decode()

        assert re.search(rf"(?m)^millpond_live_bytes\{{.*\}} {GIB}$", fetch_path("/metrics")[1])
        job.execute("pool.free(block)")
        assert re.search(r"(?m)^millpond_live_bytes\{.*\} 0$", fetch_path("/metrics")[1])
        assert fetch_path("/other")[0] == 404
        assert "in use" in run(MILLPOND, "metrics", f"--listen=127.0.0.1:{port}", status=2)


def query_prometheus(port, expression):
    """Waits for the first scrape, and returns the samples of `expression`."""
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        connection = http.client.HTTPConnection("127.0.0.1", port)
        with suppress(ConnectionError), closing(connection):
            connection.request("GET", f"/api/v1/query?query={expression}")
            response = connection.getresponse()
            if response.status == 200 and (samples := json.load(response)["data"]["result"]):
                return samples
        time.sleep(0.2)
    pytest.fail(f"Prometheus has no sample of {expression}")


@pytest.mark.skipif(not shutil.which("prometheus"), reason="Prometheus is not installed.")
def test_prometheus_scrapes_the_metrics(job, tmp_path):
    job.execute(f"allocate_for_client({UNPRINTABLE_NAME!r}, MIB)")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    with start_command("metrics", "--listen=0", job.pid) as output:
        targets = re.findall(r"127.0.0.1:\d+", output.readline())
        scrape = {
            "job_name": "a",
            "scrape_interval": "1s",
            "static_configs": [{"targets": targets}],
        }
        (tmp_path / "prometheus.yml").write_text(json.dumps({"scrape_configs": [scrape]}))
        flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]
        command = ["prometheus", *flags, f"--web.listen-address=127.0.0.1:{port}"]
        with subprocess.Popen(command, cwd=tmp_path) as prometheus:
            try:
                (pool,) = query_prometheus(port, "millpond_live_bytes")
                (client,) = query_prometheus(port, "millpond_client_live_bytes")
            finally:
                prometheus.kill()
    assert (pool["metric"]["pid"], pool["value"][1]) == (str(job.pid), str(GIB + MIB))
    assert (client["metric"]["client"], client["value"][1]) == ('a"b\\c\nd [2J \ufffd', str(MIB))
