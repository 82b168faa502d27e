"""Mounts SOURCE at MOUNT_POINT through FUSE. FAILING_OPERATION, if given, returns EDQUOT.

python3 passthrough.py SOURCE MOUNT_POINT [FAILING_OPERATION]
"""

import errno
import os
import sys

from fusepy import FUSE, FuseOSError, Operations

STAT_FIELDS = (
    "st_mode",
    "st_nlink",
    "st_size",
    "st_uid",
    "st_gid",
    "st_mtime",
    "st_ctime",
)


class Passthrough(Operations):
    def __init__(self, source, failing_operation=None):
        self.source = source
        self.failing_operation = failing_operation

    def __call__(self, operation, path, *arguments):
        if operation == self.failing_operation:
            raise FuseOSError(errno.EDQUOT)
        return super().__call__(operation, self.source + path, *arguments)

    chmod = staticmethod(os.chmod)
    mkdir = staticmethod(os.mkdir)
    open = staticmethod(os.open)
    unlink = staticmethod(os.unlink)

    def create(self, path, mode):
        return os.open(path, os.O_RDWR | os.O_CREAT, mode)

    def getattr(self, path, descriptor=None):
        status = os.lstat(path)
        return {field: getattr(status, field) for field in STAT_FIELDS}

    def read(self, path, size, offset, descriptor):
        return os.pread(descriptor, size, offset)

    def readdir(self, path, descriptor):
        return os.listdir(path)

    def release(self, path, descriptor):
        os.close(descriptor)

    def rename(self, path, new_path):
        os.rename(path, self.source + new_path)

    def utimens(self, path, times):
        os.utime(path, times)

    def write(self, path, data, offset, descriptor):
        return os.pwrite(descriptor, data, offset)


if __name__ == "__main__":
    FUSE(
        Passthrough(sys.argv[1], *sys.argv[3:]),
        sys.argv[2],
        foreground=True,
        nothreads=True,
    )
