// Finds the program's objects of some classes. A process that has imported a few libraries has millions to look at.
#include <nanobind/nanobind.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace nb = nanobind;

namespace firstfault::python {
namespace {

// The collector keeps each generation as a ring, through a link that lies just before each object.
struct Link {
  const Link* next;
  std::uintptr_t previous_and_flags;
};

struct Generation {
  Link ring;
  int threshold;
  int count;
};

// Returns the collector's generations, or none unless this interpreter is seen to lay them out as above.
std::span<const Generation> generations(nb::handle gc) {
#if defined(Py_GIL_DISABLED) || (PY_VERSION_HEX >= 0x030E0000 && PY_VERSION_HEX < 0x030F0000)
  return {};  // the first has no rings, and Python 3.14 keeps flags in `next`
#else
  const nb::tuple thresholds(gc.attr("get_threshold")());
  const nb::list youngest;  // a new object is the last of the first ring
  const Link* link = reinterpret_cast<const Link*>(youngest.ptr()) - 1;
  const std::span found(reinterpret_cast<const Generation*>(link->next), thresholds.size());
  for (std::size_t i = 0; i < found.size(); ++i) {
    if (found[i].threshold != nb::cast<int>(thresholds[i])) return {};
  }
  return found;
#endif
}

nb::list find_instances(const nb::args& classes) {
  std::vector<PyTypeObject*> wanted;
  for (const nb::handle type : classes) {
    if (!type.is_type()) throw nb::type_error("find_instances takes classes");
    wanted.push_back(reinterpret_cast<PyTypeObject*>(type.ptr()));
  }
  nb::list found;
  const auto look_at = [&](nb::handle object) {
    const auto is_its = [&object](PyTypeObject* type) { return PyObject_TypeCheck(object.ptr(), type) != 0; };
    if (std::ranges::any_of(wanted, is_its)) found.append(object);
  };
  // gc.get_objects writes to the reference count of every object, which on either side of a fork copies the heap.
  const nb::module_ gc = nb::module_::import_("gc");
  const std::span<const Generation> all = generations(gc);
  for (const Generation& generation : all) {
    for (const Link* link = generation.ring.next; link != &generation.ring; link = link->next) {
      look_at(reinterpret_cast<const PyObject*>(link + 1));
    }
  }
  if (all.empty()) {
    for (const nb::handle object : gc.attr("get_objects")()) look_at(object);
  }
  return found;
}

}  // namespace

void bind_find_instances(nb::module_& module) { module.def("find_instances", &find_instances); }

}  // namespace firstfault::python
