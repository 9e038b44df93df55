// Hands the engine's messages to Python as the catalogue's `Message`, which has the words.
#pragma once

#include <nanobind/nanobind.h>

#include "firstfault/message.h"

namespace firstfault::python {

// Converts a message, and those nested in it.
nanobind::object to_python(const Message& message);

}  // namespace firstfault::python

template <>
struct nanobind::detail::type_caster<firstfault::Message> {
  NB_TYPE_CASTER(firstfault::Message, const_name("Message"))

  // The casters of containers are noexcept, so a Ctrl-C that was thrown from here would abort the program.
  static handle from_cpp(const Value& message, rv_policy, cleanup_list*) noexcept {
    try {
      return firstfault::python::to_python(message).release();
    } catch (python_error& error) {
      error.restore();
    } catch (const std::exception& error) {
      PyErr_SetString(PyExc_RuntimeError, error.what());
    }
    return {};
  }
};
