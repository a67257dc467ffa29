"""Converts the arguments and the result of `Pool.suspend` and `Pool.resume`."""

import ctypes
from collections.abc import Mapping, Sequence
from ctypes import c_char_p, c_int, c_size_t, c_void_p
from dataclasses import dataclass, fields
from typing import Literal, get_args

from . import _native

# In the order of millpond_suspend_action.
SuspendAction = Literal["keep", "discard", "leave"]


@dataclass(frozen=True)
class SuspendResult:
    released_bytes: int
    copied_bytes: int
    shared_bytes: int


class _CTagAction(ctypes.Structure):
    _fields_ = (("tag", c_char_p), ("action", c_int))


def encode_tag(tag: object) -> bytes:
    if not isinstance(tag, str) or "\0" in tag:
        raise ValueError(f"tag={tag!r} is not a string without NUL characters.")
    return tag.encode()


def _encode_action(action: SuspendAction) -> int:
    actions = get_args(SuspendAction)
    if action not in actions:
        raise ValueError(f"action={action!r} is not one of {actions}.")
    return actions.index(action)


def suspend_pool(
    pool: c_void_p, actions: Mapping[str, SuspendAction], default: SuspendAction
) -> SuspendResult:
    entries = (_CTagAction * len(actions))(
        *(_CTagAction(encode_tag(tag), _encode_action(action)) for tag, action in actions.items())
    )
    result = (c_size_t * len(fields(SuspendResult)))()
    _native.suspend(
        pool, entries, len(entries), _encode_action(default), result, ctypes.sizeof(result)
    )
    return SuspendResult(*result)


def resume_pool(pool: c_void_p, tags: Sequence[str], retain_host_memory: bool) -> None:
    names = (c_char_p * len(tags))(*map(encode_tag, tags)) if tags else None
    _native.resume(pool, names, len(tags), retain_host_memory)
