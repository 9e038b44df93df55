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

  static handle from_cpp(const Value& message, rv_policy, cleanup_list*) {
    return firstfault::python::to_python(message).release();
  }
};
