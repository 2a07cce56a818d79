"""Returns freed heap memory to the operating system."""

import ctypes
import sys


def release_free_memory() -> None:
    """Release the heap's free pages. It does nothing unless the C library is glibc.

    glibc keeps the pages of freed arrays of up to 32 MB, and neither another thread nor Python's own allocator reuses
    them. Without this call after a stage with large temporary arrays, the peaks of successive stages add up.
    """
    if sys.platform == "linux" and (trim_heap := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim_heap(ctypes.c_size_t(0))
