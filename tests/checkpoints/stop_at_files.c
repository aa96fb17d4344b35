// Preloaded, this stops the process before and after each call that changes a file whose path
// begins with $STOP_UNDER. With $NO_LINKS, the file system seems to have no hard links.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static void Stop(const char* path) {
  const char* under = getenv("STOP_UNDER");
  const int error = errno;
  if (under && path && strncmp(path, under, strlen(under)) == 0) raise(SIGSTOP);
  errno = error;
}

#define STOP_AROUND(path, name, ...)                                              \
  Stop(path);                                                                     \
  __auto_type result = ((__typeof__(&name))dlsym(RTLD_NEXT, #name))(__VA_ARGS__); \
  Stop(path);                                                                     \
  return result

int rename(const char* from, const char* to) { STOP_AROUND(to, rename, from, to); }
int unlink(const char* path) { STOP_AROUND(path, unlink, path); }
int mkdir(const char* path, mode_t mode) { STOP_AROUND(path, mkdir, path, mode); }
int rmdir(const char* path) { STOP_AROUND(path, rmdir, path); }

int link(const char* from, const char* to) {
  if (getenv("NO_LINKS")) return errno = EPERM, -1;
  STOP_AROUND(to, link, from, to);
}

// Opening a file to write it leaves it empty.
FILE* fopen(const char* path, const char* mode) {
  STOP_AROUND(*mode == 'r' ? NULL : path, fopen, path, mode);
}

int open(const char* path, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  const mode_t mode = flags & (O_CREAT | O_TMPFILE) ? va_arg(rest, mode_t) : 0;
  va_end(rest);
  STOP_AROUND(flags & O_CREAT ? path : NULL, open, path, flags, mode);
}
