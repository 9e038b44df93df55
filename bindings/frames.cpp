#include "frames.h"

#if PY_VERSION_HEX >= 0x030C0000

#include <nanobind/eval.h>
#include <nanobind/nanobind.h>

#include <stdexcept>

namespace nb = nanobind;

namespace firstfault::python {

// Returns the word of a frame at which its locals begin, by looking at a frame whose locals are known.
std::size_t RunningFrame::find_locals() {
  constexpr std::size_t kMostWords = 24;
  const nb::dict globals;
  const nb::list first, second;
  const nb::object look = nb::cpp_function([&]() -> std::size_t {
    const RunningFrame frame = of(PyThreadState_Get());
    const auto* words = reinterpret_cast<const std::uintptr_t*>(frame.frame_);
    for (std::size_t at = 0; at < kMostWords && frame.globals() == globals.ptr(); ++at) {
      if (untagged(words[at]) == first.ptr() && untagged(words[at + 1]) == second.ptr()) return at;
    }
    throw std::runtime_error("this Python's frames are not laid out as expected");
  });
  return nb::cast<std::size_t>(nb::eval("lambda first, second, look: look()", globals)(first, second, look));
}

}  // namespace firstfault::python

#endif
