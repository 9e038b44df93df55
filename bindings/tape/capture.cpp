// Turns one call into an entry.
#include <algorithm>

#include "tape/structure.h"
#include "tape/tape.h"

namespace firstfault::python {
namespace {

constexpr std::int64_t kEntryBytes = 2000;
constexpr std::int64_t kTensorBytes = 400;
constexpr std::int64_t kOutputBytes = 120;
constexpr std::int64_t kFewBytesBehind = 8 << 10;
constexpr std::size_t kMostArguments = 4096;
constexpr std::size_t kMostNeighbours = 8;
constexpr int kEndless = 1 << 30;
constexpr std::uint8_t kInherited = kFromBatch | kFromModel | kFromGradient | kStalled;
constexpr unsigned kMayMakeLeaf = kMarks | kWrites | kDifferentiates | kGetsGradient;
constexpr std::uint8_t kShared = kIsParameter | kIsGradient;

}  // namespace

void Tape::capture(const Invocation& call, Pending& pending) {
  const Torch& torch = context_.torch;
  const bool function = call.kind == Kind::function;
  const unsigned traits = call.traits;
  if ((traits & kHooks) != 0) return note_hook(call);
  if ((traits & kIgnored) != 0 || reads_finite_number(call)) return;
  // The call of the `DataParallel` is on its own thread's tape, and its replicas last for one forward pass.
  if (call.kind == Kind::module && torch.is_replica(call.subject)) return;
  const Condition& condition = conditions_.now();
  if (condition.is_traced) return;
  if (call.kind == Kind::module || (traits & (kBackward | kDifferentiates)) != 0) finish_manual_update();
  if (entries_.over_budget()) entries_.trim(context_.steps);

  pending.entry = entries_.make();
  Entry& entry = *pending.entry;
  entry.kind = (traits & kBackward) != 0 ? Kind::backward : call.kind;
  entry.traits = traits;
  pending.has_keywords = call.kwargs != nullptr;
  entry.grad_enabled = torch.grad_enabled();
  if (entry.kind != Kind::backward) entry.autocast = condition.autocast;
  // The program must be able to free a model by deleting it. A loss made on the spot has no other owner.
  entry.weak = call.kind == Kind::module && !torch.is_light(call.subject);
  entry.callable = entry.weak ? checked(PyWeakref_NewRef(call.subject, nullptr)) : nb::borrow(call.subject);
  if (call.kind == Kind::module) entry.training = torch.training(call.subject);
  if (entry.weak) entry.lineage = kFromModel;

  Extracted extracted{pending.inputs};
  entry.frozen.freeze(torch, call, extracted);
  // A function that is given no tensor, such as torch.tensor(array), keeps no arguments and needs no copies.
  if (extracted.has_arrays && (!function || !pending.inputs.empty() || !extracted.enclosed.empty())) {
    entry.frozen.clear();
    pending.inputs.clear();
    extracted.enclosed.clear();
    extracted.copies_arrays = true;
    entry.frozen.freeze(torch, call, extracted);
    entry.bytes += extracted.copied_bytes;
    pending.held += extracted.uncopied_bytes;
  }
  entry.holds_borrowed = call.holds_borrowed || extracted.uncopied_bytes > 0;
  entry.holds_objects = extracted.has_objects || !call.is_builtin;
  entry.holes = pending.inputs.size();
  for (nb::object& tensor : extracted.enclosed) pending.inputs.push_back(std::move(tensor));
  entry.arguments.reserve(pending.inputs.size());
  for (std::size_t i = 0; i < pending.inputs.size(); ++i) {
    Argument& argument = entry.arguments.emplace_back();
    describe(pending.inputs[i].ptr(), argument, i >= entry.holes, pending);
    entry.lineage |= argument.lineage & kInherited;
  }

  if (entry.bytes_behind > kFewBytesBehind && entry.grad_enabled && (traits & kWrites) == 0 &&
      (!function || std::ranges::any_of(entry.arguments, &Argument::needs_grad))) {
    hold_small_results(pending);
  }

  if (entry.kind == Kind::function) {
    static PyObject* const generator = PyUnicode_InternFromString("generator");
    if ((traits & (kWrites | kMarks)) != 0 || call.kwargs != nullptr) mark_written(call, pending);
    // These cannot be run again with the same result, or need not be: their outputs are simply held.
    entry.constant =
        pending.inputs.empty() || pending.inputs.size() > kMostArguments || call.keyword(generator) != nullptr;
    if ((traits & kExposes) != 0 && !entry.constant) {
      // A kernel is about to fill this memory where no replay can follow, so its readers hold the values.
      const Slot* slot = entries_.slot(pending.inputs.front().ptr());
      const Entry* maker = slot == nullptr ? nullptr : entries_.find(slot->producer);
      entry.constant = maker != nullptr && (maker->traits & (kAllocates | kExposes)) != 0;
    }
  }
  if (!function || ((traits & kRandom) != 0 && !entry.constant)) context_.keep_random_state(entry);
}

// Marks the arguments that a function changes in place.
void Tape::mark_written(const Invocation& call, Pending& pending) {
  static PyObject* const out = PyUnicode_InternFromString("out");
  Entry& entry = *pending.entry;
  PyObject* written = call.keyword(out);
  if (pending.inputs.empty() || (written == nullptr && (entry.traits & (kWrites | kMarks)) == 0)) return;
  if ((entry.traits & kMarks) == 0) entry.traits |= kWrites;
  if (written == nullptr) written = call.size() > 0 ? call[0] : pending.inputs.front().ptr();
  std::vector<nb::object>& targets = pending.outputs;  // which are not needed yet
  collect_tensors(context_.torch, written, targets);
  for (std::size_t i = 0, next = 0; i < pending.inputs.size() && next < targets.size(); ++i) {
    // In `torch.add(x, y, out=x)`, the second x is the one that is written to.
    const bool is_operand = targets.size() == 1 && call.keyword(out) != nullptr &&
                            std::ranges::any_of(std::span(pending.inputs).subspan(i + 1),
                                                [&](const nb::object& later) { return later.is(targets[0]); });
    entry.arguments[i].written = !is_operand && pending.inputs[i].is(targets[next]);
    if (entry.arguments[i].written) ++next;
  }
  targets.clear();
}

void Tape::describe(PyObject* tensor, Argument& argument, bool enclosed, Pending& pending) {
  const Torch& torch = context_.torch;
  Entry& entry = *pending.entry;
  argument.needs_grad = torch.requires_grad(tensor);
  argument.version = torch.version(tensor);

  const Slot* slot = entries_.slot(tensor);
  const Entry* producer = slot == nullptr ? nullptr : entries_.find(slot->producer);
  if (producer == nullptr) {
    if (torch.is_parameter(tensor) || (argument.needs_grad && torch.is_leaf(tensor))) {
      argument.lineage = kFromModel | kIsParameter;
    } else if (argument.needs_grad) {
      argument.lineage = kFromModel;
      argument.foreign = true;
    }
    argument.batch = context_.batches.get(tensor);
    if (argument.batch.is_valid()) {
      argument.lineage |= kFromBatch;
      entry.batch_number = context_.batch_count;
    }
    return hold(tensor, argument, pending);
  }

  argument.lineage = slot->lineage;
  entry.oldest_read = std::min(entry.oldest_read, producer->generation);
  entry.batch_number = std::max(entry.batch_number, producer->batch_number);
  pending.reads_rewritten = pending.reads_rewritten || (producer->constant && (producer->traits & kWritesPart) != 0);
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
  if (!reproducible) return hold(tensor, argument, pending);
  argument.producer = producer->id;
  argument.output = slot->output;
  entry.depth = std::max(entry.depth, std::min(producer->depth, kEndless) + 1);
  const bool kept = producer->generation == entries_.generation() || (same_step && awaits_backward);
  if (enclosed || producer->constant || !kept) return hold(tensor, argument, pending);
  if (!argument.needs_grad)
    entry.bytes_behind = std::min(entry.bytes_behind + producer->bytes_behind, Entries::kBudget);
}

// A call lasts as long as its result awaits a backward pass. It must not keep a large frame for the sake of a few
// features that were computed from it, so it holds those.
void Tape::hold_small_results(Pending& pending) {
  Entry& entry = *pending.entry;
  entry.bytes_behind = 0;
  for (std::size_t i = 0; i < entry.arguments.size(); ++i) {
    Argument& argument = entry.arguments[i];
    const Entry* producer =
        argument.needs_grad || argument.value.is_valid() ? nullptr : entries_.find(argument.producer);
    if (producer == nullptr || (producer->traits & kAliases) != 0) continue;
    PyObject* tensor = pending.inputs[i].ptr();
    if (producer->bytes_behind > kFewBytesBehind + 4 * context_.torch.bytes(tensor)) hold(tensor, argument, pending);
  }
}

// Keeps the value of an argument that a replay cannot compute again.
void Tape::hold(PyObject* tensor, Argument& argument, Pending& pending) {
  const Torch& torch = context_.torch;
  Entry& entry = *pending.entry;
  argument.weak = torch.is_parameter(tensor);
  entry.holds_objects = entry.holds_objects || !argument.weak;
  if (argument.weak) {
    argument.value = checked(PyWeakref_NewRef(tensor, nullptr));
  } else if (argument.needs_grad && !entry.grad_enabled && (argument.lineage & kIsParameter) != 0 &&
             torch.is_view(tensor)) {
    const Torch::Unobserved unobserved(torch);
    argument.value = nb::handle(tensor).attr("detach")();  // a part of a parameter, which is not trained by itself
    argument.needs_grad = false;
  } else if (!torch.borrows_memory(tensor) || (argument.needs_grad && !torch.is_leaf(tensor))) {
    argument.value = nb::borrow(tensor);
  } else if (torch.bytes(tensor) == 0) {
    argument.value = with_own_memory(nb::borrow(tensor));
  } else {
    const Torch::Unobserved unobserved(torch);
    argument.borrowed = entries_.borrow(tensor);
    argument.value = nb::none();
  }
  if ((argument.lineage & (kIsParameter | kFromBatch)) == 0) pending.held += torch.bytes(tensor) + kTensorBytes;
}

void Tape::commit(Pending& pending) {
  Entry& entry = *pending.entry;
  if (entry.id >= 0) return;
  if (entry.constant) {
    entry.make_constant();
    entry.bytes = entry.bytes_behind = 0;
  }
  bool has_foreign = false;
  for (std::size_t i = 0; i < entry.arguments.size(); ++i) {
    const Argument& argument = entry.arguments[i];
    PyObject* tensor = pending.inputs[i].ptr();
    has_foreign = has_foreign || argument.foreign;
    if (!argument.value.is_valid() || (argument.lineage & kIsParameter) != 0) continue;
    const int copies = (entries_.is_newly_held(tensor) ? 1 : 0) + (argument.before.is_valid() ? 1 : 0);
    entry.bytes += copies * (context_.torch.bytes(tensor) + kTensorBytes);
  }
  entry.bytes_behind += entry.bytes;
  entry.bytes += static_cast<std::int64_t>(pending.outputs.size()) * kOutputBytes;
  if (has_foreign) {
    const auto& all = entries_.all();
    for (auto other = all.rbegin(); other != all.rend() && entry.neighbours.size() < kMostNeighbours; ++other) {
      if ((*other)->step != context_.steps || (*other)->kind == Kind::backward) break;
      if ((*other)->kind == Kind::module && (*other)->grad_enabled) entry.neighbours.push_back((*other)->id);
      entry.oldest_read = std::min(entry.oldest_read, (*other)->generation);
    }
  }
  // A hand-written update has no end of its own, but work on fresh data belongs to the next step.
  const bool after_update =
      manual_update_ && manual_update_counts_ && (entry.lineage & (kFromModel | kFromGradient)) == 0;
  entry.step = context_.steps + (after_update ? 1 : 0);
  unreleased_bytes_ += entry.bytes + kEntryBytes;
  entry.notes = context_.notes();
  entry.stack.clear();
  entry.stack.fill(context_.loop_variables);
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

  const auto needs_grad = [&](const nb::object& output) { return torch.requires_grad(output.ptr()); };
  const bool differentiable = std::ranges::any_of(pending.outputs, needs_grad);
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
  const bool writes = (entry.traits & kWrites) != 0;
  if (entry.kind == Kind::function && !differentiable) {
    // Holding a whole dataset for the sake of one slice would keep it alive after the program has let it go.
    if (pending.held > Entries::kBudget) entry.constant = true;
    // Rows that are copied out of a table are held as they are now, as the table will not stay so.
    const bool copies = (entry.traits & (kAliases | kMoves)) != 0 && (entry.traits & (kMultiplies | kDivides)) == 0;
    if (pending.reads_rewritten && copies && !writes && returned == 1 &&
        torch.storage(pending.outputs.front().ptr()) != torch.storage(pending.inputs.front().ptr())) {
      entry.constant = true;
    }
  }
  // What a function computes from a tensor that needs a gradient has a history, and PyTorch need not be asked.
  const bool extends_graph = entry.kind == Kind::function && entry.grad_enabled && (entry.traits & kMayMakeLeaf) == 0 &&
                             std::ranges::any_of(entry.arguments, &Argument::needs_grad) && !pending.has_keywords;
  commit(pending);

  for (std::size_t i = 0; i < pending.outputs.size(); ++i) {
    const nb::object& output = pending.outputs[i];
    if (writes && i >= returned) entries_.note_write(torch.storage(output.ptr()), entry.id);
    if (torch.is_parameter(output.ptr())) continue;
    // `x.to(device)` and `x.float()` often give back x itself.
    const bool passed_through =
        i < returned && entry.kind == Kind::function && pending.inputs.size() <= 2 &&
        std::ranges::any_of(pending.inputs, [&](const nb::object& input) { return input.is(output); });
    if (passed_through) continue;
    const bool has_gradient = differentiable && needs_grad(output);
    if (has_gradient && !extends_graph && (entry.lineage & kFromBatch) == 0 && torch.is_leaf(output.ptr())) {
      entries_.unassign(output.ptr());
      continue;
    }
    entries_.assign(output.ptr(), {.producer = entry.id,
                                   .version = torch.version(output.ptr()),
                                   .output = static_cast<int>(i),
                                   .lineage = static_cast<std::uint8_t>(entry.lineage | shared),
                                   .needs_grad = has_gradient});
  }
}

}  // namespace firstfault::python
