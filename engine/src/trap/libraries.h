// Tells whose code an address is, and keeps that code from taking SIGFPE away from an armed thread.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace firstfault::trap {

enum class Owner : std::uint8_t { user, runtime, foreign };

void set_foreign(std::vector<std::string> texts);
Owner owner_of(std::uintptr_t address);

// Makes the user's libraries disarm a thread before they block SIGFPE or handle it. The kernel kills a thread that
// traps while it is blocked, and another handler would take a trap for a crash. Cheap when none has been loaded since.
void guard_libraries();

}  // namespace firstfault::trap
