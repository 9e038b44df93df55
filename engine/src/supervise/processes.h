// Reads what /proc says about processes. Where there is no /proc, these find nothing.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <span>
#include <vector>

#include "descriptor.h"

namespace firstfault::supervise {

// Identifies a process.
struct Process {
  pid_t pid;
  std::uint64_t started;  // tells it from a later process with the same id
  bool operator==(const Process&) const = default;
};

// Returns those of `known` that are still there, `root` unless it is 0, and all their descendants.
std::vector<Process> family(pid_t root, std::vector<Process> known = {});

// Returns a descriptor that becomes readable when the process ends. It is safe in a signal handler.
Descriptor open_process(pid_t pid) noexcept;

// Returns how many bytes a process has written.
std::uint64_t bytes_written(pid_t pid);

// Returns the memory that `ps` shows as this process's command line.
std::span<char> own_command_line();

}  // namespace firstfault::supervise
