#pragma once

#include <string>

#include "crash/layout.h"

namespace firstfault::crash {

// Why the signal came, in words. `mapped_file` is what lies at the faulting address.
std::string reason_for(const Capture& capture, pid_t process, const std::string& mapped_file);

}  // namespace firstfault::crash
