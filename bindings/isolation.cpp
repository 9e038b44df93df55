// Binds the isolation of a replay, and the hook that checks each of its lines.
#include "firstfault/isolation.h"

#include <malloc.h>
#include <nanobind/nanobind.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <unordered_map>

#include "os.h"

namespace nb = nanobind;

namespace firstfault::python {
namespace {

using isolation::WriteGuard;

[[maybe_unused]] constexpr int kLeastMappedBytes = 1 << 20;

std::vector<std::string> texts_of(const std::vector<nb::bytes>& paths) {
  std::vector<std::string> texts(paths.size());
  std::ranges::transform(paths, texts.begin(), text_of);
  return texts;
}

// Does as os.fork(), but isolates the child before the program's own fork hooks run in it. It gives the process id, and
// in the child also whether the kernel redirects its writes.
std::pair<pid_t, bool> fork_isolated(int keep, const nb::bytes& scratch, const std::vector<nb::bytes>& writable) {
#if defined(__GLIBC__)
  malloc_trim(0);  // the child would copy each free page that it used, beside the original
#endif
  PyOS_BeforeFork();
  const pid_t child = isolation::fork_detached(keep);
  if (child != 0) {
    PyOS_AfterFork_Parent();
    return {child, false};
  }
#if defined(__GLIBC__)
  // In the heap, small blocks soon cut a freed tensor's room too short for the next, and each replay would add its own.
  mallopt(M_MMAP_THRESHOLD, kLeastMappedBytes);
#endif
  const bool redirected = isolation::redirect_writes(text_of(scratch), texts_of(writable));
  PyOS_AfterFork_Child();
  return {0, redirected};
}

// Calls a checker before each line of the functions that have one, and tells the guard when the thread is inside one.
// The guard is paused inside a function whose checker is `...`. Unlike a function given to sys.settrace, this stays on
// after it has raised, so that `except` and `finally` blocks are checked too.
class LineHook {
 public:
  LineHook(nb::object guard, nb::object checker_for)
      : owner_(std::move(guard)), guard_(nb::cast<WriteGuard&>(owner_)), checker_for_(std::move(checker_for)) {}

  static int on_event(PyObject* capsule, PyFrameObject* frame, int event, PyObject* /*argument*/) {
    auto& hook = *static_cast<LineHook*>(PyCapsule_GetPointer(capsule, nullptr));
    try {
      if (event == PyTrace_CALL) hook.enter(frame);
      if (event == PyTrace_RETURN) hook.leave();
      if (event == PyTrace_LINE) hook.check(frame);
    } catch (nb::python_error& error) {
      error.restore();
      return -1;
    }
    return 0;
  }

 private:
  static bool is_exempt(nb::handle checker) { return checker.ptr() == Py_Ellipsis; }

  nb::handle checker_of(PyFrameObject* frame) {
    const nb::object code = nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)));
    auto known = checkers_.find(code.ptr());
    if (known == checkers_.end()) known = checkers_.try_emplace(code.ptr(), code, checker_for_(code)).first;
    return known->second.second.is_none() ? nb::handle() : nb::handle(known->second.second);
  }

  void enter(PyFrameObject* frame) {
    calls_.emplace_back();
    if (guard_.is_paused()) return;
    const nb::handle checker = calls_.back() = checker_of(frame);
    if (checker) is_exempt(checker) ? guard_.pause() : guard_.enter();
  }

  void leave() {
    if (calls_.empty()) return;  // the call began before the hook was set
    if (const nb::handle checker = calls_.back()) is_exempt(checker) ? guard_.resume() : guard_.leave();
    calls_.pop_back();
  }

  void check(PyFrameObject* frame) {
    if (calls_.empty() || !calls_.back() || guard_.is_paused()) return;
    calls_.back()(nb::handle(reinterpret_cast<PyObject*>(frame)));
  }

  nb::object owner_;
  WriteGuard& guard_;
  nb::object checker_for_;
  std::unordered_map<PyObject*, std::pair<nb::object, nb::object>> checkers_;  // the code, and its checker
  std::vector<nb::handle> calls_;                                              // the checker of each call under way
};

}  // namespace

void bind_isolation(nb::module_& module) {
  module.def("fork_isolated", fork_isolated);
  // For a whole program that this thread is about to start, which may have to download its data.
  module.def("redirect_writes", [](const nb::bytes& scratch, const std::vector<nb::bytes>& writable) {
    return isolation::redirect_writes(text_of(scratch), texts_of(writable), true);
  });
  module.def(
      "trace_lines",
      [](nb::object guard, nb::object checker_for) {
        const nb::capsule hook(new LineHook(std::move(guard), std::move(checker_for)),
                               [](void* owned) noexcept { delete static_cast<LineHook*>(owned); });
        PyEval_SetTrace(LineHook::on_event, hook.ptr());
      },
      nb::sig("def trace_lines(guard: WriteGuard, checker_for: Callable[[CodeType], object], /) -> None"));
  nb::class_<WriteGuard>(module, "WriteGuard")
      .def("__init__", [](WriteGuard* guard,
                          const std::vector<nb::bytes>& writable) { new (guard) WriteGuard(texts_of(writable)); })
      .def_prop_ro("is_active", &WriteGuard::is_active)
      .def_prop_ro("is_paused", &WriteGuard::is_paused)
      .def_prop_ro("depth", &WriteGuard::depth)
      .def_prop_ro("refused",
                   [](const WriteGuard& guard) {
                     const std::string text = guard.refused();
                     return nb::bytes(text.data(), text.size());
                   })
      .def("pause", &WriteGuard::pause)
      .def("resume", &WriteGuard::resume)
      .def("release", &WriteGuard::release);
}

}  // namespace firstfault::python
