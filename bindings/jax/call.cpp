#include "jax/call.h"

#include <algorithm>
#include <cstring>

#include "arrays.h"

namespace firstfault::python::jax {
namespace {

constexpr std::size_t kLargestCopy = std::size_t{16} << 20U;
constexpr std::size_t kLargestRecopied = std::size_t{64} << 10U;

std::vector<PyObject*> identities(nb::handle list) {
  PyObject** items = PySequence_Fast_ITEMS(list.ptr());
  return {items, items + PyList_GET_SIZE(list.ptr())};
}

// Finds arrays among a call's arguments. They mostly come in order, so each search begins where the last one ended.
class Finder {
 public:
  explicit Finder(std::span<PyObject* const> given) : given_(given) {}

  bool has(PyObject* array) {
    if (array == nullptr) return false;
    for (std::size_t left = given_.size(); left > 0; --left) {
      if (next_ == given_.size()) next_ = 0;
      if (given_[next_++] == array) return true;
    }
    return false;
  }

 private:
  std::span<PyObject* const> given_;
  std::size_t next_ = 0;
};

// Remembers which arrays only borrow their memory, which JAX cannot be asked. The owner refuses to close or resize
// while such an array is alive.
class Borrowers {
 public:
  static Borrowers& shared() {
    static auto& borrowers = *new Borrowers;
    return borrowers;
  }

  void add(nb::handle array) {
    if (known_.size() >= limit_) {
      std::erase_if(known_, [](const auto& entry) { return referent(entry.second.array).is_none(); });
      limit_ = 2 * known_.size() + 16;
    }
    nb::object weak = checked(PyWeakref_NewRef(array.ptr(), nullptr));
    known_[array.ptr()] = {std::move(weak), serial_ += 2};
  }

  // Returns an odd number that no other array has had, or 0 for one that owns its memory.
  [[nodiscard]] std::uintptr_t serial_of(PyObject* array) const {
    const auto found = known_.empty() ? known_.end() : known_.find(array);
    return found != known_.end() && referent(found->second.array).is(array) ? found->second.serial : 0;
  }

 private:
  struct Entry {
    nb::object array;  // a weak reference
    std::uintptr_t serial;
  };

  std::unordered_map<PyObject*, Entry> known_;
  std::size_t limit_ = 0;
  std::uintptr_t serial_ = 1;
};

// Holds the memory of a NumPy array, if that is one row-major block.
class Block {
 public:
  explicit Block(nb::handle array) : is_valid_(PyObject_GetBuffer(array.ptr(), &buffer_, PyBUF_C_CONTIGUOUS) == 0) {
    if (!is_valid_) PyErr_Clear();
  }
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;
  ~Block() {
    if (is_valid_) PyBuffer_Release(&buffer_);
  }

  [[nodiscard]] const void* data() const { return is_valid_ ? buffer_.buf : nullptr; }
  [[nodiscard]] bool has_bytes_of(const Block& other) const {
    return is_valid_ && other.is_valid_ && buffer_.len == other.buffer_.len &&
           std::memcmp(buffer_.buf, other.buffer_.buf, buffer_.len) == 0;
  }

