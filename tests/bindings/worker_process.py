"""A child process that runs functions on request, and the functions that scenarios run in it."""

import ctypes
import multiprocessing
import os
import signal
import socket
import struct
import threading
import time
from contextlib import suppress
from pathlib import Path

import millpond
from millpond import _native

MIB, GIB = 1 << 20, 1 << 30
NOBODY = 65534
CALL_TIMEOUT_SECONDS = 60

# The wire format of allocator/ipc/protocol.h.
PROTOCOL_VERSION = 2
ERROR, PAGE_REQUEST, PAGE_RESPONSE = 0, 1, 2
RELEASABLE_REQUEST, RELEASABLE_RESPONSE, RELEASE_REQUEST, RELEASE_RESPONSE = 4, 5, 6, 7

open_sockets = []


class Worker:
    """It is forked, so its parent must not have used CUDA."""

    def __init__(self):
        self._pipe, child_pipe = multiprocessing.Pipe()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                self._pipe.close()
                serve_calls(child_pipe)
            finally:
                os._exit(0)
        child_pipe.close()
        workers.append(self)

    def start_call(self, function, *arguments, **keywords):
        self._pipe.send((function, arguments, keywords))

    def get_result(self):
        assert self._pipe.poll(CALL_TIMEOUT_SECONDS), "The worker did not respond."
        result = self._pipe.recv()
        if isinstance(result, Exception):
            raise result
        return result

    def call(self, function, *arguments, **keywords):
        self.start_call(function, *arguments, **keywords)
        return self.get_result()

    def stop(self):
        os.kill(self.pid, signal.SIGSTOP)
        os.waitpid(self.pid, os.WUNTRACED)

    def resume(self):
        os.kill(self.pid, signal.SIGCONT)

    def wait_for_exit(self):
        workers.remove(self)
        return os.waitpid(self.pid, 0)[1]

    def kill(self):
        os.kill(self.pid, signal.SIGKILL)
        self.wait_for_exit()


workers = []


def serve_calls(pipe):
    while True:
        function, arguments, keywords = pipe.recv()
        try:
            result = function(*arguments, **keywords)
        except Exception as error:
            result = error
        pipe.send(result)


def get_pool():
    return millpond.default_pool(0)


def get_reserved_bytes():
    return get_pool().statistics().held_bytes


def get_memory_call_count():
    return get_pool().statistics().memory_calls


def set_options(**options):
    get_pool().set_options(**options)


def allocate(size):
    return get_pool().allocate(size)


def fill_cache(size, pool=None):
    pool = pool or get_pool()
    for block in [pool.allocate(256 * MIB) for _ in range(size // (256 * MIB))]:
        pool.free(block)


def try_allocate(size):
    """Returns whether the allocation succeeded, and leaves nothing reserved for it."""
    try:
        get_pool().free(allocate(size))
    except millpond.OutOfMemoryError:
        return False
    get_pool().empty_cache()
    return True


def time_failures(size, count):
    start = time.monotonic()
    assert not any(try_allocate(size) for _ in range(count))
    return time.monotonic() - start


def count_failures(function, size, seconds):
    """Returns how many calls failed, and how many were made."""
    results, end = [], time.monotonic() + seconds
    while time.monotonic() < end:
        results.append(function(size))
    return results.count(False), len(results)


def allocate_periodically():
    def run_loop():
        while True:
            get_pool().free(allocate(MIB))
            time.sleep(0.05)

    threading.Thread(target=run_loop, daemon=True).start()


def load_driver():
    driver, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    driver.cuInit(0)
    driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
    driver.cuCtxSetCurrent(context)
    return driver


def try_allocate_from_driver(size):
    driver, address = load_driver(), ctypes.c_void_p()
    status = driver.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(size))
    return status == 0 and driver.cuMemFree_v2(address) == 0


def get_device_uuid():
    uuid = ctypes.create_string_buffer(16)
    assert load_driver().cuDeviceGetUuid_v2(uuid, 0) == 0
    return uuid.raw


def export_new_block():
    ticket = ctypes.create_string_buffer(128)
    _native.export_block(get_pool()._handle, allocate(MIB), ticket)
    return ticket.value.decode()


def try_import(ticket):
    """Returns the error message, or None."""
    outputs = ctypes.c_void_p(), ctypes.c_void_p()
    try:
        _native.import_block(get_pool()._handle, ticket.encode(), *outputs)
    except ValueError as error:
        return str(error)
    return None


def fork_idle_child():
    """The child lives until the scenario's process has ended."""
    scenario = Path(f"/proc/{os.getppid()}")
    ready_reader, ready_writer = os.pipe()
    if os.fork() == 0:
        os.closerange(1, 3)  # Otherwise pytest would wait for its output.
        os.write(ready_writer, b"1")
        while scenario.exists():
            time.sleep(0.05)
        os._exit(0)
    os.read(ready_reader, 1)


def switch_to_unprivileged_user():
    load_driver()  # Only root can open the emulated device of a command that root started.
    os.setuid(NOBODY)


def pack_message(type_index, *fields):
    parts = (PROTOCOL_VERSION, type_index, *fields)
    return b"".join(part if isinstance(part, bytes) else struct.pack("<Q", part) for part in parts)


def create_socket():
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def connect_to_exporter(ticket):
    connection = create_socket()
    connection.settimeout(CALL_TIMEOUT_SECONDS)
    connection.connect(f"\0millpond-server-{ticket.split(':')[1]}")
    return connection


def send_request(ticket, request):
    """Returns the type index of the response, or None if the server closes the connection."""
    with connect_to_exporter(ticket) as connection, suppress(ConnectionError):
        connection.send(request)
        if response := connection.recv(4096):
            return struct.unpack_from("<QQ", response)[1]
    return None


def start_fake_server(uuid, user_id, response=None):
    """Mocks a Millpond process of `user_id`. Returns its id. response=None never responds."""
    server_id = os.urandom(7).hex().lstrip("0")
    listener, marker = create_socket(), create_socket()
    listener.bind(f"\0millpond-server-{server_id}")
    listener.listen()
    marker.bind(f"\0millpond-device-{user_id}-{uuid.hex()}-{server_id}-0")
    open_sockets.extend([listener, marker])

    def run_loop():
        while True:
            with listener.accept()[0] as connection, suppress(ConnectionError):
                while connection.recv(4096):
                    connection.send(response)

    if response is not None:
        threading.Thread(target=run_loop, daemon=True).start()
    return server_id
