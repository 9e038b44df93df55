// Binds the supervisor of the watched program.
#include "firstfault/supervise.h"

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "os.h"

namespace nb = nanobind;

namespace firstfault::python {
namespace {

std::vector<std::string> texts_of(const nb::list& words) {
  std::vector<std::string> texts;
  texts.reserve(words.size());
  for (const nb::handle word : words) texts.push_back(text_of(nb::cast<nb::bytes>(word)));
  return texts;
}

}  // namespace

void bind_supervise(nb::module_& module) {
  nb::class_<Supervisor>(module, "Supervisor")
      .def(
          "__init__",
          [](Supervisor* self, const nb::list& command, const nb::list& environment) {
            try {
              new (self) Supervisor(texts_of(command), texts_of(environment));
            } catch (const std::system_error& error) {
              raise_os_error(error);
            }
          },
          nb::sig("def __init__(self, command: list[bytes], environment: list[bytes], /) -> None"))
      .def("wait",
           [](Supervisor& self, int milliseconds) -> std::optional<int> {
             const std::optional<Exit> exit = self.wait(std::chrono::milliseconds(milliseconds));
             if (!exit) return std::nullopt;
             return exit->signal != 0 ? -exit->signal : exit->status;
           })
      .def("signal_all", &Supervisor::signal_all)
      .def("bytes_written", &Supervisor::bytes_written);
  module.def("proc_folder", &proc_folder, nb::arg("pid"), nb::arg("thread") = 0);
  module.def("descendants", &descendants);
  module.def("die_by", &die_by, nb::sig("def die_by(signal: int, /) -> NoReturn"));
}

}  // namespace firstfault::python
