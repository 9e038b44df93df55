// Redirects one loaded library's calls of another's functions, and leaves every other caller as it is. This works on
// x86-64 and AArch64 Linux, and changes nothing elsewhere.
#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

struct dl_phdr_info;

namespace firstfault {

// Gives the replacement for an imported function, or null to leave it.
using Replacements = std::function<void*(std::string_view name)>;

// Redirect a library's imports, and return whether any was. The second finds the library that holds `inside`.
bool redirect_imports(const dl_phdr_info& library, const Replacements& replacements);
bool redirect_import(const void* inside, std::string_view function, void* target);

// Returns whether an address lies in a loaded segment of the library.
bool library_holds(const dl_phdr_info& library, std::uintptr_t address);

}  // namespace firstfault
