// Binds the tape and its entries.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "tape/copies.h"
#include "tape/gates.h"
#include "tape/structure.h"
#include "tape/survey.h"
#include "tape/tape.h"
#include "tape/thunks.h"

using namespace nanobind::literals;

namespace firstfault::python {
namespace {

nb::object or_none(const nb::object& object) { return object.is_valid() ? object : nb::none(); }

nb::object strong(const nb::object& object, bool weak) { return weak ? referent(object) : or_none(object); }

void bind_entries(nb::module_& module) {
  nb::enum_<Kind>(module, "Kind")
      .value("function", Kind::function)
      .value("module", Kind::module)
      .value("compound", Kind::compound)
      .value("backward", Kind::backward);
  nb::enum_<Trait>(module, "Trait", nb::is_arithmetic(), nb::is_flag())
      .value("IGNORED", kIgnored)
      .value("WRITES", kWrites)
      .value("MARKS", kMarks)
      .value("RANDOM", kRandom)
      .value("ALIASES", kAliases)
      .value("READS_OUT", kReadsOut)
      .value("INSPECTS", kInspects)
      .value("LOSS", kLoss)
      .value("REFUSES_NAN", kRefusesNan)
      .value("BACKWARD", kBackward)
      .value("DIFFERENTIATES", kDifferentiates)
      .value("GETS_GRADIENT", kGetsGradient)
      .value("SETS_GRADIENT", kSetsGradient)
      .value("ZEROES", kZeroes)
      .value("MOVES", kMoves)
      .value("ALLOCATES", kAllocates)
      .value("EXPOSES", kExposes)
      .value("HOOKS", kHooks)
      .value("MULTIPLIES", kMultiplies)
      .value("DIVIDES", kDivides)
      .value("INVERTS", kInverts)
      .value("WRITES_AT_SUBSCRIPT", kWritesAtSubscript)
      .value("WRITES_ALONG_AXIS", kWritesAlongAxis)
      .value("WRITES_AT_POSITIONS", kWritesAtPositions)
      .value("ADDS", kAdds)
      .value("RAISES", kRaises)
      .value("WRITES_PART", kWritesPart);
  nb::class_<Stack>(module, "Stack")
      .def_static("capture", &Stack::capture,
                  nb::sig("def capture(loop_variables: Callable[[CodeType, int], list[tuple[str, int]]], /) -> Stack"))
      .def("frames", &Stack::frames, nb::sig("def frames(self) -> list[tuple[CodeType, int, dict[str, object]]]"));
  nb::class_<Argument>(module, "Argument")
      .def_ro("producer", &Argument::producer)
      .def_ro("output", &Argument::output)
      .def_ro("after", &Argument::after)
      .def_ro("version", &Argument::version)
      .def_ro("needs_grad", &Argument::needs_grad)
      .def_ro("written", &Argument::written)
      .def_ro("foreign", &Argument::foreign)
      .def_prop_ro("value",
                   [](const Argument& argument) {
                     return argument.borrowed ? argument.borrowed->tensor() : strong(argument.value, argument.weak);
                   })
      .def_prop_ro("from_model",
                   [](const Argument& argument) { return (argument.lineage & (kFromModel | kFromGradient)) != 0; })
      .def_prop_ro("before",
                   [](const Argument& argument) {
                     return argument.before.is_valid() ? tensor_from(argument.before) : nb::none();
                   })
      .def_prop_ro("is_copied", [](const Argument& argument) { return argument.before.is_valid(); })
      .def_prop_ro("batch", [](const Argument& argument) { return or_none(argument.batch); });
  nb::class_<Entry>(module, "Entry")
      .def_ro("id", &Entry::id)
      .def_ro("kind", &Entry::kind)
      .def_ro("traits", &Entry::traits)
      .def_ro("holes", &Entry::holes)
      .def_ro("until_backward", &Entry::until_backward)
      .def_ro("neighbours", &Entry::neighbours)
      .def_ro("stack", &Entry::stack)
      .def_ro("step", &Entry::step)
      .def_ro("error", &Entry::error)
      .def_ro("grad_enabled", &Entry::grad_enabled)
      .def_ro("training", &Entry::training)
      .def_ro("constant", &Entry::constant)
      .def_ro("pinned", &Entry::pinned)
      .def_ro("cleared", &Entry::cleared)
      .def_prop_ro(
          "arguments", [](const Entry& entry) { return entry.arguments; }, nb::rv_policy::move)
      .def_prop_ro("from_model", [](const Entry& entry) { return (entry.lineage & kFromModel) != 0; })
      .def_prop_ro("from_gradient", [](const Entry& entry) { return (entry.lineage & kFromGradient) != 0; })
      .def_prop_ro("stalled", [](const Entry& entry) { return (entry.lineage & kStalled) != 0; })
      .def_prop_ro("callable", [](const Entry& entry) { return strong(entry.callable, entry.weak); })
      .def_prop_ro("args", [](const Entry& entry) { return entry.frozen.rebuild(Tape::context()->placeholders).first; })
      .def_prop_ro("kwargs",
                   [](const Entry& entry) { return entry.frozen.rebuild(Tape::context()->placeholders).second; })
      .def_prop_ro(
          "rng",
          [](const Entry& entry) -> nb::object {
            if (!entry.rng) return nb::none();
            const std::string regions = entry.rng->regions();
            return nb::make_tuple(entry.rng->generator_states(), nb::bytes(regions.data(), regions.size()));
          },
          nb::sig("def rng(self) -> tuple[list[Any], bytes] | None"))
      .def_prop_ro(
          "autocast", [](const Entry& entry) { return or_none(entry.autocast); },
          nb::sig("def autocast(self) -> dict[str, Any] | None"))
      .def_prop_ro(
          "notes", [](const Entry& entry) { return or_none(entry.notes); },
          nb::sig("def notes(self) -> dict[str, int | float | str | bool] | None"));
}

void bind_context(nb::module_& module) {
  nb::class_<Context>(module, "TapeContext")
      .def(nb::init<nb::handle>(), "integration"_a)
      .def("install",
           [](nb::pointer_and_handle<Context> self) {
             self.h.inc_ref();  // gates may be called until the interpreter ends
             Tape::set_context(self.p);
           })
      .def_rw("enabled", &Context::enabled)
      .def_rw("calm", &Context::calm)
      .def_rw("epoch", &Context::epoch)
      .def("follow",
           [](Context& context, nb::handle optimizer, nb::pointer_and_handle<StepHistory> history,
              nb::pointer_and_handle<WeightNorms> weights) {
             context.histories.set(optimizer.ptr(), nb::make_tuple(history.h, weights.h));
           })
      .def_rw("steps", &Context::steps)
      .def_rw("has_optimizer", &Context::has_optimizer)
      .def_rw("optimizer_stepped", &Context::optimizer_stepped)
      .def_rw("has_backward", &Context::has_backward)
      .def_rw("generators", &Context::generators)
      .def_rw("regions", &Context::regions)
      .def("watch_signs", [](Context& context) { context.origins.negatives_matter = true; })
      .def(
          "origin_of_bad",
          [](const Context& context, nb::handle tensor) { return or_none(context.origins.of_bad(tensor.ptr())); },
          nb::sig("def origin_of_bad(self, tensor: object, /) -> tuple[Entry, list[Any] | None] | None"))
      .def(
          "origin_of_negative",
          [](const Context& context, nb::handle tensor) { return or_none(context.origins.of_negative(tensor.ptr())); },
          nb::sig("def origin_of_negative(self, tensor: object, /) -> tuple[Entry, None] | None"))
      .def("pass_on_origin",
           [](Context& context, nb::handle from, nb::handle to) { context.origins.pass_on(from.ptr(), to.ptr()); })
      .def("held_by_origins", [](const Context& context) { return context.origins.held(); })
      .def("forget_origins",
           [](Context& context) {
             context.origins.clear();
             context.hooked.clear();
           })
      .def("forget_run",
           [](Context& context) {
             context.origins.clear();
             context.histories.clear();
             context.counters = nullptr;
             context.event_log = nb::object();
           })
      .def(
          "tag_batch",
          [](Context& context, nb::handle data, nb::handle batch) {
            ++context.batch_count;
            std::vector<nb::object> tensors;
            collect_tensors(context.torch, data.ptr(), tensors);
            for (std::size_t i = 0; i < tensors.size(); ++i)
              context.batches.set(tensors[i].ptr(), nb::make_tuple(batch, i));
          },
          "data"_a.none(), "batch"_a);
  module.def(
      "tensors_in",
      [](nb::handle object) {
        std::vector<nb::object> tensors;
        collect_tensors(Torch::shared(), object.ptr(), tensors);
        return tensors;
      },
      "object"_a.none(), nb::sig("def tensors_in(object: object) -> list[Any]"));
  module.def(
      "holds_borrowed_memory", [](nb::handle object) { return holds_borrowed_memory(Torch::shared(), object.ptr()); },
      "object"_a.none());
  module.def(
      "with_own_memory",
      [](const nb::object& tensor) {
        nb::object copy = with_own_memory(tensor);
        if (!copy.is(tensor) && Tape::context() != nullptr) Tape::context()->origins.pass_on(tensor.ptr(), copy.ptr());
        return copy;
      },
      nb::sig("def with_own_memory(tensor: Any, /) -> Any"));
}

}  // namespace

void bind_tape(nb::module_& module) {
  bind_entries(module);
  bind_context(module);
  nb::class_<TapeSnapshot>(module, "TapeSnapshot")
      .def_ro("stack", &TapeSnapshot::stack)
      .def_prop_ro(
          "notes", [](const TapeSnapshot& snapshot) { return or_none(snapshot.notes); },
          nb::sig("def notes(self) -> Any"));
  nb::class_<Tape>(module, "Tape")
      .def(nb::init<Context&>(), "context"_a)
      .def_prop_rw(
          "hooks", [](const Tape& tape) { return or_none(tape.hooks); },
          [](Tape& tape, nb::object hooks) { tape.hooks = std::move(hooks); })
      .def_rw("alert", &Tape::alert)
      .def_rw("following", &Tape::following)
      .def_rw("behind", &Tape::behind)
      .def_rw("holding", &Tape::holding)
      .def_rw("skipping", &Tape::skipping)
      .def_ro("resets", &Tape::resets)
      .def_prop_ro("updating_by_hand", &Tape::updating_by_hand)
      .def_rw("gradients_written", &Tape::gradients_written)
      .def_ro("stalled", &Tape::stalled)
      .def_ro("stepping", &Tape::stepping)
      .def_rw("inputs_noted", &Tape::inputs_noted)
      .def_rw("scaled", &Tape::scaled)
      .def_rw("fused_scaling", &Tape::fused_scaling)
      .def_rw("unclipped_norms", &Tape::unclipped_norms)
      .def("pause", &Tape::pause)
      .def("resume", &Tape::resume)
      // `with tape.paused:` calls `pause` and `resume` around a block.
      .def_prop_ro(
          "paused", [](nb::handle tape) { return nb::borrow(tape); }, nb::sig("def paused(self) -> Tape"))
      .def("__enter__", &Tape::pause)
      .def("__exit__", [](Tape& tape, const nb::args&) { tape.resume(); })
      .def("close", &Tape::close)
      .def("step", &Tape::step, nb::sig("def step(self, run: object, args: tuple, kwargs: dict, /) -> Any"))
      .def("clip", &Tape::clip,
           nb::sig("def clip(self, run: object, parameters: list, args: tuple, kwargs: dict, /) -> Any"))
      .def("remember_step", [](Tape& tape, StepHistory& history, const std::vector<double>& norms,
                               nb::handle groups) { return tape.remember_step(history, norms, groups); })
      .def("snapshot", &Tape::snapshot)
      .def("exchange", &Tape::exchange)
      .def("observe", &Tape::observe, "loss"_a.none(), "input_scale"_a.none())
      .def("take_back_step", &Tape::take_back_step)
      .def("updated", &Tape::updated)
      .def("finish_manual_update", &Tape::finish_manual_update)
      .def("gradients_zeroed", &Tape::gradients_zeroed)
      .def("release_backward_passes", &Tape::release_backward_passes)
      .def(
          "entries",
          [](Tape& tape, EntryId after) {
            const auto& all = tape.entries().all();
            return std::vector(std::ranges::upper_bound(all, after, {}, &Entry::id), all.end());
          },
          "after"_a = -1)
      .def(
          "live_outputs", [](Tape& tape, EntryId id) { return tape.entries().live_outputs(id); },
          nb::sig("def live_outputs(self, entry: int, /) -> list[tuple[int, Any]]"))
      .def("clear", &Tape::clear)
      .def(
          "call_as",
          [](Tape& tape, Kind kind, nb::handle run, nb::handle subject, const nb::tuple& args, const nb::dict& kwargs,
             bool holds_borrowed) {
            return checked(tape.call({.kind = kind, .subject = subject.ptr(), .holds_borrowed = holds_borrowed},
                                     run.ptr(), args.ptr(), kwargs.ptr()));
          },
          nb::sig("def call_as(self, kind: Kind, run: object, subject: object, args: tuple, kwargs: dict, "
                  "holds_borrowed: bool, /) -> Any"))
      .def("backward_inside", &Tape::backward_inside,
           nb::sig("def backward_inside(self, run: object, function: object, args: tuple, kwargs: dict, /) -> Any"))
      .def(
          "call_compiled",
          [](Tape& tape, nb::handle function, const nb::tuple& args, const nb::dict& kwargs, const nb::list& models) {
            return checked(tape.call({.kind = Kind::compound, .subject = function.ptr(), .models = models.ptr()},
                                     function.ptr(), args.ptr(), kwargs.ptr()));
          },
          nb::sig("def call_compiled(self, function: object, args: tuple, kwargs: dict, models: list, /) -> Any"))
      .def(
          "call",
          [](Tape& tape, nb::handle function, const nb::tuple& args, const nb::dict& kwargs) {
            return checked(tape.call({Kind::compound, function.ptr()}, function.ptr(), args.ptr(), kwargs.ptr()));
          },
          nb::sig("def call(self, function: object, args: tuple, kwargs: dict, /) -> Any"));
  module.def("outermost_tape", &Tape::outermost, nb::rv_policy::reference,
             nb::sig("def outermost_tape() -> Tape | None"));
  module.def("surface_tape", &Tape::surface, nb::rv_policy::reference, nb::sig("def surface_tape() -> Tape | None"));
  module.def("compiled_tape", &Tape::in_compiled_call, nb::rv_policy::reference,
             nb::sig("def compiled_tape() -> Tape | None"));
  module.def("note_differentiation", &Tape::note_differentiation);
  module.def("make_gate", &make_gate, "kind"_a, "original"_a.none(),
             nb::sig("def make_gate(kind: Kind, original: object) -> Any"));
  bind_thunks(module);
}

}  // namespace firstfault::python
