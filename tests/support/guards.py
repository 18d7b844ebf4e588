"""Arrays that end where memory does, so that an access past them is a crash."""

import ctypes
import mmap

import numpy as np


def guarded(array):
    """A copy between two pages that cannot be touched, with its end against the second."""
    room = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * mmap.PAGESIZE), "uint8")
    for page in (0, room + mmap.PAGESIZE):
        address = ctypes.c_void_p(memory.ctypes.data + page)
        assert ctypes.CDLL(None).mprotect(address, mmap.PAGESIZE, 0) == 0
    end = mmap.PAGESIZE + room
    copy = memory[end - array.nbytes : end].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy
