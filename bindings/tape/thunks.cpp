#include "tape/thunks.h"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <deque>
#include <unordered_set>
#include <utility>

#include "tape/tape.h"

using namespace nanobind::literals;

namespace firstfault::python {
namespace {

// Names a function for the tape. The reference is never released, as a thunk may run until the interpreter is gone.
struct Subject {
  PyObject* function = nullptr;
  unsigned traits = 0;
};

Subject subject_of(nb::handle function, unsigned traits) { return {Py_NewRef(function.ptr()), traits}; }

// Every hooked call passes through here, on any thread and at any depth.
template <class Run>
PyObject* intercept(const Subject& subject, PyObject* self, std::span<PyObject* const> args, PyObject* kwargs,
                    const Run& run) {
  Tape* tape = Tape::for_function();
  return tape == nullptr ? run() : tape->call({Kind::function, subject.function, subject.traits, self, args, kwargs}, run);
}

// Runs a call whose C function returns a status.
template <class Run>
int intercept_store(const Subject& subject, PyObject* self, std::span<PyObject* const> args, const Run& run) {
  const auto store = [&] { return run() == 0 ? Py_NewRef(Py_None) : nullptr; };
  return nb::steal(intercept(subject, self, args, nullptr, store)).is_valid() ? 0 : -1;
}

// A table that was declared constant lies in read-only memory. The kernel reports that, where a store would crash.
bool is_writable(void* field) {
  static const auto page_size = static_cast<std::uintptr_t>(sysconf(_SC_PAGESIZE));
  static std::uintptr_t known_page = 0;
  const std::uintptr_t page = reinterpret_cast<std::uintptr_t>(field) / page_size;
  if (page == known_page) return true;
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) return false;
  const bool writable = write(ends[1], field, 1) == 1 && read(ends[0], field, 1) == 1;
  for (const int end : ends) close(end);
  if (writable) known_page = page;
  return writable;
}

// Functions and methods. Python passes a C function nothing that says which one it is, so each has a thunk of its own.

constexpr std::size_t kMostFunctions = 3072;
constexpr int kConventions = METH_VARARGS | METH_KEYWORDS | METH_NOARGS | METH_O | METH_FASTCALL | METH_METHOD;

struct Function {
  PyCFunction original;
  Subject subject;
  int convention;
  bool is_method;
};

std::array<Function, kMostFunctions> functions;

[[gnu::noinline]] PyObject* call_function(PyObject* self, PyObject* given, PyObject* kwargs, const Function& function) {
  const auto args = function.convention == METH_O ? std::span<PyObject* const>(&given, 1) : items_of(given);
  return intercept(function.subject, function.is_method ? self : nullptr, args, kwargs, [&] {
    if ((function.convention & METH_KEYWORDS) == 0) return function.original(self, given);
    return reinterpret_cast<PyCFunctionWithKeywords>(reinterpret_cast<void (*)()>(function.original))(self, given, kwargs);
  });
}

template <std::size_t Index>
PyObject* with_keywords(PyObject* self, PyObject* args, PyObject* kwargs) {
  return call_function(self, args, kwargs, functions[Index]);
}

template <std::size_t Index>
PyObject* without_keywords(PyObject* self, PyObject* args) {
  return call_function(self, args, nullptr, functions[Index]);
}

// Nearly all take keywords, and get the first thunks. The others get the last ones.
constexpr std::size_t kWithoutKeywords = 512, kWithKeywords = kMostFunctions - kWithoutKeywords;
constexpr auto kKeywordThunks = []<std::size_t... Index>(std::index_sequence<Index...>) {
  return std::array<PyCFunctionWithKeywords, kWithKeywords>{with_keywords<Index>...};
}(std::make_index_sequence<kWithKeywords>());
constexpr auto kPlainThunks = []<std::size_t... Index>(std::index_sequence<Index...>) {
  return std::array<PyCFunction, kWithoutKeywords>{without_keywords<kWithKeywords + Index>...};
}(std::make_index_sequence<kWithoutKeywords>());

PyMethodDef* definition_of(PyObject* function) {
  if (PyCFunction_Check(function)) return reinterpret_cast<PyCFunctionObject*>(function)->m_ml;
  return Py_IS_TYPE(function, &PyMethodDescr_Type) ? reinterpret_cast<PyMethodDescrObject*>(function)->d_method : nullptr;
}

bool hook_function(nb::handle function, unsigned traits) {
  static std::unordered_set<const PyMethodDef*> hooked;
  static std::size_t keyword_count = 0, plain_count = 0;
  PyMethodDef* definition = definition_of(function.ptr());
  if (hooked.contains(definition)) return true;
  if (definition == nullptr || !is_writable(static_cast<void*>(&definition->ml_meth))) return false;
  const int convention = definition->ml_flags & kConventions;
  const Function known{definition->ml_meth, subject_of(function, traits), convention, !PyCFunction_Check(function.ptr())};
  if (convention == (METH_VARARGS | METH_KEYWORDS) && keyword_count < kWithKeywords) {
    functions[keyword_count] = known;
    definition->ml_meth = reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(kKeywordThunks[keyword_count++]));
  } else if ((convention == METH_VARARGS || convention == METH_NOARGS || convention == METH_O) &&
             plain_count < kWithoutKeywords) {
    functions[kWithKeywords + plain_count] = known;
    definition->ml_meth = kPlainThunks[plain_count++];
  } else {
    return false;
  }
  hooked.insert(definition);
  return true;
}

