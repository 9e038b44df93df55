// A loaded library's calls to a function of another, sent elsewhere.
#pragma once

#include <string_view>

namespace firstfault::python {

// `inside` is any address in the library. False if it does not import that function, or cannot be changed.
bool redirect_import(const void* inside, std::string_view function, void* target);

}  // namespace firstfault::python
