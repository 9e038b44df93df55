// Keeps a thread's trap armed just while it may be in the user's native code. Python's profiling hook says when that
// is, and so the threads and signal handlers of other libraries never see an armed thread.
#include "firstfault/trap.h"

#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

// Python 3.10 declares frames here, and only after Python.h.
#include <frameobject.h>

#include <algorithm>
#include <unordered_map>

#include "firstfault/symbols.h"
#include "os.h"
#include "text.h"

namespace nb = nanobind;

namespace firstfault::python {
namespace {

enum class Code : std::uint8_t { users, foreign, gateway };  // a gateway calls the user's code through a library's

struct Watch {
  std::vector<std::string> foreign_files, gateways;
  nb::object announce, set_compiler;
  std::unordered_map<PyObject*, Code> files;  // holds a reference to each name
  std::unordered_map<const void*, bool> foreign_functions;
  std::size_t announced = 0;

  Code code_of(PyFrameObject* frame) {
    const nb::object code = nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)));
    const nb::handle file = reinterpret_cast<PyCodeObject*>(code.ptr())->co_filename;
    if (const auto known = files.find(file.ptr()); known != files.end()) return known->second;
    const std::string path = utf8(nb::borrow<nb::str>(file));
    const auto matches = [&](const std::string& text) { return path.find(text) != std::string::npos; };
    const bool installed = matches("-packages/");
    const bool foreign = std::ranges::any_of(foreign_files, [&](const std::string& text) {
      return matches(text) && (!installed || text.find("-packages/") != std::string::npos);
    });
    const Code kind = std::ranges::any_of(gateways, matches) ? Code::gateway : foreign ? Code::foreign : Code::users;
    return files[file.inc_ref().ptr()] = kind;
  }

  bool is_users(PyObject* function) {
    if (!PyCFunction_Check(function)) return false;
    const auto* address = reinterpret_cast<const void*>(PyCFunction_GET_FUNCTION(function));
    const auto [known, is_new] = foreign_functions.try_emplace(address);
    if (is_new) known->second = trap::is_foreign(address);
    return !known->second;
  }

  bool wants_trap(PyFrameObject* frame, int event, PyObject* argument) {
    if (event == PyTrace_C_CALL) return is_users(argument) || code_of(frame) == Code::gateway;
    if (event != PyTrace_RETURN) return code_of(frame) != Code::foreign;
    const nb::object caller = nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetBack(frame)));
    return caller.is_valid() && code_of(reinterpret_cast<PyFrameObject*>(caller.ptr())) != Code::foreign;
  }

  // With torch.compile switched off, which would otherwise compile the callback.
  void announce_sites(PyFrameObject* frame) {
    trap::disarm();
    const nb::object compiler = set_compiler(nb::none());
    try {
      while (announced < trap::site_count()) announce(announced++, nb::handle(reinterpret_cast<PyObject*>(frame)));
    } catch (const nb::python_error&) {
      set_compiler(compiler);
      throw;
    }
    set_compiler(compiler);
  }
};

Watch* watch = nullptr;  // never freed, as the hook runs until the interpreter is gone

int on_event(PyObject* /*unused*/, PyFrameObject* frame, int event, PyObject* argument) try {
  if (watch->announced < trap::site_count()) watch->announce_sites(frame);
  watch->wants_trap(frame, event, argument) ? trap::arm() : trap::disarm();
  return 0;
} catch (nb::python_error& error) {
  trap::disarm();
  if (error.matches(PyExc_Exception)) return 0;
  error.restore();  // Ctrl-C
  return -1;
} catch (const std::exception&) {
  return 0;
}

nb::bytes bytes_of(const std::string& text) { return nb::bytes(text.data(), text.size()); }

nb::tuple describe_site(std::size_t number) {
  const trap::Site site = trap::site(number);
  nb::list stack;
  for (const CodeAddress& place : locate(site.stack))
    stack.append(nb::make_tuple(bytes_of(place.module), place.offset));
  return nb::make_tuple(site.operation, stack);
}

nb::list frames_of(const nb::list& stack) {
  std::vector<CodeAddress> addresses;
  for (const nb::handle place : stack) {
    addresses.push_back({text_of(nb::cast<nb::bytes>(place[0])), nb::cast<std::uint64_t>(place[1])});
  }
  nb::list frames;
  for (const NativeFrame& frame : symbolize(addresses)) {
    frames.append(nb::make_tuple(bytes_of(frame.function), bytes_of(frame.file), bytes_of(frame.address.module),
                                 frame.line, frame.runtime));
  }
  return frames;
}

}  // namespace

void bind_trap(nb::module_& module) {
  module.def(
      "prepare_traps",
      [](std::vector<std::string> libraries, std::vector<std::string> files, std::vector<std::string> gateways,
         nb::object announce, nb::object set_compiler) {
        watch = new Watch{std::move(files), std::move(gateways), std::move(announce), std::move(set_compiler), {}, {}};
        return trap::prepare(std::move(libraries));
      },
      nb::sig("def prepare_traps(libraries: list[str], files: list[str], gateways: list[str], announce: Callable[[int, "
              "Any], None], set_compiler: Callable[[Any], object], /) -> bool"));
  module.def("trap_this_thread", [] {
    if (watch != nullptr) PyEval_SetProfile(on_event, nullptr);
  });
  module.def("trap_counts", [] {
    std::vector<std::uint64_t> counts(trap::site_count());
    for (std::size_t number = 0; number < counts.size(); ++number) counts[number] = trap::site(number).count;
    return counts;
  });
  module.def("trap_site", describe_site,
             nb::sig("def trap_site(number: int, /) -> tuple[str, list[tuple[bytes, int]]]"));
  module.def(
      "trap_frames", frames_of,
      nb::sig("def trap_frames(stack: list[tuple[bytes, int]], /) -> list[tuple[bytes, bytes, bytes, int, bool]]"));
  module.def("begin_trap_experiment",
             [](const std::vector<std::size_t>& sanitized) { trap::begin_experiment(sanitized); });
  module.def("end_trap_experiment", trap::end_experiment);
}

}  // namespace firstfault::python