// Attributes. Their getters and setters are given a closure, which says which one is meant.

struct Attribute {
  PyGetSetDef original;
  Subject getter, setter;
};

PyObject* get_attribute(PyObject* tensor, void* closure) {
  const Attribute& attribute = *static_cast<Attribute*>(closure);
  const auto run = [&] { return attribute.original.get(tensor, attribute.original.closure); };
  return attribute.getter.function == nullptr ? run() : intercept(attribute.getter, tensor, {}, nullptr, run);
}

int set_attribute(PyObject* tensor, PyObject* value, void* closure) {
  const Attribute& attribute = *static_cast<Attribute*>(closure);
  const auto run = [&] { return attribute.original.set(tensor, value, attribute.original.closure); };
  PyObject* const stored = value == nullptr ? Py_None : value;  // `del tensor.grad`
  return attribute.setter.function == nullptr ? run() : intercept_store(attribute.setter, tensor, {&stored, 1}, run);
}

bool hook_attribute(nb::handle descriptor, unsigned getter_traits, unsigned setter_traits) {
  static auto& attributes = *new std::deque<Attribute>;
  if (!Py_IS_TYPE(descriptor.ptr(), &PyGetSetDescr_Type)) return false;
  PyGetSetDef* definition = reinterpret_cast<PyGetSetDescrObject*>(descriptor.ptr())->d_getset;
  if (definition->get == nullptr || !is_writable(definition) || !is_writable(static_cast<void*>(&definition->closure))) {
    return false;
  }
  Attribute& attribute = attributes.emplace_back(*definition);
  if ((getter_traits & kIgnored) == 0) attribute.getter = subject_of(descriptor.attr("__get__"), getter_traits);
  if ((setter_traits & kIgnored) == 0) attribute.setter = subject_of(descriptor.attr("__set__"), setter_traits);
  definition->closure = &attribute;
  definition->get = get_attribute;
  if (definition->set != nullptr) definition->set = set_attribute;
  return true;
}

// Indexing. Each class has its own copy of the two pointers, and a class made later takes them from the descriptors.

struct Indexing {
  binaryfunc get = nullptr;
  objobjargproc set = nullptr;
  Subject getter, setter;
} indexing;

PyObject* get_item(PyObject* tensor, PyObject* index) {
  return intercept(indexing.getter, tensor, {&index, 1}, nullptr, [&] { return indexing.get(tensor, index); });
}

int set_item(PyObject* tensor, PyObject* index, PyObject* value) {
  const auto run = [&] { return indexing.set(tensor, index, value); };
  const std::array<PyObject*, 2> args{index, value};
  return value == nullptr ? run() : intercept_store(indexing.setter, tensor, args, run);
}

void hook_indexing_of(nb::handle type) {
  PyMappingMethods* slots = reinterpret_cast<PyTypeObject*>(type.ptr())->tp_as_mapping;
  if (slots != nullptr && slots->mp_subscript == indexing.get) slots->mp_subscript = get_item;
  if (slots != nullptr && slots->mp_ass_subscript == indexing.set) slots->mp_ass_subscript = set_item;
  const nb::object subclasses = nb::handle(reinterpret_cast<PyObject*>(&PyType_Type)).attr("__subclasses__")(type);
  for (const nb::handle subclass : subclasses) hook_indexing_of(subclass);
}

