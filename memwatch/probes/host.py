"""Reads how much host memory this process holds."""

import ctypes
import mmap
import os


class _HeapInfo(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_size_t)
        for name in [
            "arena",
            "ordblks",
            "smblks",
            "hblks",
            "hblkhd",
            "usmblks",
            "fsmblks",
            "uordblks",
            "fordblks",
            "keepcost",
        ]
    ]


class HostProbe:
    def __init__(self, proc: str = "/proc") -> None:
        try:
            self._statm: int | None = os.open(f"{proc}/self/statm", os.O_RDONLY)
        except OSError:
            self._statm = None
        self._mallinfo = getattr(ctypes.PyDLL(None), "mallinfo2", None)
        if self._mallinfo:
            self._mallinfo.restype = _HeapInfo
        self.least_growth = (16 if self._mallinfo else 256) << 20

    def rss(self) -> int | None:
        if self._statm is None:
            return None
        return int(os.pread(self._statm, 128, 0).split()[1]) * mmap.PAGESIZE

    def read(self) -> tuple[int, int] | None:
        if self._statm is None:
            return None
        pages = os.pread(self._statm, 128, 0).split()
        anonymous = (int(pages[1]) - int(pages[2])) * mmap.PAGESIZE
        if not self._mallinfo:
            return anonymous, anonymous
        heap = self._mallinfo()
        return heap.uordblks + heap.hblkhd, anonymous

    def close(self) -> None:
        if self._statm is not None:
            os.close(self._statm)
            self._statm = None
