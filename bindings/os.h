// Converts paths and system errors for Python.
#pragma once

#include <nanobind/nanobind.h>

#include <cerrno>
#include <string>
#include <system_error>

namespace firstfault::python {

// Copies a path or an argument, which crosses as bytes because it need not be valid UTF-8.
inline std::string text_of(const nanobind::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

// Raises the matching OSError.
[[noreturn]] inline void raise_os_error(const std::system_error& error) {
  errno = error.code().value();
  PyErr_SetFromErrno(PyExc_OSError);
  throw nanobind::python_error();
}

}  // namespace firstfault::python
