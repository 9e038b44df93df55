// Tapes a compiled function that trains. The compiler runs its backward passes and its optimizers' steps between
// graphs, and there they are taped: a backward pass as a call that is cut short where it has its loss, and then the
// pass itself.
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include <utility>

#include "tape/tape.h"

namespace firstfault::python {

Tape* Tape::in_compiled_call() {
  Tape* tape = thread_tape_;
  return tape != nullptr && tape->context_.enabled && tape->compiled_ != nullptr && tape->depth_ == 1 ? tape : nullptr;
}

void Tape::begin_compiled(const Invocation& call, Pending& pending) {
  finish_manual_update();
  pending.entry->stack = Stack::capture(context_.loop_variables);
  for (const nb::handle model : nb::handle(call.models)) {
    context_.count_call();
    pending.entry->lineage |= kFromModel;
    nb::object watcher = keep_buffers(model.ptr(), context_.torch.training(model.ptr()));
    if (!watcher.is_none()) pending.watchers.push_back(std::move(watcher));
  }
}

nb::object Tape::backward_inside(nb::handle run, nb::handle function, const nb::tuple& args, const nb::dict& kwargs) {
  Pending* const whole = std::exchange(compiled_, nullptr);
  const bool go_on = safely([&] {
    Pending part = *whole;
    part.entry = std::make_shared<Entry>(*whole->entry);
    part.entry->until_backward = ++whole->backward_passes;
    part.entry->lineage |= kFromModel;
    assign_outputs(part, PyTuple_GET_ITEM(args.ptr(), 0));
    part.entry->stack = whole->entry->stack;
    for (const nb::object& watcher : part.watchers) check_buffers(watcher, part);
  });
  PyObject* result = go_on ? call({Kind::function, function.ptr()}, run.ptr(), args.ptr(), kwargs.ptr()) : nullptr;
  compiled_ = whole;
  return checked(result);
}

}  // namespace firstfault::python
