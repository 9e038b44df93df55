#include "tape/thunks.h"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <deque>
#include <utility>

#include "tape/tape.h"
#include "tape/tracked.h"

using namespace nanobind::literals;

namespace firstfault::python {
namespace {

// Names a function for the tape. The reference is never released, as a thunk may run until the interpreter is gone.
struct Subject {
  PyObject* function = nullptr;
  unsigned traits = 0;
};

Subject subject_of(nb::handle function, unsigned traits) { return {Py_NewRef(function.ptr()), traits}; }

// Refers to the rest of a call, so that all thunks share one copy of the code around it.
class Continuation {
 public:
  template <class Run>
  explicit Continuation(const Run& run)
      : run_(&run), call_([](const void* own) -> PyObject* { return (*static_cast<const Run*>(own))(); }) {}
  PyObject* operator()() const { return call_(run_); }

 private:
  const void* run_;
  PyObject* (*call_)(const void*);
};

[[gnu::noinline]] PyObject* observe(const Invocation& call, Continuation run) {
  Tape* tape = Tape::for_function();
  if (!TrackedWrite::is_possible(call.traits, call.kwargs)) [[likely]] {
    return tape == nullptr ? run() : tape->call(call, run);
  }
  TrackedWrite write(call);
  PyObject* result = tape == nullptr ? run() : tape->call(call, run);
  if (result != nullptr) write.note();
  return result;
}

// Every hooked call passes through here, on any thread and at any depth. Most are inside a module or an optimizer.
template <class Run>
[[gnu::always_inline]] inline PyObject* intercept(const Subject& subject, PyObject* self,
                                                  std::span<PyObject* const> args, PyObject* kwargs, const Run& run) {
  if (!Tape::is_any_listening() && !TrackedWrite::is_possible(subject.traits, kwargs)) return run();
  return observe({Kind::function, subject.function, subject.traits, self, args, kwargs}, Continuation(run));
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

constexpr int kConventions = METH_VARARGS | METH_KEYWORDS | METH_NOARGS | METH_O | METH_FASTCALL | METH_METHOD;
constexpr int kWithKeywords = METH_VARARGS | METH_KEYWORDS;

// A method table stores functions of every convention under one type.
template <class To, class From>
To convert(From function) {
  return reinterpret_cast<To>(reinterpret_cast<void (*)()>(function));
}

// Holds a function's row of its method table, as it was.
struct Function {
  PyMethodDef original;
  Subject subject;

  [[nodiscard]] int convention() const { return original.ml_flags & kConventions; }
  PyObject* operator()(PyObject* self, PyObject* args, PyObject* kwargs) const {
    if (convention() != kWithKeywords) return original.ml_meth(self, args);
    return convert<PyCFunctionWithKeywords>(original.ml_meth)(self, args, kwargs);
  }
};

// Free functions, such as `torch.add`. Python hashes one by the pointer in its row, so changing that would lose it in
// every dictionary that has it, Dynamo's too. The object's `vectorcall` is set instead, which Python tries first.

PyObject* call_function(PyObject* callable, PyObject* const* given, std::size_t flags, PyObject* names) {
  const auto& function = *reinterpret_cast<const Function*>(reinterpret_cast<PyCFunctionObject*>(callable)->m_ml);
  const std::span<PyObject* const> positional(given, PyVectorcall_NARGS(flags));
  const nb::object args = nb::steal(PyTuple_New(std::ssize(positional)));
  if (!args.is_valid()) return nullptr;
  for (Py_ssize_t i = 0; PyObject* value : positional) PyTuple_SET_ITEM(args.ptr(), i++, Py_NewRef(value));
  nb::object kwargs;
  if (names != nullptr && PyTuple_GET_SIZE(names) > 0) {
    kwargs = nb::steal(PyDict_New());
    for (PyObject* const* value = given + positional.size(); PyObject* name : items_of(names)) {
      if (!kwargs.is_valid() || PyDict_SetItem(kwargs.ptr(), name, *value++) != 0) return nullptr;
    }
    if (function.convention() != kWithKeywords) return PyCFunction_Type.tp_call(callable, args.ptr(), kwargs.ptr());
  }
  return intercept(function.subject, nullptr, positional, kwargs.ptr(),
                   [&] { return function(PyCFunction_GET_SELF(callable), args.ptr(), kwargs.ptr()); });
}

bool hook_function(nb::handle function, unsigned traits) {
  static auto& functions = *new std::deque<Function>;
  if (!PyCFunction_CheckExact(function.ptr())) return false;
  auto* object = reinterpret_cast<PyCFunctionObject*>(function.ptr());
  if ((object->m_ml->ml_flags & METH_VARARGS) == 0 || object->vectorcall != nullptr) {
    return object->vectorcall == call_function;
  }
  object->m_ml = &functions.emplace_back(*object->m_ml, subject_of(function, traits)).original;
  object->vectorcall = call_function;
  return true;
}

// Methods. Python makes a new object whenever one is bound, so the pointer in the table itself is swapped. It tells a C
// function nothing about which method is meant, so each has a thunk of its own.

constexpr std::size_t kKeywordMethods = 896, kOtherMethods = 384;
std::array<Function, kKeywordMethods + kOtherMethods> methods;

[[gnu::noinline]] PyObject* call_method(PyObject* self, PyObject* given, PyObject* kwargs, const Function& method) {
  const auto args = method.convention() == METH_O ? std::span<PyObject* const>(&given, 1) : items_of(given);
  return intercept(method.subject, self, args, kwargs, [&] { return method(self, given, kwargs); });
}

template <std::size_t Index>
PyObject* with_keywords(PyObject* self, PyObject* args, PyObject* kwargs) {
  return call_method(self, args, kwargs, methods[Index]);
}

template <std::size_t Index>
PyObject* without_keywords(PyObject* self, PyObject* args) {
  return call_method(self, args, nullptr, methods[kKeywordMethods + Index]);
}

constexpr auto kKeywordThunks = []<std::size_t... Index>(std::index_sequence<Index...>) {
  return std::array<PyCFunctionWithKeywords, kKeywordMethods>{with_keywords<Index>...};
}(std::make_index_sequence<kKeywordMethods>());
constexpr auto kOtherThunks = []<std::size_t... Index>(std::index_sequence<Index...>) {
  return std::array<PyCFunction, kOtherMethods>{without_keywords<Index>...};
}(std::make_index_sequence<kOtherMethods>());

// Returns a method's row of its table, or null unless that can be changed.
PyMethodDef* row_of(nb::handle method) {
  if (!Py_IS_TYPE(method.ptr(), &PyMethodDescr_Type)) return nullptr;
  PyMethodDef* row = reinterpret_cast<PyMethodDescrObject*>(method.ptr())->d_method;
  return is_writable(static_cast<void*>(&row->ml_meth)) ? row : nullptr;
}

bool hook_method(nb::handle method, unsigned traits) {
  static std::size_t keyword_count = 0, other_count = 0;
  PyMethodDef* row = row_of(method);
  if (row == nullptr) return false;
  const int convention = row->ml_flags & kConventions;
  if (convention == kWithKeywords && keyword_count < kKeywordMethods) {
    methods[keyword_count] = {*row, subject_of(method, traits)};
    row->ml_meth = convert<PyCFunction>(kKeywordThunks[keyword_count++]);
    return true;
  }
  if ((convention != METH_VARARGS && convention != METH_NOARGS && convention != METH_O) ||
      other_count == kOtherMethods) {
    return false;
  }
  methods[kKeywordMethods + other_count] = {*row, subject_of(method, traits)};
  row->ml_meth = kOtherThunks[other_count++];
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
  if (definition->get == nullptr || !is_writable(definition) ||
      !is_writable(static_cast<void*>(&definition->closure))) {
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

bool hook_indexing(const nb::type_object& base, unsigned getter_traits, unsigned setter_traits) {
  PyMappingMethods* slots = reinterpret_cast<PyTypeObject*>(base.ptr())->tp_as_mapping;
  const std::array<nb::object, 3> wrappers{base.attr("__getitem__"), base.attr("__setitem__"),
                                           base.attr("__delitem__")};
  const auto is_wrapper = [](const nb::object& method) { return Py_IS_TYPE(method.ptr(), &PyWrapperDescr_Type); };
  if (slots == nullptr || indexing.get != nullptr || !std::ranges::all_of(wrappers, is_wrapper) ||
      !is_writable(static_cast<void*>(&slots->mp_subscript))) {
    return false;
  }
  indexing = {slots->mp_subscript, slots->mp_ass_subscript, subject_of(wrappers[0], getter_traits),
              subject_of(wrappers[1], setter_traits)};
  for (const nb::object& method : wrappers) {
    reinterpret_cast<PyWrapperDescrObject*>(method.ptr())->d_wrapped =
        method.is(wrappers[0]) ? reinterpret_cast<void*>(get_item) : reinterpret_cast<void*>(set_item);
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
  const nb::object options = nb::steal(
      Py_BuildValue("{sOsO}", "create_graph", given[kCreateGraph], accumulates ? "inputs" : "allow_unused",
                    accumulates ? (PyObject_Length(given[kInputs]) > 0 ? given[kInputs] : Py_None) : Py_True));
  if (!options.is_valid()) return nullptr;
  const std::array<PyObject*, 2> others{accumulates ? given[kGradients] : given[kInputs], given[kGradients]};
  const auto positional = std::span(others).first(accumulates ? 1 : 2);
  return tape->call({Kind::function, subject.function, subject.traits, given[kRoots], positional, options.ptr()}, run);
}

bool hook_engine(nb::handle method, nb::handle backward, nb::handle grad) {
  PyMethodDef* row = row_of(method);
  if (row == nullptr || (row->ml_flags & kConventions) != kWithKeywords || engine.original != nullptr) return false;
  engine = {convert<PyCFunctionWithKeywords>(row->ml_meth), subject_of(backward, kBackward),
            subject_of(grad, kDifferentiates)};
  row->ml_meth = convert<PyCFunction>(run_backward);
  return true;
}

}  // namespace

void bind_thunks(nb::module_& module) {
  module.def("hook_function", &hook_function, "function"_a, "traits"_a);
  module.def("hook_method", &hook_method, "method"_a, "traits"_a);
  module.def("hook_attribute", &hook_attribute, "descriptor"_a.none(), "getter_traits"_a, "setter_traits"_a);
  module.def("hook_indexing", &hook_indexing, "base"_a, "getter_traits"_a, "setter_traits"_a);
  module.def("hook_engine", &hook_engine, "method"_a.none(), "backward"_a, "grad"_a);
}

}  // namespace firstfault::python
