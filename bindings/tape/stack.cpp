#include "tape/stack.h"

#include <frameobject.h>

#if PY_VERSION_HEX >= 0x030B0000 && PY_VERSION_HEX < 0x030C0000
// Python 3.11's only public way to a local fills f_locals, which would keep all the frame's tensors alive.
#define Py_BUILD_CORE
#include <internal/pycore_frame.h>
#undef Py_BUILD_CORE
#endif

#include <cstdint>
#include <string_view>
#include <unordered_map>
#include <utility>

#include "tape/torch_api.h"

namespace firstfault::python {

struct Site {
  nb::object running;  // keeps the address of the frame's own code from being reused
  nb::object code;
  int offset = 0;
  std::vector<std::pair<nb::object, int>> variables;
};

namespace {

constexpr std::size_t kMostSites = 1 << 16;
constexpr std::size_t kDeepest = 96;
constexpr Py_ssize_t kLongestText = 64;

using Place = std::pair<PyObject*, int>;

struct PlaceHash {
  std::size_t operator()(const Place& place) const {
    return (reinterpret_cast<std::uintptr_t>(place.first) >> 4) * 31 + static_cast<std::size_t>(place.second);
  }
};

bool is_plain(PyObject* value) {
  if (PyLong_Check(value) || PyFloat_Check(value)) return true;
  if (PyUnicode_Check(value)) return PyUnicode_GET_LENGTH(value) <= kLongestText;
  const std::string_view type = Py_TYPE(value)->tp_name;
  return type.starts_with("numpy.int") || type.starts_with("numpy.uint") || type.starts_with("numpy.float");
}

// Code is a key in many tables, but what Dynamo generates may have a dictionary among its constants.
nb::object hashable(const nb::object& code) {
  if (PyObject_Hash(code.ptr()) != -1) return code;
  PyErr_Clear();
  const nb::list constants;
  for (const nb::handle constant : code.attr("co_consts")) {
    const bool can_hash = PyObject_Hash(constant.ptr()) != -1;
    PyErr_Clear();
    PyList_Append(constants.ptr(), can_hash ? constant.ptr() : Py_None);
  }
  return code.attr("replace")(nb::arg("co_consts") = nb::tuple(constants));
}

const Site* site_of(PyFrameObject* frame, nb::handle loop_variables) {
  // Never freed: stacks point into it, and it must not drop references after the interpreter has gone.
  static auto& sites = *new std::unordered_map<Place, Site, PlaceHash>;
  const nb::object code = nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)));
  const Place place{code.ptr(), offset_of(frame)};
  if (const auto known = sites.find(place); known != sites.end()) return &known->second;
  if (sites.size() >= kMostSites) return nullptr;
  Site site{.running = code, .code = hashable(code), .offset = place.second, .variables = {}};
  for (const nb::handle item : loop_variables(site.code, place.second)) {
    site.variables.emplace_back(nb::object(item[0]), nb::cast<int>(item[1]));
  }
  return &sites.emplace(place, std::move(site)).first->second;
}

}  // namespace

int offset_of(PyFrameObject* frame) {
#if PY_VERSION_HEX >= 0x030B0000
  return PyFrame_GetLasti(frame);
#else
  return frame->f_lasti * 2;
#endif
}

nb::object variable(PyFrameObject* frame, nb::handle name, int index) {
  if (index < 0) {
    const nb::object globals = nb::getattr(reinterpret_cast<PyObject*>(frame), "f_globals");
    return nb::borrow(PyDict_GetItem(globals.ptr(), name.ptr()));
  }
#if PY_VERSION_HEX >= 0x030C0000
  PyObject* value = PyFrame_GetVar(frame, name.ptr());
  if (value == nullptr) PyErr_Clear();
  return nb::steal(value);
#else
#if PY_VERSION_HEX >= 0x030B0000
  PyObject* value = frame->f_frame->localsplus[index];
#else
  PyObject* value = frame->f_localsplus[index];
#endif
  return nb::borrow(value != nullptr && PyCell_Check(value) ? PyCell_GET(value) : value);
#endif
}

Stack Stack::capture(nb::handle loop_variables) {
  Stack stack;
  stack.sites_.reserve(8);
  nb::object current = nb::borrow(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  while (current.is_valid() && stack.sites_.size() < kDeepest) {
    auto* frame = reinterpret_cast<PyFrameObject*>(current.ptr());
    if (const Site* site = site_of(frame, loop_variables)) {
      stack.sites_.push_back(site);
      for (const auto& [name, index] : site->variables) {
        nb::object value = variable(frame, name, index);
        stack.values_.push_back(value.is_valid() && is_plain(value.ptr()) ? std::move(value) : nb::object());
      }
    }
    current = nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetBack(frame)));
  }
  return stack;
}

nb::list Stack::frames() const {
  nb::list frames;
  auto value = values_.begin();
  for (const Site* site : sites_) {
    const nb::dict variables;
    for (const auto& [name, index] : site->variables) {
      if (value->is_valid()) variables[name] = *value;
      ++value;
    }
    frames.append(nb::make_tuple(site->code, site->offset, variables));
  }
  return frames;
}

}  // namespace firstfault::python
