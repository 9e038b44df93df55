#include "tape/tape.h"

#include <nanobind/stl/shared_ptr.h>

#include <utility>

namespace firstfault::python {
namespace {

Context* shared_context = nullptr;

// The reference is given up by `close`, and never by a destructor that would run without the GIL.
thread_local PyObject* thread_tape_object = nullptr;
thread_local Tape* thread_tape = nullptr;
thread_local bool attaching = false;

}  // namespace

void Tape::set_context(Context* context) { shared_context = context; }

Context* Tape::context() { return shared_context; }

Tape* Tape::outermost() {
  if (shared_context == nullptr || !shared_context->enabled) return nullptr;
  if (thread_tape == nullptr && !attaching) {
    attaching = true;
    PyObject* made = PyObject_CallMethod(shared_context->integration.ptr(), "attach_thread", nullptr);
    attaching = false;
    if (made != nullptr && nb::isinstance<Tape>(made)) {
      thread_tape_object = made;
      thread_tape = nb::inst_ptr<Tape>(made);
    } else {
      PyErr_Clear();
      Py_XDECREF(made);
    }
  }
  return thread_tape != nullptr && thread_tape->depth_ == 0 ? thread_tape : nullptr;
}

Tape* Tape::of_this_thread() { return thread_tape; }

Tape* Tape::surface() {
  if (thread_tape == nullptr || !thread_tape->in_module_ || thread_tape->depth_ != 1) return nullptr;
  thread_tape->in_module_ = false;
  thread_tape->resume();
  return outermost();
}

void Tape::note_differentiation() {
  if (thread_tape != nullptr) thread_tape->differentiated_ = true;
}

void Tape::pause() {
  if (depth_++ > 0 || !mode_on_) return;
  mode_position_ = context_.torch.remove_mode(mode_);
  mode_on_ = !mode_position_;
}

void Tape::resume() {
  if (--depth_ > 0 || mode_on_ || !context_.enabled || !mode_position_ || !hooks.is_valid()) return;
  context_.torch.insert_mode(mode_, *mode_position_);
  mode_on_ = true;
}

void Tape::close() {
  ++depth_;
  entries_.clear();
  watchers_.clear();
  hooks = nb::object();
  --depth_;
  if (thread_tape != this) return;
  if (mode_on_) mode_on_ = !context_.torch.remove_mode(mode_);
  thread_tape = nullptr;
  Py_CLEAR(thread_tape_object);
}

void Tape::turn_off(nb::handle error) {
  context_.enabled = false;
  PyObject* result = PyObject_CallMethod(context_.integration.ptr(), "broke", "O", error.ptr());
  if (result == nullptr) PyErr_Clear();
  Py_XDECREF(result);
}

PyObject* Tape::call(const Invocation& call) {
  const nb::object keep_alive = nb::borrow(thread_tape_object);
  // PyTorch itself takes the mode off while the mode handles a function.
  const bool in_mode = call.kind == Kind::function;
  Pending pending;
  bool ready = false;
  bool go_on = safely([&] {
    if (in_mode) {
      ++depth_;
    } else {
      pause();
    }
    capture(call, pending);
    if (pending.entry) check_before(call, pending);
    if (pending.entry && call.models != nullptr) begin_compiled(call, pending);
    ready = pending.entry != nullptr;
  });

  const bool module = call.kind == Kind::module;
  in_module_ = module;
  differentiated_ = false;
  const std::int64_t epoch = context_.epoch;
  if (ready && call.models != nullptr) compiled_ = &pending;
  nb::object result = nb::steal(go_on ? PyObject_Call(call.run, call.args, call.kwargs) : nullptr);
  // A function that has updated the weights cannot give the same result again.
  if (std::exchange(compiled_, nullptr) != nullptr && epoch != context_.epoch) pending.entry->constant = true;
  if (ready && differentiated_ && call.kind == Kind::compound && call.models == nullptr) {
    pending.entry->traits |= kDifferentiates;
  }
  if (module && !std::exchange(in_module_, false)) return result.release().ptr();  // it surfaced
  if (ready && result.is_valid() && context_.enabled) {
    go_on = safely([&] { check_after(call, pending, result.ptr()); });
    if (!go_on) result.reset();
  } else if (in_mode && result.is_valid() && !context_.origins.empty() && PyTuple_GET_SIZE(call.args) == 2 &&
             PyDict_Check(PyTuple_GET_ITEM(call.args, 1))) {  // __deepcopy__, with its memo
    go_on = safely([&] { context_.origins.pass_on(PyTuple_GET_ITEM(call.args, 0), result.ptr()); });
    if (!go_on) result.reset();
  }

  std::optional<nb::python_error> error;
  if (!result.is_valid()) error.emplace();
  if (error && go_on && ready) {
    pending.entry->error = reinterpret_cast<std::uintptr_t>(error->value().ptr());
    if (!safely([&] { commit(pending); })) error.emplace();
  }
  pending = {};
  if (in_mode) {
    --depth_;
  } else if (!safely([&] { resume(); })) {
    error.emplace();
  }
  if (!error) return result.release().ptr();
  error->restore();
  return nullptr;
}

std::optional<nb::object> Tape::call_from_python(PyObject* function, PyObject* args, PyObject* kwargs) {
  const Torch& torch = context_.torch;
  const long modes = torch.modes();
  if (modes == 0) return std::nullopt;
  const nb::object top = torch.pop_mode();
  if (!top.is(mode_)) {
    torch.push_mode(top);
    return std::nullopt;
  }
  nb::object result = nb::steal(call({Kind::function, function, function, args, kwargs, modes > 1}));
  std::optional<nb::python_error> error;
  if (!result.is_valid()) error.emplace();
  torch.push_mode(top);
  if (error) throw std::move(*error);
  return result;
}

void Tape::updated(bool counts) {
  if (counts) context_.count_step();
  backward_passes_ = 0;
  unreleased_bytes_ = 0;
  unclipped_norms.clear();
  ++context_.epoch;
  manual_update_ = input_measured_ = gradients_written = overflowed_ = stalled = false;
  entries_.updated(context_.steps);
}

void Tape::finish_manual_update() {
  if (manual_update_) updated(manual_update_counts_);
}

void Tape::gradients_zeroed() {
  ++resets;
  const auto& all = entries_.all();
  for (auto entry = all.rbegin(); entry != all.rend() && !(*entry)->cleared; ++entry) {
    if ((*entry)->kind == Kind::backward) (*entry)->cleared = true;
  }
}

void Tape::release_backward_passes() {
  unreleased_bytes_ = 0;
  for (const auto& entry : entries_.all()) entry->pinned = false;
}

}  // namespace firstfault::python
