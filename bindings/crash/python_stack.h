// Reads the Python stack of the thread that a signal interrupted, without the GIL and with no allocation.
#pragma once

#include <cstddef>
#include <span>

namespace firstfault::python {

// Makes the calling thread's stack stand in for a thread that native code started, which has no Python stack.
void remember_main_thread();

// Writes each frame, innermost first: function, file, line, column and end column, each followed by a zero byte.
std::size_t write_python_stack(std::span<char> room);

}  // namespace firstfault::python
