#include "tape/slots.h"

#include <utility>

namespace firstfault::python {
namespace {

constexpr std::size_t kMostSpare = 1 << 13;

}  // namespace

Slots::~Slots() {
  clear();
  for (Reference* reference : latest_) Py_XDECREF(reinterpret_cast<PyObject*>(reference));
  for (Reference* reference : spare_) Py_DECREF(reinterpret_cast<PyObject*>(reference));
}

void Slots::assign(PyObject* tensor, const Slot& slot) {
  Reference* reference = reference_to(tensor);
  if (reference == nullptr) {
    Reference*& latest = latest_[next_++ % latest_.size()];
    // The program may hold one, from weakref.getweakrefs.
    if (latest != nullptr && latest->is_empty() && Py_REFCNT(reinterpret_cast<PyObject*>(latest)) == 1) {
      point(*(reference = latest), tensor);
    } else if (Reference* earlier = std::exchange(latest, reference = new_reference(tensor))) {
      older_.push_back(earlier);
    }
  }
  reference->slot = slot;
}

void Slots::erase(PyObject* tensor) {
  if (Reference* reference = reference_to(tensor)) unlink(*reference);
}

void Slots::clear() {
  filter([](PyObject* /*tensor*/, const Slot& /*slot*/) { return false; });
}

Slots::Reference* Slots::new_reference(PyObject* tensor) {
  if (!spare_.empty()) {
    Reference* reference = spare_.back();
    spare_.pop_back();
    point(*reference, tensor);
    return reference;
  }
  if (type_ == nullptr) {
    static std::array<PyType_Slot, 1> none{};
    static PyType_Spec spec{"firstfault._native.Slot", sizeof(Reference), 0, Py_TPFLAGS_DEFAULT, none.data()};
    const nb::object base = nb::module_::import_("weakref").attr("ref");
    type_ = reinterpret_cast<PyTypeObject*>(checked(PyType_FromSpecWithBases(&spec, base.ptr())).release().ptr());
  }
  PyObject* made = checked(PyObject_CallOneArg(reinterpret_cast<PyObject*>(type_), tensor)).release().ptr();
  PyObject_GC_UnTrack(made);  // it has no callback, and so refers to nothing
  auto* reference = reinterpret_cast<Reference*>(made);
  reference->owner = this;
  return reference;
}

// It goes last in the list, as Python expects the plain reference and the plain proxy to come first.
void Slots::point(Reference& reference, PyObject* tensor) {
  PyWeakReference& weak = reference.weak;
  PyWeakReference** link = references_of(tensor);
  weak.wr_prev = weak.wr_next = nullptr;
  for (; *link != nullptr; link = &(*link)->wr_next) weak.wr_prev = *link;
  weak.wr_object = tensor;
  weak.hash = -1;
  *link = &weak;
}

void Slots::unlink(Reference& reference) {
  if (reference.is_empty()) return;
  PyWeakReference& weak = reference.weak;
  (weak.wr_prev == nullptr ? *references_of(weak.wr_object) : weak.wr_prev->wr_next) = weak.wr_next;
  if (weak.wr_next != nullptr) weak.wr_next->wr_prev = weak.wr_prev;
  weak.wr_prev = weak.wr_next = nullptr;
  weak.wr_object = Py_None;
}

void Slots::recycle(Reference* reference) {
  auto* object = reinterpret_cast<PyObject*>(reference);
  if (Py_REFCNT(object) == 1 && spare_.size() < kMostSpare) return spare_.push_back(reference);
  Py_DECREF(object);
}

}  // namespace firstfault::python
