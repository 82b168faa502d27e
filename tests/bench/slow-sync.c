// An LD_PRELOAD library that adds 5 ms of latency to fsync and fdatasync.
#include <sys/syscall.h>
#include <unistd.h>

int fsync(int fd) { return usleep(5000), syscall(SYS_fsync, fd); }
int fdatasync(int fd) { return usleep(5000), syscall(SYS_fdatasync, fd); }
