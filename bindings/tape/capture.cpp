// Turns one call into an entry.
#include <algorithm>

#include "tape/structure.h"
#include "tape/tape.h"

namespace firstfault::python {
namespace {

constexpr std::int64_t kEntryBytes = 2000;
constexpr std::int64_t kTensorBytes = 400;
constexpr std::int64_t kRandomStateBytes = 5500;
constexpr std::size_t kMostArguments = 4096;
constexpr std::size_t kMostNeighbours = 8;
constexpr int kEndless = 1 << 30;
constexpr std::uint8_t kInherited = kFromBatch | kFromModel | kFromGradient | kStalled;
constexpr std::uint8_t kShared = kIsParameter | kIsGradient;

PyObject* keyword(PyObject* kwargs, PyObject* name) {
  PyObject* value = kwargs == nullptr || PyDict_GET_SIZE(kwargs) == 0 ? nullptr : PyDict_GetItem(kwargs, name);
  return value == Py_None ? nullptr : value;
}

struct Keywords {
  PyObject* out = PyUnicode_InternFromString("out");
  PyObject* inplace = PyUnicode_InternFromString("inplace");
  PyObject* generator = PyUnicode_InternFromString("generator");
};

const Keywords& keywords() {
  static const Keywords names;
  return names;
}

// Returns the tensors that a function changes in place.
std::vector<nb::object> targets_of(const Torch& torch, const Invocation& call, unsigned traits,
                                   const std::vector<nb::object>& inputs) {
  std::vector<nb::object> targets;
  if (PyObject* out = keyword(call.kwargs, keywords().out)) {
    collect_tensors(torch, out, targets);
  } else if ((traits & (kWrites | kMarks)) != 0 || keyword(call.kwargs, keywords().inplace) == Py_True) {
    if (PyTuple_GET_SIZE(call.args) > 0) collect_tensors(torch, PyTuple_GET_ITEM(call.args, 0), targets);
    if (targets.empty() && !inputs.empty()) targets.push_back(inputs.front());
  }
  return targets;
}

}  // namespace

void Tape::capture(const Invocation& call, Pending& pending) {
  const Torch& torch = context_.torch;
  const bool function = call.kind == Kind::function;
  const unsigned traits = function ? context_.traits_of(call.subject, call.args) : 0;
  if ((traits & kHooks) != 0) return note_hook(call);
  // The tensors inside torch.func's transforms mean nothing once the transform has returned.
  if ((traits & kIgnored) != 0 || reads_finite_number(call, traits) || torch.transforming()) return;
  if (call.kind == Kind::module || (traits & (kBackward | kDifferentiates)) != 0) finish_manual_update();
  if (entries_.over_budget()) entries_.relieve(context_.steps);

  auto entry = std::make_shared<Entry>();
  pending.entry = entry;
  entry->kind = (traits & kBackward) != 0 ? Kind::backward : call.kind;
  entry->traits = traits;
  entry->grad_enabled = torch.grad_enabled();
  entry->bytes = kEntryBytes;
  // The program must be able to free a model by deleting it. A loss made on the spot has no other owner.
  entry->weak = call.kind == Kind::module && !torch.is_light(call.subject);
  entry->callable = entry->weak ? checked(PyWeakref_NewRef(call.subject, nullptr)) : nb::borrow(call.subject);
  if (call.kind == Kind::module) entry->training = torch.training(call.subject);
  if (entry->weak) entry->lineage = kFromModel;

  Frozen frozen;
  const auto freeze_arguments = [&] {
    entry->args = freeze(torch, call.args, context_.placeholders, frozen);
    if (call.kwargs != nullptr) entry->kwargs = freeze(torch, call.kwargs, context_.placeholders, frozen);
  };
  freeze_arguments();
  // A function that is given no tensor, such as torch.tensor(array), keeps no arguments and needs no copies.
  if (frozen.has_arrays && (!function || !frozen.holes.empty() || !frozen.enclosed.empty())) {
    frozen = {};
    frozen.copies_arrays = true;
    freeze_arguments();
    entry->bytes += frozen.copied_bytes;
    pending.held += frozen.uncopied_bytes;
  }
  entry->holds_borrowed = call.holds_borrowed || frozen.uncopied_bytes > 0;
  entry->holes = frozen.holes.size();
  pending.inputs = std::move(frozen.holes);
  pending.inputs.insert(pending.inputs.end(), frozen.enclosed.begin(), frozen.enclosed.end());
  const auto is_subclass = [&](const nb::object& tensor) { return torch.is_subclass(tensor.ptr()); };
  pending.observable = call.other_modes ? *call.other_modes : torch.modes() > 0;
  const Torch::Unobserved unobserved(torch, pending.observable || std::ranges::any_of(pending.inputs, is_subclass));
  entry->arguments.reserve(pending.inputs.size());
  for (std::size_t i = 0; i < pending.inputs.size(); ++i) {
    entry->arguments.push_back(describe(pending.inputs[i].ptr(), i >= entry->holes, pending));
    entry->lineage |= entry->arguments.back().lineage & kInherited;
  }

  if (function && entry->kind != Kind::backward) {
    const std::vector<nb::object> targets = targets_of(torch, call, traits, pending.inputs);
    for (std::size_t i = 0, next = 0; i < pending.inputs.size() && next < targets.size(); ++i) {
      entry->arguments[i].written = pending.inputs[i].is(targets[next]);
      if (entry->arguments[i].written) ++next;
    }
    if (!targets.empty() && (traits & kMarks) == 0) entry->traits |= kWrites;
    // These cannot be run again with the same result, or need not be: their outputs are simply held.
    entry->constant = pending.inputs.empty() || pending.inputs.size() > kMostArguments ||
                      keyword(call.kwargs, keywords().generator) != nullptr;
    if ((traits & kExposes) != 0 && !entry->constant) {
      // A kernel is about to fill this memory where no replay can follow, so its readers hold the values.
      const Slot* slot = entries_.slot(pending.inputs.front().ptr());
      const Entry* maker = slot == nullptr ? nullptr : entries_.find(slot->producer);
      entry->constant = maker != nullptr && (maker->traits & (kAllocates | kExposes)) != 0;
    }
  }
  if (!function || (traits & kRandom) != 0) {
    entry->rng = context_.random_state();
    entry->bytes += kRandomStateBytes;
  }
  if (entry->kind != Kind::backward && torch.autocast_enabled())
    entry->autocast = context_.integration.attr("autocast_state")();
}

Argument Tape::describe(PyObject* tensor, bool enclosed, Pending& pending) {
  const Torch& torch = context_.torch;
  Entry& entry = *pending.entry;
  Argument argument;
  argument.needs_grad = torch.requires_grad(tensor);
  argument.version = torch.version(tensor, entry.grad_enabled);

  bool hold = true;
  const Slot* slot = entries_.slot(tensor);
  const Entry* producer = slot == nullptr ? nullptr : entries_.find(slot->producer);
  if (producer != nullptr) {
    argument.lineage = slot->lineage;
    entry.batch_number = std::max(entry.batch_number, producer->batch_number);
    const bool awaits_backward = argument.needs_grad && !producer->consumed;
    const bool same_step = producer->step == context_.steps;
    bool reproducible = same_step || awaits_backward || (slot->lineage & (kFromModel | kFromGradient)) == 0;
    if (slot->version != argument.version) {
      argument.after = entries_.last_write(torch.storage(tensor));
      const Entry* write = entries_.find(argument.after);
      if (write == nullptr || write->id < producer->id ||
          (write->generation != entries_.generation() && !entries_.is_near_batch(*write, context_.steps))) {
        argument.after = -1;
        reproducible = false;
      } else {
        entry.depth = std::max(entry.depth, std::min(write->depth, kEndless) + 1);
      }
    }
    if (reproducible) {
      argument.producer = producer->id;
      argument.output = slot->output;
      entry.depth = std::max(entry.depth, std::min(producer->depth, kEndless) + 1);
      const bool kept = producer->generation == entries_.generation() || (same_step && awaits_backward);
      hold = enclosed || producer->constant || !kept;
    }
  } else if (torch.is_parameter(tensor) || (argument.needs_grad && torch.is_leaf(tensor))) {
    argument.lineage = kFromModel | kIsParameter;
  } else if (argument.needs_grad) {
    argument.lineage = kFromModel;
    argument.foreign = true;
  }
  if (producer == nullptr) {
    argument.batch = context_.batches.get(tensor);
    if (argument.batch.is_valid()) {
      argument.lineage |= kFromBatch;
      entry.batch_number = context_.batch_count;
    }
  }
  if (!hold) return argument;

  argument.weak = torch.is_parameter(tensor);
  if (argument.weak) {
    argument.value = checked(PyWeakref_NewRef(tensor, nullptr));
  } else if (argument.needs_grad && !entry.grad_enabled && (argument.lineage & kIsParameter) != 0 &&
             torch.is_view(tensor)) {
    argument.value = nb::handle(tensor).attr("detach")();  // a part of a parameter, which is not trained by itself
    argument.needs_grad = false;
  } else if (!torch.borrows_memory(tensor) || (argument.needs_grad && !torch.is_leaf(tensor))) {
    argument.value = nb::borrow(tensor);
  } else if (torch.bytes(tensor) == 0) {
    argument.value = with_own_memory(nb::borrow(tensor));
  } else {
    argument.borrowed = entries_.borrow(tensor);
    argument.value = nb::none();
  }
  if ((argument.lineage & kIsParameter) == 0) {
    const std::int64_t bytes = torch.bytes(tensor) + kTensorBytes;
    entry.bytes += bytes;
    if ((argument.lineage & kFromBatch) == 0) pending.held += bytes;
  }
  return argument;
}

void Tape::commit(Pending& pending) {
  Entry& entry = *pending.entry;
  if (entry.id >= 0) return;
  if (entry.constant) {
    entry.make_constant();
    entry.bytes = kEntryBytes;
  }
  if (std::ranges::any_of(entry.arguments, &Argument::foreign)) {
    const auto& all = entries_.all();
    for (auto other = all.rbegin(); other != all.rend() && entry.neighbours.size() < kMostNeighbours; ++other) {
      if ((*other)->step != context_.steps || (*other)->kind == Kind::backward) break;
      if ((*other)->kind == Kind::module && (*other)->grad_enabled) entry.neighbours.push_back((*other)->id);
    }
  }
  // A hand-written update has no end of its own, but work on fresh data belongs to the next step.
  const bool after_update =
      manual_update_ && manual_update_counts_ && (entry.lineage & (kFromModel | kFromGradient)) == 0;
  entry.step = context_.steps + (after_update ? 1 : 0);
  unreleased_bytes_ += entry.bytes;
  entry.notes = context_.notes();
  entry.stack = Stack::capture(context_.loop_variables);
  entries_.add(pending.entry);
}

// The outputs of a call are the tensors in its result, then the arguments that it wrote to.
void Tape::assign_outputs(Pending& pending, PyObject* result) {
  const Torch& torch = context_.torch;
  Entry& entry = *pending.entry;
  collect_tensors(torch, result, pending.outputs);
  const std::size_t returned = pending.outputs.size();
  std::uint8_t shared = 0;
  for (std::size_t i = 0; i < entry.arguments.size(); ++i) {
    const Argument& argument = entry.arguments[i];
    if (argument.written || (i == 0 && (entry.traits & kAliases) != 0)) shared |= argument.lineage & kShared;
    if (argument.written && (entry.traits & kSetsGradient) == 0) pending.outputs.push_back(pending.inputs[i]);
  }
  if (pending.outputs.empty() && entry.kind == Kind::function && !entry.pinned) return;

  const auto is_subclass = [&](const nb::object& tensor) { return torch.is_subclass(tensor.ptr()); };
  const Torch::Unobserved unobserved(torch, pending.observable || std::ranges::any_of(pending.outputs, is_subclass));
  std::vector<bool> needs_grad;
  needs_grad.reserve(pending.outputs.size());
  for (const nb::object& output : pending.outputs) needs_grad.push_back(torch.requires_grad(output.ptr()));
  const bool differentiable = std::ranges::count(needs_grad, true) > 0;
  // A function may reach the model by itself, as one that is given to `vmap` does.
  if (entry.kind == Kind::compound && (differentiable || (entry.traits & kDifferentiates) != 0)) {
    entry.lineage |= kFromModel;
  }
  if ((entry.traits & kGetsGradient) != 0) shared = kIsGradient;
  if ((entry.traits & (kGetsGradient | kDifferentiates)) != 0) entry.lineage |= kFromGradient;
  if (differentiable && (entry.traits & (kWrites | kMarks)) == 0 && entry.grad_enabled) {
    // The next forward pass has begun. This call was described before we knew, so it cannot rely on the old step.
    if ((entry.lineage & kFromGradient) == 0) finish_manual_update();
    // `w - lr * w.grad` is part of an update, although it has a history.
    const auto is_constant_or_parameter = [](const Argument& argument) {
      return !argument.needs_grad || (argument.lineage & kIsParameter) != 0;
    };
    if (entry.kind != Kind::function || !std::ranges::all_of(entry.arguments, is_constant_or_parameter)) {
      entry.lineage &= ~(kFromGradient | kStalled);
    }
  }
  // Holding a whole dataset for the sake of one slice would keep it alive after the program has let it go.
  if (entry.kind == Kind::function && !differentiable && pending.held > Entries::kBudget) entry.constant = true;
  const bool writes = (entry.traits & kWrites) != 0;
  commit(pending);

  for (std::size_t i = 0; i < pending.outputs.size(); ++i) {
    PyObject* output = pending.outputs[i].ptr();
    const auto is_output = [&](const nb::object& input) { return input.is(output); };
    if (writes && i >= returned) entries_.note_write(torch.storage(output), entry.id);
    if (torch.is_parameter(output)) continue;
    if (needs_grad[i] && (entry.lineage & kFromBatch) == 0 && torch.is_leaf(output)) {
      entries_.unassign(output);
      continue;
    }
    // `x.to(device)` and `x.float()` often give back x itself.
    const bool passed_through = i < returned && entry.kind == Kind::function && pending.inputs.size() <= 2 &&
                                std::ranges::any_of(pending.inputs, is_output);
    if (passed_through) continue;
    entries_.assign(output, {.tensor = {},
                             .producer = entry.id,
                             .output = static_cast<int>(i),
                             .version = torch.version(output, entry.grad_enabled),
                             .lineage = static_cast<std::uint8_t>(entry.lineage | shared),
                             .needs_grad = needs_grad[i]});
  }
}

}  // namespace firstfault::python
