// Works out why a process got its signal.
#pragma once

#include <string>

#include "crash/layout.h"

namespace firstfault::crash {

// Holds the `reason_code` and the `reason` of `Evidence`.
struct Reason {
  const char* code;
  std::string text;
};

// Returns why the signal came. `mapped_file` is what lies at the faulting address.
Reason reason_for(const Capture& capture, pid_t process, const std::string& mapped_file);

}  // namespace firstfault::crash
