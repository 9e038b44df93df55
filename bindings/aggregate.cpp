// Binds federated aggregation.
#include "firstfault/aggregate.h"

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "arrays.h"
#include "firstfault/aggregate_running.h"
#include "firstfault/aggregate_server.h"
#include "message.h"
#include "text.h"
#include "unlocked.h"

namespace nb = nanobind;

namespace firstfault::python {
namespace {

using namespace aggregation;

// Keeps alive what it has made views of.
class Lender {
 public:
  std::vector<ArrayView> views(nb::handle arrays) {
    std::vector<ArrayView> found;
    found.reserve(nb::len(arrays));
    for (const nb::handle array : arrays) {
      Borrowed borrowed = borrow(array);
      found.push_back(borrowed.view);
      owners_.push_back(std::move(borrowed.owner));
    }
    return found;
  }

 private:
  std::vector<nb::object> owners_;
};

struct Schema {
  Schema(const nb::list& names, const std::vector<TensorRole>& roles, const std::optional<nb::list>& model) {
    const std::vector<ArrayView> arrays = model ? lender.views(*model) : std::vector<ArrayView>();
    for (std::size_t i = 0; i < names.size(); ++i) {
      tensors.push_back({utf8(nb::str(names[i])), roles.at(i), model ? std::optional(arrays.at(i)) : std::nullopt});
    }
  }

  std::vector<Tensor> tensors;
  Lender lender;
};

Outcome aggregate_lists(const Schema& schema, const nb::list& updates, const std::vector<double>& weights,
                        const Options& options, const nb::list& results) {
  Lender lender;
  std::vector<Update> round;
  for (const nb::handle arrays : updates) round.push_back({lender.views(arrays), weights.at(round.size())});
  const std::vector<ArrayView> outputs = lender.views(results);
  const UnlockedIfLarge unlocked(round.empty() ? outputs : round.front().arrays);
  return aggregate(schema.tensors, round, options, outputs);
}

std::pair<std::optional<Problem>, Stats> inspect_list(const Schema& schema, const nb::list& arrays, double weight,
                                                      unsigned threads) {
  Lender lender;
  const Update update{lender.views(arrays), weight};
  const UnlockedIfLarge unlocked(update.arrays);
  const Inspection found = inspect(schema.tensors, update, threads);
  return {found.problem, found.stats};
}

void bind_values(nb::module_& module) {
  nb::enum_<TensorRole>(module, "TensorRole")
      .value("unknown", TensorRole::unknown)
      .value("parameter", TensorRole::parameter)
      .value("statistic", TensorRole::statistic)
      .value("variance", TensorRole::variance);
  nb::enum_<Defect>(module, "UpdateDefect")
      .value("nan", Defect::nan)
      .value("inf", Defect::inf)
      .value("state", Defect::state)
      .value("weight", Defect::weight);
  nb::enum_<Method>(module, "AggregationMethod")
      .value("mean", Method::mean)
      .value("median", Method::median)
      .value("trimmed_mean", Method::trimmed_mean)
      .value("krum", Method::krum)
      .value("similarity", Method::similarity);
  nb::class_<Problem>(module, "UpdateProblem")
      .def_ro("defect", &Problem::defect)
      .def_ro("tensor", &Problem::tensor)
      .def_prop_ro("text", [](const Problem& problem) { return nb::str(to_python(problem.message)); });
  nb::class_<Schema>(module, "Schema")
      .def(nb::init<const nb::list&, const std::vector<TensorRole>&, const std::optional<nb::list>&>(),
           nb::arg("names"), nb::arg("roles"), nb::arg("model").none());
  nb::class_<Options>(module, "AggregationOptions").def(nb::init<Method, double, std::size_t, std::size_t, unsigned>());
  nb::class_<Rejection>(module, "UpdateRejection")
      .def_ro("update", &Rejection::update)
      .def_ro("problem", &Rejection::problem);
  nb::class_<Outlier>(module, "UpdateOutlier")
      .def_ro("update", &Outlier::update)
      .def_prop_ro("text", [](const Outlier& outlier) { return nb::str(to_python(outlier.message)); });
  nb::class_<Outcome>(module, "AggregationOutcome")
      .def_ro("rejected", &Outcome::rejected)
      .def_ro("outliers", &Outcome::outliers)
      .def_ro("used", &Outcome::used)
      .def_ro("invalid", &Outcome::invalid);
}

void bind_running(nb::module_& module) {
  nb::class_<RunningMean>(module, "RunningMean")
      .def(
          "__init__",
          [](RunningMean* self, const Schema& schema, unsigned threads) {
            new (self) RunningMean(schema.tensors, threads);
          },
          nb::keep_alive<1, 2>())
      .def_prop_ro("empty", &RunningMean::empty)
      .def("add",
           [](RunningMean& self, const nb::list& arrays, double weight) {
             Lender lender;
             const Update update{lender.views(arrays), weight};
             const UnlockedIfLarge unlocked(update.arrays);
             return self.add(update);
           })
      .def("finish", [](const RunningMean& self, const nb::list& results) {
        Lender lender;
        const std::vector<ArrayView> outputs = lender.views(results);
        const UnlockedIfLarge unlocked(outputs);
        return self.finish(outputs);
      });
}

void bind_server(nb::module_& module) {
  nb::enum_<Optimizer>(module, "ServerOptimizer")
      .value("momentum", Optimizer::momentum)
      .value("adam", Optimizer::adam)
      .value("yogi", Optimizer::yogi)
      .value("adagrad", Optimizer::adagrad);
  nb::class_<ServerSettings>(module, "ServerSettings")
      .def(nb::init<Optimizer, double, double, double, double, std::int64_t, unsigned>());
  module.def("server_state_sizes", [](const Schema& schema, Optimizer optimizer) {
    std::vector<std::int64_t> sizes;
    sizes.reserve(schema.tensors.size());
    for (const Tensor& tensor : schema.tensors) sizes.push_back(state_size(optimizer, tensor));
    return sizes;
  });
  module.def("server_step",
             [](const Schema& schema, const ServerSettings& settings, const nb::list& results, const nb::list& state) {
               Lender lender;
               const std::vector<ArrayView> outputs = lender.views(results), moments = lender.views(state);
               const UnlockedIfLarge unlocked(outputs);
               const ServerOutcome outcome = server_step(schema.tensors, settings, outputs, moments);
               return std::pair(outcome.invalid, outcome.spared);
             });
}

}  // namespace

void bind_aggregate(nb::module_& module) {
  bind_values(module);
  bind_running(module);
  bind_server(module);
  module.def("role_from_name", [](const nb::str& name) { return role_from_name(utf8(name)); });
  module.def("aggregate", aggregate_lists);
  module.def("inspect_update", inspect_list);
  module.def("copy_array", [](nb::handle from, nb::handle to) { copy_array(borrow(from).view, borrow(to).view); });
}

}  // namespace firstfault::python
