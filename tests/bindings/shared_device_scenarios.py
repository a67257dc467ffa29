"""Real processes that share two emulated devices of 12 GiB: shared_device_scenarios.py NAME."""

import ctypes
import os
import resource
import sys
import time

import millpond
import worker_process as calls
from worker_process import GIB, MIB, Worker

# Twenty peer timeouts take 6 seconds or more.
FAILURE_COUNT, MAX_SECONDS_FOR_FAILURES = 20, 3


def start_worker_with_cache(size, **options):
    worker = Worker()
    worker.call(calls.set_options, **options)
    worker.call(calls.fill_cache, size)
    return worker


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline, "The condition did not become true."
        time.sleep(0.05)


def check_active_process_releases_only_the_missing_bytes():
    for options in ({}, {"allow_unrecorded_uses": True}):
        owner, requester = start_worker_with_cache(6 * GIB, **options), Worker()
        owner.call(calls.allocate_periodically)
        requester.call(calls.allocate, 8 * GIB)
        assert 2 * GIB < owner.call(calls.get_reserved_bytes) <= 4 * GIB
        requester.call(calls.allocate, 3 * GIB)
        owner.kill()
        requester.kill()


def check_caches_of_several_processes_and_own_pools_add_up():
    for _ in range(2):
        start_worker_with_cache(3 * GIB)
    assert Worker().call(allocate_with_second_cached_pool)


def allocate_with_second_cached_pool():
    other_pool = millpond.Pool(0)
    calls.fill_cache(3 * GIB, other_pool)
    return calls.try_allocate(11 * GIB)


def check_unsatisfiable_requests_do_not_fail_other_processes():
    for function in (calls.try_allocate, calls.try_allocate_from_driver):
        other_process, requester = Worker(), Worker()
        other_process.call(calls.allocate, 6 * GIB)
        requester.start_call(calls.count_failures, calls.try_allocate, 8 * GIB, 0.7)
        assert other_process.call(calls.count_failures, function, 5 * GIB, 0.7)[0] == 0
        failure_count, call_count = requester.get_result()
        assert failure_count == call_count > 0
        assert requester.call(calls.get_memory_call_count) == 0
        other_process.kill()


def check_unsatisfiable_request_does_not_release_cache():
    owner, requester = Worker(), Worker()
    owner.call(calls.allocate, 5 * GIB)
    owner.call(calls.fill_cache, 3 * GIB)
    call_count = owner.call(calls.get_memory_call_count)
    assert not requester.call(calls.try_allocate, 8 * GIB)
    requester.call(calls.set_options, limit="5GiB")
    assert not requester.call(calls.try_allocate, 6 * GIB)
    assert owner.call(calls.get_memory_call_count) == call_count


def check_options_keep_the_cache():
    disabled = start_worker_with_cache(3 * GIB, idle_seconds=0)
    preallocated = start_worker_with_cache(6 * GIB, preallocate="4GiB")
    requester = Worker()
    assert not requester.call(calls.try_allocate, 6 * GIB)
    assert preallocated.call(calls.get_reserved_bytes) >= 6 * GIB
    assert requester.call(calls.try_allocate, 4 * GIB + 512 * MIB)
    assert disabled.call(calls.get_reserved_bytes) >= 3 * GIB
    assert preallocated.call(calls.get_reserved_bytes) >= 4 * GIB


def check_cache_on_another_device_is_kept():
    owner = Worker()
    owner.call(fill_second_device)
    owner.call(calls.allocate, 6 * GIB)
    assert not Worker().call(calls.try_allocate, 8 * GIB)
    assert owner.call(get_reserved_bytes_on_second_device) >= 6 * GIB


def fill_second_device():
    calls.fill_cache(6 * GIB, millpond.default_pool(1))


def get_reserved_bytes_on_second_device():
    return millpond.default_pool(1).statistics().held_bytes


def check_stopped_peer_costs_one_timeout_and_is_asked_again_once_resumed():
    stopped, requester = start_worker_with_cache(5 * GIB), Worker()
    start_worker_with_cache(4 * GIB)
    stopped.stop()
    assert requester.call(calls.try_allocate, 5 * GIB)
    assert requester.call(calls.time_failures, 9 * GIB, FAILURE_COUNT) < MAX_SECONDS_FOR_FAILURES
    stopped.resume()
    wait_until(lambda: requester.call(calls.try_allocate, 9 * GIB))


