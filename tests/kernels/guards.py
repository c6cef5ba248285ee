"""Buffers that notice a kernel reading or writing outside them."""

import ctypes
import mmap

import torch

GUARD_BYTE = 0xFF  # NaN in every float type but e4m3fnuz, and -1 in every signed integer
GUARD_SIZE = 4096


class Guards:
    """`guards(tensor)` is a contiguous copy on the device; `guards.check()` follows the kernel.

    Guard bytes lie on both sides of the copy: a stray write changes them, and a stray read that
    is used brings in NaN.
    """

    def __init__(self, device):
        self.device = device
        self.margins = []

    def __call__(self, tensor):
        size = tensor.numel() * tensor.element_size()
        block = torch.full((size + 2 * GUARD_SIZE,), GUARD_BYTE, dtype=torch.uint8)
        before, inside, after = block.to(self.device).split([GUARD_SIZE, size, GUARD_SIZE])
        self.margins += [before, after]
        return inside.view(tensor.dtype).view(tensor.shape).copy_(tensor)

    def check(self):
        for index, margin in enumerate(self.margins):
            side = "after" if index % 2 else "before"
            assert (margin == GUARD_BYTE).all(), f"a write landed {side} buffer {index // 2}"


def fenced(tensor, device):
    """A contiguous copy between two unreadable pages, so that even an unused stray read faults.

    The copy ends at the second page, and starts at the first if its size is a multiple of the
    page size. A GPU has no such pages: there, the copy gets guard values.
    """
    if device.type != "cpu":
        return Guards(device)(tensor)
    size = tensor.numel() * tensor.element_size()
    end = mmap.PAGESIZE + -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    block = torch.frombuffer(mmap.mmap(-1, end + mmap.PAGESIZE), dtype=torch.uint8)
    block.fill_(GUARD_BYTE)
    mprotect = ctypes.CDLL(None, use_errno=True).mprotect
    for start in (0, end):
        if mprotect(ctypes.c_void_p(block.data_ptr() + start), mmap.PAGESIZE, 0):
            raise OSError(ctypes.get_errno(), "mprotect failed")
    # A storage of its own, since the interpreter may copy a tensor's whole storage.
    inside = torch.from_numpy(block[end - size : end].numpy())
    return inside.view(tensor.dtype).view(tensor.shape).copy_(tensor)
