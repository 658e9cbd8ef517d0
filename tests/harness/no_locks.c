// Preloaded, it makes every file system but /dev/shm answer a lock as Lustre does under noflock.

#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

static int has_locks(int fd) {
  char link[32];
  char path[16] = "";
  snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
  if (readlink(link, path, sizeof path - 1) > 0 && strncmp(path, "/dev/shm/", 9) == 0) return 1;
  errno = ENOSYS;
  return 0;
}

int flock(int fd, int operation) { return has_locks(fd) ? syscall(SYS_flock, fd, operation) : -1; }

int fcntl(int fd, int command, ...) {
  va_list rest;
  va_start(rest, command);
  void* argument = va_arg(rest, void*);
  va_end(rest);
  const int locks = command == F_OFD_GETLK || command == F_OFD_SETLK || command == F_OFD_SETLKW;
  return !locks || has_locks(fd) ? syscall(SYS_fcntl, fd, command, argument) : -1;
}
