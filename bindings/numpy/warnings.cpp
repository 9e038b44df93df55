// Catches NumPy's floating-point warnings, and traces the lines that run after one.
//
// np.seterrcall would listen_to_numpy of them too, but it is per thread, shows in np.geterr, and takes the place of the
// warning. So NumPy's own call of PyErr_WarnEx is redirected, which changes nothing that the program can see.
#include <nanobind/nanobind.h>

#include <cfenv>
#include <chrono>
#include <cstdint>
#include <string_view>
#include <unordered_map>

#include "firstfault/imports.h"
#include "tape/stack.h"
#include "tape/torch_api.h"

using namespace nanobind::literals;

namespace firstfault::python {
namespace {

using Clock = std::chrono::steady_clock;

enum class LineEvent : std::uint8_t { call, line, leave, tired };

constexpr int kFramesOfSite = 8;
constexpr std::size_t kMostSites = 1024;

// These references are never given up: NumPy may warn until the interpreter is gone.
PyObject* listener = nullptr;
PyObject* follower = nullptr;

thread_local bool busy = false;
thread_local const void* skipped_frame = nullptr;
thread_local std::int64_t events_left = 0;

std::unordered_map<std::uint64_t, Clock::time_point>& muted_until() {
  static auto& sites = *new std::unordered_map<std::uint64_t, Clock::time_point>;
  return sites;
}

// The program's own tracer or profiler is not shown our frames.
void set_untraced(bool untraced) {
  PyThreadState* thread = PyThreadState_Get();
#if PY_VERSION_HEX >= 0x030B0000
  (untraced ? PyThreadState_EnterTracing : PyThreadState_LeaveTracing)(thread);
#else
  thread->tracing += untraced ? 1 : -1;
#endif
}

// Runs our own code, and keeps the flags for NumPy. Returns false, with the Python error set, only for Ctrl-C and the
// like.
template <class Body>
bool unnoticed(Body body) {
  std::fexcept_t flags{};
  std::fegetexceptflag(&flags, FE_ALL_EXCEPT);
  busy = true;
  set_untraced(true);
  bool go_on = true;
  try {
    body();
  } catch (nb::python_error& error) {
    go_on = error.matches(PyExc_Exception);
    if (!go_on) error.restore();
  } catch (const std::exception&) {
    PyErr_Clear();
  }
  set_untraced(false);
  busy = false;
  std::fesetexceptflag(&flags, FE_ALL_EXCEPT);
  return go_on;
}

// One helper may be harmless for one caller and not for another, so the callers are part of a site.
std::uint64_t site_of(std::string_view message) {
  std::uint64_t site = std::hash<std::string_view>()(message);
  nb::object current = nb::borrow(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  for (int depth = 0; depth < kFramesOfSite && current.is_valid(); ++depth) {
    auto* frame = reinterpret_cast<PyFrameObject*>(current.ptr());
    const nb::object code = nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)));
    site = (site * 1000003 + reinterpret_cast<std::uintptr_t>(code.ptr())) * 8191 + offset_of(frame);
    current = nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetBack(frame)));
  }
  return muted_until().size() < kMostSites || muted_until().contains(site) ? site : 0;
}

int warn(PyObject* category, const char* message, Py_ssize_t level) {
  if (PyErr_WarnEx(category, message, level) < 0) return -1;
  const std::string_view text = message;
  if (listener == nullptr || busy || category != PyExc_RuntimeWarning || text.starts_with("underflow") ||
      text.find(" encountered in ") == std::string_view::npos) {
    return 0;
  }
  const bool go_on = unnoticed([&] {
    const std::uint64_t site = site_of(text);
    if (Clock::now() < muted_until()[site]) return;
    const std::chrono::duration<double> pause(nb::cast<double>(nb::borrow(listener)(message, site)));
    muted_until()[site] = Clock::now() + std::chrono::duration_cast<Clock::duration>(pause);
  });
  return go_on ? 0 : -1;
}

