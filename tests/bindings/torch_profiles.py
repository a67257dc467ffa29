"""Makes what torch.profiler's export_chrome_trace writes, without PyTorch."""

import json


def make_memory_event(time, address, size, device=0, thread=1, **totals):
    """A negative size is a free, and no address is a failed request."""
    arguments = {"Bytes": size, "Device Id": device, "Device Type": int(device >= 0)}
    arguments |= {f"Total {name.title()}": value for name, value in totals.items()}
    name = "[memory]" if address else "[OutOfMemory]"
    if address:
        arguments["Addr"] = address
    return {"ph": "i", "name": name, "tid": thread, "ts": time, "args": arguments}


def make_scope(name, start, end, category="python_function", thread=1):
    return {
        "ph": "X",
        "cat": category,
        "name": name,
        "tid": thread,
        "ts": start,
        "dur": end - start,
    }


def dump_profile(*events):
    return json.dumps({"schemaVersion": 1, "traceEvents": events}).encode()
