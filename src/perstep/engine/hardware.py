"""Choosing the device and the number format."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from perstep.core.errors import InputError


def choose_device(name: str) -> torch.device:
    """Return the named device, or for "auto" the first of CUDA, MPS and the CPU."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.mps.is_available() else "cpu"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"setting device: cannot use {name!r}: {cause:.150}") from error


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    """Return the named format, or for "auto" bfloat16 where the hardware multiplies it natively.

    Elsewhere it is emulated, and several times slower than float32. The choice rests on what the
    processor declares, not on a timing, so it is the same in every run.
    """
    if name != "auto":
        native = name == "bfloat16"
    elif device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and bool(torch.cpu.get_capabilities().get("amx_bf16"))
    return torch.bfloat16 if native else torch.float32


def keep_freed_memory() -> None:
    """Have glibc reuse freed memory, where it would hand it back and fault it in again.

    Every pack frees gigabytes that the next one needs, and the faults cost a fifth of its time.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, -1)  # never
        mallopt(mmap_threshold, 32 * 2**20)  # the most that it accepts


@contextmanager
def explaining_memory() -> Iterator[None]:
    """Turn a device's running out of memory into the settings that help."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise InputError(
            "the device ran out of memory: lower cache_gb or max_context, or set quantize=nf4"
        ) from error
