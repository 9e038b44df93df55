#include "tape/tape.h"

#include <nanobind/stl/shared_ptr.h>

#include <utility>

namespace firstfault::python {
namespace {

Context* shared_context = nullptr;

thread_local bool attaching = false;

}  // namespace

void Tape::set_context(Context* context) { shared_context = context; }

Context* Tape::context() { return shared_context; }

Tape* Tape::outermost() {
  if (thread_tape_ == nullptr && shared_context != nullptr && shared_context->enabled && !attaching) {
    attaching = true;
    PyObject* made = PyObject_CallMethod(shared_context->integration.ptr(), "attach_thread", nullptr);
    attaching = false;
    if (made != nullptr && nb::isinstance<Tape>(made)) {
      thread_tape_ = nb::inst_ptr<Tape>(made);
      thread_tape_->object_ = made;
    } else {
      PyErr_Clear();
      Py_XDECREF(made);
    }
  }
  return attached();
}

Tape* Tape::surface() {
  if (thread_tape_ == nullptr || !thread_tape_->in_module_ || thread_tape_->depth_ != 1) return nullptr;
  thread_tape_->in_module_ = false;
  thread_tape_->resume();
  return attached();
}

void Tape::note_differentiation() {
  if (thread_tape_ != nullptr) thread_tape_->differentiated_ = true;
}

void Tape::clear() {
  pause();
  entries_.clear();
  manual_progress_.reset();
  resume();
}

void Tape::close() {
  clear();
  pause();
  watchers_.clear();
  hooks.reset();
  resume();
  if (thread_tape_ != this) return;
  thread_tape_ = nullptr;
  Py_CLEAR(object_);
}

void Tape::turn_off(nb::handle error) {
  context_.enabled = false;
  PyObject* result = PyObject_CallMethod(context_.integration.ptr(), "report_failure", "O", error.ptr());
  if (result == nullptr) PyErr_Clear();
  Py_XDECREF(result);
}

PyObject* Tape::call(Invocation call, PyObject* run, PyObject* args, PyObject* kwargs) {
  call.args = items_of(args);
  call.kwargs = kwargs;
  call.is_builtin = false;
  if (call.kind == Kind::function && !safely([&] { call.traits = context_.traits_of(call.subject); })) return nullptr;
  return this->call(call, [&] { return PyObject_Call(run, args, kwargs); });
}

bool Tape::begin(const Invocation& call, Pending& pending) {
  pending.tape = nb::borrow(object_);
  pause();
  pending.may_run = safely([&] {
    capture(call, pending);
    if (pending.entry) check_before(call, pending);
    if (pending.entry && call.models != nullptr) begin_compiled(call, pending);
    pending.is_ready = pending.entry != nullptr;
  });
  in_module_ = call.kind == Kind::module;
  differentiated_ = false;
  pending.epoch = context_.epoch;
  if (pending.is_ready && call.models != nullptr) compiled_ = &pending;
  return pending.may_run;
}

PyObject* Tape::end(const Invocation& call, Pending& pending, PyObject* result) {
  // A function that has updated the weights cannot give the same result again.
  if (std::exchange(compiled_, nullptr) != nullptr && pending.epoch != context_.epoch) pending.entry->constant = true;
  if (pending.is_ready && differentiated_ && call.kind == Kind::compound && call.models == nullptr) {
    pending.entry->traits |= kDifferentiates;
  }
  if (call.kind == Kind::module && !std::exchange(in_module_, false)) return result;  // it surfaced
  if (pending.is_ready && result != nullptr && result != Py_NotImplemented && context_.enabled &&
      !safely([&] { check_after(call, pending, result); })) {
    pending.may_run = false;
    Py_CLEAR(result);
  }
  if (result != nullptr) {
    release(pending);
    return result;
  }

  std::optional<nb::python_error> error(std::in_place);
  if (pending.may_run && pending.is_ready) {
    pending.entry->error = reinterpret_cast<std::uintptr_t>(error->value().ptr());
    if (!safely([&] { commit(pending); })) error.emplace();
  }
  release(pending);
  error->restore();
  return nullptr;
}

void Tape::release(Pending& pending) {
  spare_inputs_.swap(pending.inputs);
  spare_outputs_.swap(pending.outputs);
  spare_inputs_.clear();
  spare_outputs_.clear();
  if (pending.entry && pending.entry->id < 0) entries_.recycle(std::move(pending.entry));
  resume();
}

void Tape::updated(bool counts) {
  if (counts) context_.count_step();
  const bool had_backward = std::exchange(backward_passes_, 0) > 0;
  unreleased_bytes_ = 0;
  unclipped_norms.clear();
  ++context_.epoch;
  manual_update_ = input_measured_ = gradients_written = overflowed_ = stalled = false;
  pause();  // the tensors that it frees may have finalizers
  entries_.updated(context_.steps, had_backward);
  resume();
}

void Tape::finish_manual_update() {
  if (manual_update_) updated(manual_update_counts_);
}

void Tape::gradients_zeroed() {
  ++resets;
  for (const EntryId id : uncleared_) {
    if (Entry* pass = entries_.find(id)) pass->cleared = true;
  }
  uncleared_.clear();
}

void Tape::release_backward_passes() {
  unreleased_bytes_ = 0;
  for (const auto& entry : entries_.all()) entry->pinned = false;
}

}  // namespace firstfault::python
