#include "tape/stack.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <deque>
#include <map>
#include <ranges>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "frames.h"
#include "tape/torch_api.h"

namespace firstfault::python {

// Names the target of a loop.
struct Variable {
  mutable nb::object name;          // for a global, the very object that is its key
  int index;                        // among the locals, or -1 for a global
  mutable Py_ssize_t position = 0;  // where a global was last found in its dictionary

  [[nodiscard]] PyObject* in(const RunningFrame& frame) const {
    if (index >= 0) return frame.local(index);
    PyObject* key = nullptr;
    PyObject* value = nullptr;
    if (Py_ssize_t next = position; PyDict_Next(frame.globals(), &next, &key, &value) != 0 && key == name.ptr()) {
      return value;
    }
    value = PyDict_GetItem(frame.globals(), name.ptr());
    position = 0;
    for (Py_ssize_t next = 0; value != nullptr && PyDict_Next(frame.globals(), &next, &key, nullptr) != 0;) {
      if (PyUnicode_CheckExact(key) && PyUnicode_Compare(key, name.ptr()) == 0) {
        name = nb::borrow(key);
        break;
      }
      position = next;
    }
    return value;
  }
};

// Describes one instruction of one function.
struct Site {
  nb::object running;  // keeps the address of the frame's own code from being reused
  nb::object code;     // null for a frame that the interpreter has added
  std::vector<Variable> variables;
};

// Describes a whole stack by its innermost frame. Equal stacks share one, so a capture stores one pointer.
struct CallPath {
  const CallPath* caller;
  PyCodeObject* code;
  int offset;
  int depth;                  // how many frames are outside this one
  const CallPath* last_loop;  // the innermost frame that has loop variables, which may be this one
  const Site* site;
};

namespace {

constexpr std::size_t kMostPaths = 1 << 16;
constexpr int kDeepest = 96;
constexpr Py_ssize_t kLongestText = 64;

bool is_plain(PyObject* value) {
  if (PyLong_Check(value) || PyFloat_CheckExact(value)) return true;
  if (PyUnicode_Check(value)) return PyUnicode_GET_LENGTH(value) <= kLongestText;
  if (Py_TYPE(value)->tp_name[0] != 'n') return false;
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

// Hides Python of ours from debuggers and profilers while it lives, so that stepping through a line stays in the
// program.
class Untraced {
 public:
#if PY_VERSION_HEX >= 0x030B0000
  Untraced() { PyThreadState_EnterTracing(PyThreadState_Get()); }
  ~Untraced() { PyThreadState_LeaveTracing(PyThreadState_Get()); }
#else
  Untraced() { ++PyThreadState_Get()->tracing; }
  ~Untraced() { --PyThreadState_Get()->tracing; }
#endif
  Untraced(const Untraced&) = delete;
  Untraced& operator=(const Untraced&) = delete;
};

// Owns the paths. Recursion and generated code make new ones without end, so a full table gives way to an empty one,
// and lasts as long as some stack refers to it.
class CallPaths {
 public:
  [[nodiscard]] bool is_full() const { return paths_.size() >= kMostPaths; }

  // Returns the path of these frames, which are innermost first.
  const CallPath* find(std::span<const RunningFrame> frames, nb::handle loop_variables) {
    const CallPath* path = nullptr;
    for (Latest* latest = latest_.data(); const RunningFrame& frame : std::views::reverse(frames)) {
      PyCodeObject* code = frame.code();
      const int offset = frame.offset();
      if (latest->offset != offset || latest->code != code || latest->caller != path) {
        *latest = {path, code, offset, extend(path, code, offset, loop_variables)};
      }
      path = latest++->path;
    }
    return path;
  }

 private:
  struct Latest {
    const CallPath* caller;
    PyCodeObject* code;
    int offset;
    const CallPath* path;
  };

  const CallPath* extend(const CallPath* caller, PyCodeObject* code, int offset, nb::handle loop_variables) {
    if (const CallPath* known = bucket(caller, code, offset)) [[likely]]
      return known;
    const int depth = caller == nullptr ? 0 : caller->depth + 1;
    const Site& site = site_at(code, offset, loop_variables);
    CallPath& path = paths_.emplace_back(caller, code, offset, depth, nullptr, &site);
    path.last_loop = !site.variables.empty() ? &path : caller != nullptr ? caller->last_loop : nullptr;
    if (2 * paths_.size() > buckets_.size()) {
      buckets_.assign(2 * buckets_.size(), nullptr);
      for (const CallPath& known : paths_) bucket(known.caller, known.code, known.offset) = &known;
    }
    return bucket(caller, code, offset) = &path;
  }

  static bool matches(const CallPath* path, const CallPath* caller, PyCodeObject* code, int offset) {
    return path != nullptr && path->offset == offset && path->code == code && path->caller == caller;
  }

  const CallPath*& bucket(const CallPath* caller, PyCodeObject* code, int offset) {
    const std::uint64_t key =
        reinterpret_cast<std::uintptr_t>(caller) * 31 + reinterpret_cast<std::uintptr_t>(code) * 8191 + offset;
    for (std::size_t at = key * 0x9E3779B97F4A7C15U >> 32;; ++at) {
      const CallPath*& found = buckets_[at & (buckets_.size() - 1)];
      if (found == nullptr || matches(found, caller, code, offset)) return found;
    }
  }

  // This runs Python, and so lets other threads add paths.
  [[gnu::cold]] const Site& site_at(PyCodeObject* code, int offset, nb::handle loop_variables) {
    if (const auto known = sites_.find({code, offset}); known != sites_.end()) return known->second;
    Site site;
    site.running = nb::borrow(reinterpret_cast<PyObject*>(code));
    if (!RunningFrame::is_added(code)) {
      const Untraced untraced;
      site.code = hashable(site.running);
      for (const nb::handle item : loop_variables(site.code, offset)) {
        site.variables.emplace_back(nb::object(item[0]), nb::cast<int>(item[1]));
      }
    }
    return sites_.try_emplace({code, offset}, std::move(site)).first->second;
  }

  std::array<Latest, kDeepest> latest_{};  // by depth: the outer frames seldom change from call to call
  std::vector<const CallPath*> buckets_ = std::vector<const CallPath*>(256);
  std::deque<CallPath> paths_;
  std::map<std::pair<PyCodeObject*, int>, Site> sites_;
};

// Returns the table that takes new paths, and sets `owner` to an object that keeps it alive.
CallPaths& current_paths(nb::object& owner) {
  static CallPaths* paths = nullptr;
  static PyObject* capsule = nullptr;  // the last one is never released, as it must outlive the interpreter
  nb::object full;
  if (paths == nullptr || paths->is_full()) {
    full = nb::steal(capsule);
    paths = new CallPaths;
    capsule = nb::capsule(paths, [](void* table) noexcept { delete static_cast<CallPaths*>(table); }).release().ptr();
  }
  owner = nb::borrow(capsule);
  return *paths;
}

const CallPath* outer_loop(const CallPath* loop) { return loop->caller == nullptr ? nullptr : loop->caller->last_loop; }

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
  stack.fill(loop_variables);
  return stack;
}

void Stack::fill(nb::handle loop_variables) {
  std::array<RunningFrame, kDeepest> frames;  // innermost first
  int count = 0;
  for (RunningFrame frame = RunningFrame::of(PyThreadState_Get()); frame && count < kDeepest; frame = frame.caller()) {
    if (frame.code() != nullptr) frames[count++] = frame;
  }
  const CallPath* path = current_paths(owner_).find(std::span(frames).first(count), loop_variables);
  for (const CallPath* loop = path == nullptr ? nullptr : path->last_loop; loop != nullptr; loop = outer_loop(loop)) {
    const RunningFrame frame = frames[count - 1 - loop->depth];
    for (const Variable& target : loop->site->variables) {
      PyObject* value = target.in(frame);
      values_.push_back(nb::borrow(value != nullptr && is_plain(value) ? value : nullptr));
    }
  }
  path_ = path;
}

void Stack::clear() {
  path_ = nullptr;
  owner_.reset();
  values_.clear();
}

nb::list Stack::frames() const {
  nb::list frames;
  auto value = values_.begin();
  for (const CallPath* path = path_; path != nullptr; path = path->caller) {
    if (!path->site->code.is_valid()) continue;
    const nb::dict variables;
    for (const Variable& target : path->site->variables) {
      if (value->is_valid()) variables[target.name] = *value;
      ++value;
    }
    frames.append(nb::make_tuple(path->site->code, path->offset, variables));
  }
  return frames;
}

}  // namespace firstfault::python
