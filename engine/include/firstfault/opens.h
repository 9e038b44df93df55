// Lists the files that a process opens, whatever language opens them. It cannot be undone, and a program that this
// process then starts will die, so it is for a child that exists only to be observed.
#pragma once

#include <string>

namespace firstfault::crash {

// Writes to `log` each path that this thread or a new one opens for reading, followed by a zero byte. If the path is
// `original`, the file `substitute` is opened in its place. Returns false where seccomp is not available.
bool trace_opens(int log, const std::string& original = {}, const std::string& substitute = {});

}  // namespace firstfault::crash
