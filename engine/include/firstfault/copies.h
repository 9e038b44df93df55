// Forks this process without running the fork handlers of its libraries, which stop and start threads. A lock that
// another thread held stays held in the copy. Both functions return as fork() does.
#pragma once

#include <sys/types.h>

namespace firstfault::crash {

// Makes a copy that the process cannot notice: it is no child, and no SIGCHLD comes. It shares no pipe, socket, device,
// file lock, file position or writable memory. Every signal is blocked but that of an alarm, which ends a copy that is
// stuck on such a lock before anyone knows of it: call alarm(0) once someone does.
pid_t copy_aside();

// Makes a child that dies with the calling thread, has every signal at its default and a process group of its own, and
// shares no file position and no writable memory.
pid_t copy_as_child();

}  // namespace firstfault::crash
