// Whose code an address is, and the guard against that code taking SIGFPE away from an armed thread.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace firstfault::trap {

enum class Owner : std::uint8_t { user, runtime, foreign };

void set_foreign(std::vector<std::string> texts);
Owner owner_of(std::uintptr_t address);

// The kernel kills a thread that traps while SIGFPE is blocked, and another handler would take a trap for a crash.
// So the user's libraries are made to disarm a thread before they do either. Cheap when none has been loaded since.
void guard_libraries();

}  // namespace firstfault::trap
