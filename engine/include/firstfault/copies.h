// Forks this process without running the fork handlers of its libraries, which stop and start threads. A lock that
// another thread held stays held in the copy. The functions that give a process id return as fork() does.
#pragma once

#include <sys/types.h>

#include <cstddef>
#include <cstdint>

namespace firstfault::crash {

// Makes a copy that the process cannot notice: it is no child, and no SIGCHLD comes. It shares no pipe, socket, device,
// file lock, file position or writable memory. Every signal is blocked but that of an alarm, which ends a copy that is
// stuck on such a lock before anyone knows of it: call alarm(0) once someone does. The copy ends at once if it would
// have to duplicate more than `most_bytes` of shared memory. The copy of a process that adopts orphans, as process 1
// does, is a child that wait() passes over for as long as it does not call exec().
pid_t copy_aside(std::size_t most_bytes = SIZE_MAX);

// Has this process copied aside in the middle of a sample, when CrashLog::request_copy asks or this thread calls exit()
// there. The copy calls `work` on the interrupted thread, with a new stack, and then ends. It needs glibc.
void copy_on_request(void (*work)());

// Makes a child that dies with the calling thread, has every signal at its default and a process group of its own, and
// shares no file position and no writable memory.
pid_t copy_as_child();

}  // namespace firstfault::crash