 private:
  Py_buffer buffer_{};
  bool is_valid_;
};

bool equals_numpy(nb::handle array, nb::handle copy) {
  return array.attr("shape").equal(copy.attr("shape")) && array.attr("dtype").equal(copy.attr("dtype")) &&
         Block(array).has_bytes_of(Block(copy));
}

bool is_fixed_numpy(nb::handle array) {
  static const nb::handle base = intern("base").release(), flags = intern("flags").release(),
                          writeable = intern("writeable").release();
  return !is_true(attribute(attribute(array, flags), writeable)) && attribute(array, base).is_none();
}

}  // namespace

Call::Call(nb::object function, nb::handle args, nb::handle kwargs, nb::object statics)
    : function(std::move(function)), statics(std::move(statics)) {
  nb::object positional = nb::borrow(args);
  nb::object named = kwargs.is_valid() ? nb::borrow(kwargs) : nb::dict();
  if (PyDict_GET_SIZE(this->statics.ptr()) > 0) {
    positional = checked(PySequence_List(args.ptr()));
    named = checked(PyDict_Copy(named.ptr()));
    for (const auto [key, value] : nb::borrow<nb::dict>(this->statics)) {
      (PyLong_Check(key.ptr()) ? positional : named)[key] = nb::none();
    }
    positional = checked(PyList_AsTuple(positional.ptr()));
  }
  std::tie(arguments, structure) = Jax::shared().flatten(checked(PyTuple_Pack(2, positional.ptr(), named.ptr())));
  given = identities(arguments);
}

void Call::set_results(nb::object leaves) {
  results = std::move(leaves);
  made = identities(results);
}

void Call::keep() {
  static const nb::handle current = intern("current").release();
  Jax& jax = Jax::shared();
  stack = Stack::capture(jax.loop_variables);
  notes = attribute(jax.notes, current);
  is_repeatable = step->is_repeatable;
  for (std::size_t at = 0; at < given.size(); ++at) {
    const nb::handle argument = item(arguments, at);
    const bool is_numpy = jax.is_numpy(argument.ptr());
    const std::uintptr_t source =
        is_numpy ? reinterpret_cast<std::uintptr_t>(argument.ptr()) : Borrowers::shared().serial_of(argument.ptr());
    if (source == 0 || (is_numpy && is_fixed_numpy(argument))) continue;
    if (!is_numpy) {  // weights are known by their identity, so they stay
      const bool is_weight = std::ranges::any_of(step->trained, [at](const Slot& slot) { return slot.argument == at; });
      if (is_weight || jax.is_gone(argument.ptr()) || !jax.is_on_host(argument.ptr())) continue;
    }
    const std::size_t size = jax.bytes_of(argument.ptr());
    if (size > kLargestCopy) {
      is_repeatable = false;
      continue;
    }
    if (step->host_copies.size() < given.size()) step->host_copies.resize(given.size());
    HostCopy held = step->host_copies[at];
    const bool is_large = size > kLargestRecopied;
    if (!(is_large && held.source == source && (!is_numpy || equals_numpy(argument, held.copy)))) {
      held = {source, jax.numpy_copy(argument)};
      if (is_large) step->host_copies[at] = held;
      bytes += size;
    }
    PyList_SetItem(arguments.ptr(), static_cast<Py_ssize_t>(at), held.copy.release().ptr());
  }
}

void Call::release_unused_weights() {
  for (const Slot& slot : step->trained) {
    if (Py_REFCNT(item(arguments, slot.argument)) > 1) continue;
    given[slot.argument] = nullptr;
    PyList_SetItem(arguments.ptr(), static_cast<Py_ssize_t>(slot.argument), Py_NewRef(Py_None));
  }
}

bool Call::has_lost_arguments() const {
  const std::span leaves(PySequence_Fast_ITEMS(arguments.ptr()), given.size());
  return std::ranges::any_of(leaves, [](PyObject* leaf) { return Jax::shared().is_gone(leaf); });
}

bool Call::takes(PyObject* array) const { return Finder(given).has(array); }

bool Call::continues(const Call& earlier) const {
  const auto is_fed = [&](const Slot& slot) { return given[slot.argument] == earlier.made[slot.result]; };
  return step == earlier.step && step->updates && std::ranges::all_of(step->trained, is_fed) &&
         std::ranges::all_of(step->lasting, is_fed);
}

bool Call::shares_weights_with(const Call& later) const {
  Finder theirs(later.given);
  return std::ranges::all_of(step->trained, [&](const Slot& slot) {
    return theirs.has(given[slot.argument]) && Jax::shared().is_array(item(arguments, slot.argument));
  });
}

bool Call::hands_gradients_to(const Call& later) const {
  Finder theirs(later.given);
  return std::ranges::any_of(step->gradients, [&](const Slot& slot) { return theirs.has(made[slot.result]); }) &&
         std::ranges::any_of(step->gradients, [&](const Slot& slot) { return theirs.has(given[slot.argument]); });
}

void note_borrower(nb::handle array) { Borrowers::shared().add(array); }

void note_borrowers(nb::handle made, nb::handle given) {
  Jax& jax = Jax::shared();
  const auto note = [&](PyObject* array, PyObject* source) {
    if (!jax.is_numpy(source) || !jax.is_on_host(array)) return;
    const void* data = PyLong_AsVoidPtr(nb::handle(array).attr("unsafe_buffer_pointer")().ptr());
    if (data == Block(source).data()) note_borrower(array);
  };
  if (jax.is_array(made.ptr())) return note(made.ptr(), given.ptr());
  const nb::object arrays = jax.flatten(made).first;
  const nb::object sources = jax.flatten(given).first;
  for (std::size_t at = 0; at < std::min(nb::len(arrays), nb::len(sources)); ++at) {
    note(item(arrays, at), item(sources, at));
  }
}

}  // namespace firstfault::python::jax