bool hook_indexing(nb::type_object base, unsigned getter_traits, unsigned setter_traits) {
  PyMappingMethods* slots = reinterpret_cast<PyTypeObject*>(base.ptr())->tp_as_mapping;
  const std::array<nb::object, 3> methods{base.attr("__getitem__"), base.attr("__setitem__"), base.attr("__delitem__")};
  const auto is_wrapper = [](const nb::object& method) { return Py_IS_TYPE(method.ptr(), &PyWrapperDescr_Type); };
  if (slots == nullptr || indexing.get != nullptr || !std::ranges::all_of(methods, is_wrapper) ||
      !is_writable(static_cast<void*>(&slots->mp_subscript))) {
    return false;
  }
  indexing = {slots->mp_subscript, slots->mp_ass_subscript, subject_of(methods[0], getter_traits),
              subject_of(methods[1], setter_traits)};
  for (const nb::object& method : methods) {
    reinterpret_cast<PyWrapperDescrObject*>(method.ptr())->d_wrapped =
        method.is(methods[0]) ? reinterpret_cast<void*>(get_item) : reinterpret_cast<void*>(set_item);
  }
  hook_indexing_of(base);
  return true;
}

// Autograd's engine. Its call is taped as the public function that made it, which is what a replay can run.

struct Engine {
  PyCFunctionWithKeywords original = nullptr;
  Subject backward, grad;
} engine;

PyObject* run_backward(PyObject* self, PyObject* args, PyObject* kwargs) {
  static PyObject* const accumulate_grad = PyUnicode_InternFromString("accumulate_grad");
  const auto run = [&] { return engine.original(self, args, kwargs); };
  enum Position : std::uint8_t { kRoots, kGradients, kKeepGraph, kCreateGraph, kInputs, kCount };
  const std::span<PyObject* const> given = items_of(args);
  Tape* tape = Tape::attached();
  if (tape == nullptr || given.size() < kCount || kwargs == nullptr) return run();
  const bool accumulates = PyDict_GetItem(kwargs, accumulate_grad) == Py_True;
  const Subject& subject = accumulates ? engine.backward : engine.grad;
  const nb::object options =
      nb::steal(Py_BuildValue("{sOsO}", "create_graph", given[kCreateGraph], accumulates ? "inputs" : "allow_unused",
                              accumulates ? (PyObject_Length(given[kInputs]) > 0 ? given[kInputs] : Py_None) : Py_True));
  if (!options.is_valid()) return nullptr;
  const std::array<PyObject*, 2> others{accumulates ? given[kGradients] : given[kInputs], given[kGradients]};
  const auto positional = std::span(others).first(accumulates ? 1 : 2);
  return tape->call({Kind::function, subject.function, subject.traits, given[kRoots], positional, options.ptr()}, run);
}

bool hook_engine(nb::handle method, nb::handle backward, nb::handle grad) {
  PyMethodDef* definition = definition_of(method.ptr());
  if (definition == nullptr || (definition->ml_flags & kConventions) != (METH_VARARGS | METH_KEYWORDS) ||
      engine.original != nullptr || !is_writable(static_cast<void*>(&definition->ml_meth))) {
    return false;
  }
  engine = {reinterpret_cast<PyCFunctionWithKeywords>(reinterpret_cast<void (*)()>(definition->ml_meth)),
            subject_of(backward, kBackward), subject_of(grad, kDifferentiates)};
  definition->ml_meth = reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(run_backward));
  return true;
}

}  // namespace

void bind_thunks(nb::module_& module) {
  module.def("hook_function", &hook_function, "function"_a, "traits"_a);
  module.def("hook_attribute", &hook_attribute, "descriptor"_a.none(), "getter_traits"_a, "setter_traits"_a);
  module.def("hook_indexing", &hook_indexing, "base"_a, "getter_traits"_a, "setter_traits"_a);
  module.def("hook_engine", &hook_engine, "method"_a.none(), "backward"_a, "grad"_a);
}

}  // namespace firstfault::python
