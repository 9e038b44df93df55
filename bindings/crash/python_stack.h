// The Python stack of the thread that a signal interrupted, read without the interpreter's lock and with no allocation.
#pragma once

#include <cstddef>
#include <span>

namespace firstfault::python {

// A thread that native code started has no Python stack. That of the calling thread then stands in for it.
void remember_main_thread();

// For each frame, innermost first: function, file, line, column and end column, each followed by a zero byte.
std::size_t write_python_stack(std::span<char> room);

}  // namespace firstfault::python
