import subprocess
import sys

# glibc counts the blocks that have mappings of their own, which are unmapped when they are freed.
SCRIPT = """
import ctypes, sys
from hetero_moe.host.allocator import return_large_blocks

class Statistics(ctypes.Structure):
    _fields_ = [("others", ctypes.c_int * 3), ("mapped_blocks", ctypes.c_int), ("rest", ctypes.c_int * 6)]

mallinfo = ctypes.CDLL(None).mallinfo
mallinfo.restype = Statistics
if sys.argv[1] == "set":
    return_large_blocks()
bytearray(30_000_000)
before = mallinfo().mapped_blocks
block = bytearray(20_000_000)
print(mallinfo().mapped_blocks - before)
"""


def test_a_large_block_is_still_mapped_after_a_larger_one_has_been_freed():
    counts = [int(subprocess.check_output([sys.executable, "-c", SCRIPT, each])) for each in ("unset", "set")]
    assert counts == [0, 1]