def check_killed_peer_with_forked_child_costs_no_timeout():
    owner, requester = start_worker_with_cache(6 * GIB), Worker()
    ticket = owner.call(calls.export_new_block)
    with calls.connect_to_exporter(ticket) as connection:
        connection.send(b"accepted")
        connection.recv(4096)
        owner.call(calls.fork_idle_child)
        assert requester.call(calls.try_import, ticket) is None
        assert requester.call(calls.try_allocate, 8 * GIB)
        owner.kill()
        assert connection.recv(4096) == b""
    assert "cannot be reached" in requester.call(calls.try_import, ticket)


def check_import_from_stopped_exporter_times_out():
    exporter = Worker()
    ticket = exporter.call(calls.export_new_block)
    exporter.stop()
    assert "did not respond within 5 seconds" in Worker().call(calls.try_import, ticket)


def check_invalid_responses_do_not_prevent_a_release():
    owner, fake_server, requester = start_worker_with_cache(6 * GIB), Worker(), Worker()
    uuid = owner.call(calls.get_device_uuid)
    for response in (
        b"garbage",
        bytes(100_000),
        calls.pack_message(calls.RELEASABLE_RESPONSE, 2**64 - 1),
        calls.pack_message(calls.RELEASE_RESPONSE, 2**64 - 1),
        calls.pack_message(calls.PAGE_RESPONSE, MIB, 0, 0, 0),
    ):
        server_id = fake_server.call(calls.start_fake_server, uuid, os.geteuid(), response)
        assert "exported this block" in requester.call(calls.try_import, f"mp2:{server_id}:1:1:1")
    fake_server.call(calls.start_fake_server, uuid, os.geteuid())
    assert requester.call(calls.try_allocate, 8 * GIB)
    owner.call(calls.allocate, 6 * GIB)
    assert requester.call(calls.time_failures, 8 * GIB, FAILURE_COUNT) < MAX_SECONDS_FOR_FAILURES


def check_invalid_requests_and_silent_clients_do_not_affect_the_server():
    owner = start_worker_with_cache(6 * GIB)
    ticket = owner.call(calls.export_new_block)
    pool_id, address, serial = (int(field, 16) for field in ticket.split(":")[2:])
    silent_connections = [calls.connect_to_exporter(ticket) for _ in range(100)]
    for request in (
        b"garbage",
        calls.pack_message(99),
        calls.pack_message(calls.RELEASE_REQUEST, 1),
        calls.pack_message(calls.RELEASE_RESPONSE, 1),
        calls.pack_message(calls.PAGE_REQUEST, pool_id, address, serial, 2**64 - 1, 0),
        calls.pack_message(calls.PAGE_REQUEST, pool_id, address, serial + 1, 0, 0),
        calls.pack_message(calls.PAGE_REQUEST, pool_id, 0, 0, 0, 0),
    ):
        assert calls.send_request(ticket, request) == calls.ERROR
    assert calls.send_request(ticket, bytes(100_000)) is None
    assert Worker().call(calls.try_allocate, 8 * GIB)
    assert silent_connections[0].recv(1) == b""


def check_processes_that_ask_each_other_do_not_deadlock():
    workers = [Worker(), Worker()]
    for worker in workers:
        worker.call(calls.allocate, 5 * GIB)
    for worker in workers:
        worker.start_call(calls.count_failures, calls.try_allocate, 4 * GIB, 1)
    for worker in workers:
        worker.get_result()
    # Neither has timed out, which would exclude it from this request.
    workers[0].call(calls.fill_cache, GIB)
    assert workers[1].call(calls.try_allocate, GIB + 512 * MIB)


