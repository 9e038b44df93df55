// Binds the crash log, and the forks that retry a sample.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <unistd.h>

#include <utility>

#include "crash/python_stack.h"
#include "firstfault/copies.h"
#include "firstfault/crash.h"
#include "firstfault/isolation.h"
#include "firstfault/opens.h"
#include "os.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace firstfault::python {
namespace {

using crash::CrashLog;
using crash::Evidence;
using crash::InFlight;

nb::object decoded(const std::string& text) {
  return nb::steal(PyUnicode_DecodeFSDefaultAndSize(text.data(), static_cast<Py_ssize_t>(text.size())));
}

nb::object decoded_or_none(const std::string& text) { return text.empty() ? nb::none() : decoded(text); }

nb::bytes bytes_of(const std::string& text) { return nb::bytes(text.data(), text.size()); }

nb::list native_stack(const Evidence& evidence) {
  nb::list stack;
  for (const NativeFrame& frame : symbolize(evidence.stack)) {
    const nb::dict entry;
    entry["function"] = decoded_or_none(frame.function);
    entry["file"] = decoded_or_none(frame.file);
    entry["line"] = frame.line > 0 ? nb::cast(frame.line) : nb::none();
    entry["module"] = decoded_or_none(frame.address.module);
    entry["offset"] = frame.address.offset;
    entry["inlined"] = frame.inlined;
    entry["runtime"] = frame.runtime;
    stack.append(entry);
  }
  return stack;
}

// The hooks that the program has for before a fork are left out. It would notice them here, and in the copy they could
// wait for ever for a thread that is not there. All else that PyOS_BeforeFork does is to take the import lock.
// `isolate` runs in the copy before its hooks for after a fork, and what it returns lives until they have run.
template <class Copy, class Isolate>
pid_t copy_interpreter(Copy copy, Isolate isolate) {
  const nb::module_ imports = nb::module_::import_("_imp");
  imports.attr("acquire_lock")();
  const pid_t pid = copy();
  if (pid == 0) {
    [[maybe_unused]] const auto during_hooks = isolate();
    PyOS_AfterFork_Child();
  } else {
    imports.attr("release_lock")();
  }
  return pid;
}

template <class Copy>
pid_t copy_interpreter_aside(Copy copy) {
  return copy_interpreter(copy, [] { return isolation::NothingNew(); });
}

PyObject* requested_work = nullptr;

// If another thread had the interpreter's lock, this waits for the alarm: that thread's objects may be half changed.
void call_requested_work() {
  if (Py_IsInitialized() == 0) return;
  const unsigned seconds_to_settle = alarm(1);
  PyGILState_Ensure();
  alarm(seconds_to_settle);
  PyErr_Clear();
  PyObject_CallNoArgs(requested_work);
}

void bind_crash_log(nb::module_& module) {
  nb::class_<InFlight>(module, "InFlight")
      .def_ro("index", &InFlight::index)
      .def_ro("thread", &InFlight::thread)
      .def_prop_ro("name", [](const InFlight& self) { return decoded(self.name); }, nb::sig("def name(self) -> str"));
  nb::class_<Evidence>(module, "Evidence")
      .def_ro("signal", &Evidence::signal)
      .def_ro("thread", &Evidence::thread)
      .def_ro("time_ns", &Evidence::time_ns)
      .def_ro("fatal", &Evidence::fatal)
      .def_prop_ro("depth", [](const Evidence& self) { return self.stack.size(); })
      .def_prop_ro(
          "reason", [](const Evidence& self) { return decoded(self.reason); }, nb::sig("def reason(self) -> str"))
      .def_prop_ro(
          "reason_code", [](const Evidence& self) { return decoded(self.reason_code); },
          nb::sig("def reason_code(self) -> str"))
      .def_prop_ro(
          "mapped_file", [](const Evidence& self) { return decoded_or_none(self.mapped_file); },
          nb::sig("def mapped_file(self) -> str | None"))
      .def_prop_ro("python_stack", [](const Evidence& self) { return bytes_of(self.script_stack); })
      .def("native_stack", native_stack, nb::sig("def native_stack(self) -> list[dict[str, Any]]"));
  nb::class_<CrashLog>(module, "CrashLog")
      .def("__init__",
           [](CrashLog* self, const nb::bytes& path) {
             try {
               new (self) CrashLog(text_of(path));
             } catch (const std::system_error& error) {
               raise_os_error(error);
             }
           })
      .def_prop_ro("pid", &CrashLog::pid)
      .def_prop_ro("progress", &CrashLog::progress)
      .def_prop_ro("held", &CrashLog::is_held)
      .def("note", [](const CrashLog& self, std::size_t number) { return bytes_of(self.note(number)); })
      .def("in_flight", &CrashLog::in_flight, "thread"_a = 0)
      .def("crash", &CrashLog::crash)
      .def("release", &CrashLog::release)
      .def("request_copy", &CrashLog::request_copy)
      .def("sample",
           [](CrashLog& self, int milliseconds) { return self.sample(std::chrono::milliseconds(milliseconds)); });
}

}  // namespace

void bind_sample_tracker(nb::module_& module);

void bind_crash(nb::module_& module) {
  bind_crash_log(module);
  bind_sample_tracker(module);
  module.def("open_crash_log", [](const nb::bytes& path, pid_t monitor) {
    try {
      crash::open_crash_log(text_of(path), monitor);
    } catch (const std::system_error& error) {
      raise_os_error(error);
    }
    remember_main_thread();
    crash::set_script_stack_writer(write_python_stack);
  });
  module.def("die_with_parent", &crash::die_with_parent);
  module.def("arm", &crash::arm);
  module.def("write_note",
             [](std::size_t number, const nb::bytes& note) { crash::write_note(number, {note.c_str(), note.size()}); });
  module.def("trace_opens", [](int log, const nb::bytes& original, const nb::bytes& substitute) {
    return crash::trace_opens(log, text_of(original), text_of(substitute));
  });
  module.def("copy_aside", [](std::size_t most_bytes) {
    return copy_interpreter_aside([&] { return crash::copy_aside(most_bytes); });
  });
  // The work must begin with `adopt_copy`, which does for the interpreter what `copy_aside` does.
  module.def("copy_on_request", [](nb::callable work) {
    Py_XDECREF(std::exchange(requested_work, work.release().ptr()));
    crash::copy_on_request(call_requested_work);
  });
  module.def("adopt_copy", [] { return copy_interpreter_aside([] { return 0; }); });
  module.def("copy_as_child", [](const nb::bytes& scratch, const nb::bytes& writable) {
    bool redirected = false;
    const pid_t pid = copy_interpreter(crash::copy_as_child, [&] {
      return redirected = isolation::redirect_writes(text_of(scratch), {text_of(writable)});
    });
    return std::pair(pid, redirected);
  });
}

}  // namespace firstfault::python
