// Converts Python text for the engine.
#pragma once

#include <nanobind/nanobind.h>

#include <string>

namespace firstfault::python {

// Encodes text as UTF-8, and escapes the lone surrogates that paths and names may hold.
inline std::string utf8(const nanobind::str& text) {
  const auto bytes = nanobind::borrow<nanobind::bytes>(text.attr("encode")("utf-8", "backslashreplace"));
  return {bytes.c_str(), bytes.size()};
}

}  // namespace firstfault::python
