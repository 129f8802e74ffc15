"""With this directory on PYTHONPATH, Python lacks the calls and files that macOS lacks."""

import ctypes
import fcntl
import mmap
import os
import select
import socket
import sys
import time

HIDDEN = {
    fcntl: "F_SETPIPE_SZ F_GETPIPE_SZ F_ADD_SEALS F_OFD_SETLK",
    mmap: "MAP_POPULATE MADV_HUGEPAGE MADV_DONTFORK",
    os: "memfd_create posix_fadvise posix_fallocate POSIX_FADV_DONTNEED sched_getaffinity "
    "sched_setaffinity splice copy_file_range eventfd pidfd_open pipe2 fdatasync waitid O_DIRECT "
    "O_PATH O_TMPFILE",
    select: "epoll",
    socket: "SOCK_SEQPACKET TCP_KEEPIDLE TCP_USER_TIMEOUT MSG_CMSG_CLOEXEC SO_PEERCRED",
    time: "CLOCK_BOOTTIME",
}
for module, names in HIDDEN.items():
    for name in names.split():
        vars(module).pop(name, None)

find_symbol = ctypes.CDLL.__getitem__


def without_linux_symbols(library, name):
    if name in ("memfd_create", "recvmmsg", "splice", "prctl", "sync_file_range", "fallocate"):
        raise AttributeError(f"symbol not found: {name}")
    return find_symbol(library, name)


def without_linux_files(event, arguments):
    if event == "open" and str(arguments[0]).startswith(("/proc/", "/dev/shm/")):
        raise FileNotFoundError(arguments[0])


ctypes.CDLL.__getitem__ = without_linux_symbols
sys.addaudithook(without_linux_files)
