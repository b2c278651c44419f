"""Settings of the C library's allocator."""

import ctypes

_M_MMAP_THRESHOLD = -3
_LARGE_BLOCK_BYTES = 1 << 20


def return_large_blocks() -> None:
    """Makes the allocator give each large block back to the system when it is freed.

    glibc does that at first, but raises its threshold to the largest block that it has seen freed. After one large
    request, each thread's heap would then keep up to 64 MB for good. A threshold that has been set stays where it is.
    """
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, _LARGE_BLOCK_BYTES)


def return_free_memory() -> None:
    """Gives the system the free pages in the middle of the heaps too, after work that has used many small blocks."""
    ctypes.CDLL(None).malloc_trim(0)
