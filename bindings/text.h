#pragma once

#include <nanobind/nanobind.h>

#include <string>

namespace firstfault::python {

// Paths and names may hold lone surrogates, which have no UTF-8 form.
inline std::string utf8(const nanobind::str& text) {
  const auto bytes = nanobind::borrow<nanobind::bytes>(text.attr("encode")("utf-8", "backslashreplace"));
  return {bytes.c_str(), bytes.size()};
}

}  // namespace firstfault::python