int trace(PyObject*, PyFrameObject* frame, int what, PyObject* value) {
  if (busy || (what != PyTrace_CALL && what != PyTrace_LINE && what != PyTrace_RETURN)) return 0;
  LineEvent event = what == PyTrace_CALL ? LineEvent::call : what == PyTrace_LINE ? LineEvent::line : LineEvent::leave;
  if (--events_left < 0) {
    event = LineEvent::tired;
  } else if (skipped_frame != nullptr && (event != LineEvent::leave || frame != skipped_frame)) {
    return 0;
  }
  const bool go_on = unnoticed([&] {
    skipped_frame = nullptr;
    const nb::handle where = reinterpret_cast<PyObject*>(frame);
    const nb::object skip = nb::borrow(follower)(event, where, nb::handle(value == nullptr ? Py_None : value));
    if (!skip.is_none()) skipped_frame = skip.ptr();
  });
  return go_on ? 0 : -1;
}

void replace(PyObject*& slot, nb::handle callback) {
  const nb::object old = nb::steal(slot);
  slot = callback.is_none() ? nullptr : callback.inc_ref().ptr();
}

bool listen_to_numpy(nb::handle array_type, nb::handle callback) {
  // NumPy's array type is a static object of the library that does its arithmetic.
  static const bool redirected = redirect_import(array_type.ptr(), "PyErr_WarnEx", reinterpret_cast<void*>(warn));
  replace(listener, callback);
  muted_until().clear();
  return redirected;
}

// Traces lines with no object for sys.gettrace to give, and none of the copying of locals that sys.settrace does.
bool follow_lines(nb::handle callback, nb::handle skip, std::int64_t events) {
  const Py_tracefunc present = PyThreadState_Get()->c_tracefunc;
  if (present != nullptr && present != trace) return false;
  replace(follower, callback);
  skipped_frame = skip.is_none() ? nullptr : skip.ptr();
  if (present == trace) return true;
  events_left = events;
  PyEval_SetTrace(trace, nullptr);
  return true;
}

void stop_following() {
  if (PyThreadState_Get()->c_tracefunc == trace) PyEval_SetTrace(nullptr, nullptr);
}

void call_in_main_thread(nb::handle callback) {
  const auto call = [](void* raw) {
    const nb::object owned = nb::steal(static_cast<PyObject*>(raw));
    return busy || unnoticed([&] { owned(); }) ? 0 : -1;
  };
  if (Py_AddPendingCall(call, callback.inc_ref().ptr()) != 0) callback.dec_ref();
}

}  // namespace

void bind_numpy_warnings(nb::module_& module) {
  nb::enum_<LineEvent>(module, "LineEvent")
      .value("call", LineEvent::call)
      .value("line", LineEvent::line)
      .value("leave", LineEvent::leave)
      .value("tired", LineEvent::tired);
  module.def("listen_to_numpy", &listen_to_numpy, "array_type"_a, "listener"_a.none(),
             nb::sig("def listen_to_numpy(array_type: type, listener: Callable[[str, int], float] | None) -> bool"));
  module.def("follow_lines", &follow_lines, "follower"_a, "skip"_a.none(), "events"_a,
             nb::sig("def follow_lines(follower: Callable[[LineEvent, FrameType, Any], FrameType | None], skip: "
                     "FrameType | None, events: int) -> bool"));
  module.def("stop_following", &stop_following);
  module.def("call_in_main_thread", &call_in_main_thread,
             nb::sig("def call_in_main_thread(callback: Callable[[], object], /) -> None"));
  module.def(
      "frame_variable",
      [](nb::handle frame, const nb::str& name, int index) {
        const nb::object value = variable(reinterpret_cast<PyFrameObject*>(frame.ptr()), name, index);
        return value.is_valid() ? value : nb::none();
      },
      nb::sig("def frame_variable(frame: FrameType, name: str, index: int, /) -> Any"));
}

}  // namespace firstfault::python