def check_another_user_can_neither_read_nor_release():
    owner, other_user = start_worker_with_cache(6 * GIB), Worker()
    ticket, uuid = owner.call(calls.export_new_block), owner.call(calls.get_device_uuid)
    block = (int(field, 16) for field in ticket.split(":")[2:])
    requests = [
        calls.pack_message(calls.PAGE_REQUEST, *block, 0, 0),
        calls.pack_message(calls.RELEASABLE_REQUEST, uuid),
        calls.pack_message(calls.RELEASE_REQUEST, uuid, GIB),
    ]
    other_user.call(calls.switch_to_unprivileged_user)
    assert [other_user.call(calls.send_request, ticket, request) for request in requests] == [
        None
    ] * 3
    assert "same user" in other_user.call(calls.try_import, ticket)
    assert not other_user.call(calls.try_allocate, 8 * GIB)
    assert owner.call(calls.get_reserved_bytes) >= 6 * GIB
    expected = [calls.PAGE_RESPONSE, calls.RELEASABLE_RESPONSE, calls.RELEASE_RESPONSE]
    assert [calls.send_request(ticket, request) for request in requests] == expected
    # Root is served by a process of any user.
    ticket = other_user.call(calls.export_new_block)
    assert calls.send_request(ticket, requests[1]) == calls.RELEASABLE_RESPONSE


def check_servers_of_another_user_are_ignored():
    owner, other_user, requester = start_worker_with_cache(6 * GIB), Worker(), Worker()
    uuid = owner.call(calls.get_device_uuid)
    other_user.call(calls.switch_to_unprivileged_user)
    for _ in range(400):
        server_id = other_user.call(calls.start_fake_server, uuid, 0)
    assert "same user" in requester.call(calls.try_import, f"mp2:{server_id}:1:1:1")
    assert requester.call(calls.try_allocate, 8 * GIB)


def check_pool_works_without_a_socket():
    Worker().call(calls.allocate, 6 * GIB)
    worker = Worker()
    assert "control socket" in worker.call(use_pool_at_descriptor_limit)
    assert Worker().call(calls.try_import, worker.call(calls.export_new_block)) is None


def use_pool_at_descriptor_limit():
    calls.load_driver()
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        assert calls.try_allocate(GIB)
        assert not calls.try_allocate(8 * GIB)
        return calls.export_new_block()
    except millpond.MillpondError as error:
        return str(error)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def check_pool_destruction_and_exit_are_safe_during_requests():
    owner = Worker()
    ticket, uuid = owner.call(calls.export_new_block), owner.call(calls.get_device_uuid)
    request = calls.pack_message(calls.RELEASE_REQUEST, uuid, GIB)
    owner.start_call(create_pools_then_exit)
    response_count = 0
    try:
        while calls.send_request(ticket, request) == calls.RELEASE_RESPONSE:
            response_count += 1
    except ConnectionRefusedError:
        pass
    assert owner.wait_for_exit() == 0
    assert response_count > 0


def create_pools_then_exit():
    for _ in range(200):
        calls.fill_cache(GIB, millpond.Pool(0))
    calls.fill_cache(8 * GIB)
    ctypes.CDLL(None).exit(0)


def check_process_without_millpond_gets_the_cache_after_idle_seconds():
    other = Worker()
    other.call(calls.get_device_uuid)
    start_worker_with_cache(10 * GIB, idle_seconds=2)
    assert not other.call(calls.try_allocate_from_driver, 8 * GIB)
    wait_until(lambda: other.call(calls.try_allocate_from_driver, 8 * GIB))


def check_two_busy_processes_that_fit_make_no_memory_calls():
    workers = [Worker(), Worker()]
    for worker, size in zip(workers, (6 * GIB, 5 * GIB), strict=True):
        worker.start_call(count_steady_state_memory_calls, size)
    assert [worker.get_result() for worker in workers] == [0, 0]


def count_steady_state_memory_calls(size):
    calls.fill_cache(size)
    initial_count, end = calls.get_memory_call_count(), time.monotonic() + 1.5
    while time.monotonic() < end:
        calls.fill_cache(size)
    return calls.get_memory_call_count() - initial_count


def check_forked_children_exit_normally_during_idle_release():
    calls.set_options(idle_seconds=0.001)
    for _ in range(30):
        calls.fill_cache(10 * GIB)
        time.sleep(0.03)
        if os.fork() == 0:
            ctypes.CDLL(None).exit(0)
        assert os.wait()[1] == 0
    calls.fill_cache(10 * GIB)


if __name__ == "__main__":
    try:
        globals()[f"check_{sys.argv[1]}"]()
    finally:
        for remaining_worker in list(calls.workers):
            remaining_worker.kill()
