// Runs and measures the workers of a sweep.
#pragma once

#include "sweep/work_queue.h"

namespace firstfault::sweep {

// Runs the whole life of a forked worker. `alone` makes it try the slot's next sample and no other.
[[noreturn]] void work(SweepTask& task, WorkQueue& queue, WorkerSlot& slot, pid_t supervisor, std::uint64_t serial,
                       bool alone);

// Returns what a process holds in memory, less mapped files. 0 where that cannot be read.
std::uint64_t memory_of(pid_t pid);

}  // namespace firstfault::sweep
