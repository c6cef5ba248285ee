"""Pixels reach the schedulers through shared memory that is written once, however often sent.

Each dispatch gets a new hard link to the pixels' file, which SGLang maps and unlinks on receipt.
So a request's pixels outlive the front's own cache entry. A request of few pixels carries them.
"""

import contextlib
import fcntl
import itertools
import logging
import os
import pickle
import shutil
import subprocess
import uuid
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from subprocess import DEVNULL, PIPE
from typing import IO, Any

import numpy as np
import torch
from sglang.srt.managers.mm_utils import ShmPointerMMData

from sglang_mm_resident._srt import status
from sglang_mm_resident._srt.seams import Seam

FOLDER = Path("/dev/shm")
_PREFIX = "sglang_mm_resident"
# Up to this much in a request, copying bytes costs both processes less than mapping files does.
CARRIED_BYTES = 2 << 20
# However many come together, these are not worth a file each.
_SMALLEST_SHARED = 64 * 1024
_INLINE = status.Counter("media.sent_inline", "Items copied through a socket as /dev/shm was full")

# Waits for its input to close, as it does when the front process ends in any way. It detaches,
# since a server is usually killed together with its children or its process group.
_JANITOR = 'exec 3<&0; (read -r _ <&3; find "$1" -maxdepth 1 -name "$2*" -delete) &'


class Outgoing(torch.Tensor):
    """Arrives as a plain tensor. Torch's own pickling is ten times slower, on the event loop."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    file: Path | None = None  # which holds these bytes for as long as this tensor lives

    @classmethod
    def of(cls, array: np.ndarray) -> "Outgoing":
        return torch.from_numpy(array).as_subclass(cls)

    def __reduce_ex__(self, protocol: Any) -> Any:
        array = self.numpy()
        data = pickle.PickleBuffer(array.data) if protocol >= 5 else bytearray(array.data)
        return _arrive, (array.shape, array.dtype.char, data)


def _arrive(shape: tuple[int, ...], dtype: str, data: bytearray) -> torch.Tensor:
    return torch.from_numpy(np.ndarray(shape, dtype, data))


class SharedPixels:
    """One front process's files. It holds a lock for life, so a later one knows when it died."""

    def __init__(self) -> None:
        self._stem = f"{_PREFIX}_{uuid.uuid4().hex[:12]}"
        self._numbers = itertools.count()
        held = contextlib.ExitStack()
        with contextlib.suppress(OSError):  # without /dev/shm, `share` says so
            _sweep()
            # Locked before it has its name, or another launch might take it for dead.
            unnamed = FOLDER / f"{self._stem}.new"
            fcntl.flock(held.enter_context(unnamed.open("w")), fcntl.LOCK_EX)
            unnamed.rename(FOLDER / f"{self._stem}.lock")
            held.enter_context(_start_janitor(self._stem))
        held.callback(_remove, self._stem, os.getpid())
        self.close = weakref.finalize(self, held.close)

    def keep(self, frames: np.ndarray) -> torch.Tensor:
        """`frames` as a tensor to send, in a file unless a request could carry them."""
        return self.share(frames) if frames.nbytes > CARRIED_BYTES else Outgoing.of(frames)

    def share(self, frames: np.ndarray) -> torch.Tensor:
        """`frames` as a tensor, whose file goes when the tensor does."""
        path = FOLDER / f"{self._stem}_{next(self._numbers)}"
        try:
            pixels = _write(path, frames).as_subclass(Outgoing)
        except OSError:
            _unlink(path)
            _note_shortage()
            return Outgoing.of(frames)
        pixels.file = path
        weakref.finalize(pixels, _forget, path, os.getpid())
        return pixels


def wanting_files(tensors: Sequence[Any]) -> list[int]:
    """Which of a request's pixels to share, since together they are too many to carry."""
    sizes = [0 if tensor.file else tensor.nbytes for tensor in tensors]
    too_many = sum(sizes) > CARRIED_BYTES
    return [index for index, size in enumerate(sizes) if too_many and size >= _SMALLEST_SHARED]


def _note_shortage() -> None:
    _INLINE.add()
    status.log_once(f"{FOLDER} is short of room, so pixels take a slower way", logging.WARNING)


def _start_janitor(stem: str) -> IO[bytes]:
    """It removes the files once the returned pipe is closed."""
    command = ["sh", "-c", _JANITOR, "mm_resident-janitor", str(FOLDER), stem]
    shell = subprocess.Popen(
        command, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL, start_new_session=True
    )
    shell.wait()
    assert shell.stdin is not None
    return shell.stdin


def _write(path: Path, frames: np.ndarray) -> torch.Tensor:
    usage = shutil.disk_usage(FOLDER)
    if usage.free - frames.nbytes < usage.total // 2:
        raise OSError("half is left for NCCL and SGLang, which crash without it")
    with open(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600), "wb") as file:
        file.write(frames.data)
    return torch.from_file(str(path), True, frames.size, dtype=torch.uint8).view(frames.shape)


def _forget(path: Path, owner: int) -> None:
    if os.getpid() == owner:  # a fork must leave the files alone
        _unlink(path)


def _unlink(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


def _remove(stem: str, owner: int) -> None:
    if os.getpid() == owner:
        for path in (*FOLDER.glob(f"{stem}_*"), FOLDER / f"{stem}.lock"):
            _unlink(path)


def _sweep() -> None:
    for lock in FOLDER.glob(f"{_PREFIX}_*.lock"):
        with contextlib.suppress(OSError), lock.open() as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            _remove(lock.stem, os.getpid())


def _send(
    original: Callable[..., Any],
    tensor: torch.Tensor,
    precomputed_hash: int | None = None,
    **options: Any,
) -> Any:
    if not isinstance(tensor, Outgoing):
        return original(tensor, precomputed_hash, **options)
    if path := tensor.file:
        link = path.with_name(f"{path.name}_{uuid.uuid4().hex[:12]}")
        with contextlib.suppress(OSError):
            os.link(path, link)
            handle = object.__new__(ShmPointerMMData)
            vars(handle).update(
                shm_name=link.name, shape=tensor.shape, dtype=tensor.dtype, tensor=None,
                precomputed_hash=precomputed_hash, _shm_handle=None, _materialization_error=None,
            )  # fmt: skip
            if (unsent := options.get("pending_handles")) is not None:
                unsent.append(handle)
            return handle
        _note_shortage()
    return tensor


def seams() -> list[Seam]:
    target = "sglang.srt.managers.mm_utils._wrap_shm_or_inline"
    return [Seam(target, _send, uses=("tensor", "precomputed_hash"))]
