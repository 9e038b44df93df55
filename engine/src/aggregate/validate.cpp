#include "aggregate/validate.h"

#include <algorithm>
#include <cstring>

#include "firstfault/state.h"
#include "state/names.h"

namespace firstfault::aggregation {
namespace {

using state::Purpose;

Problem not_finite(std::span<const Tensor> tensors, std::size_t tensor, const Stats& stats) {
  return {stats.nan > 0 ? Defect::nan : Defect::inf, tensor, describe_bad_values(tensors[tensor].name, stats)};
}

// Says how many updates must hold the same infinities for them to count as written on purpose.
enum class Support : std::uint8_t { not_needed, most, all, none_suffice };

Support support_needed(const Tensor& tensor, const ArrayView& array, const Stats& stats) {
  const Purpose purpose = state::purpose_of(tensor.name);
  const bool negative = stats.negative_inf == stats.inf, whole = stats.inf == stats.count;
  // These are written again while a model trains, so what the global one holds says nothing.
  if ((purpose == Purpose::mask && negative) || (purpose == Purpose::running_max && negative && whole) ||
      (purpose == Purpose::running_min && stats.negative_inf == 0 && whole)) {
    return Support::most;
  }
  if (tensor.model || purpose == Purpose::learned) return Support::none_suffice;
  if (purpose == Purpose::bound || (purpose == Purpose::log_domain && negative)) return Support::most;
  if (!negative || whole) return Support::none_suffice;
  const bool telling = stats.count >= 16 || (stats.min == 0 && stats.max == 0);
  return array.rank >= 2 && telling && 4 * stats.inf >= stats.count ? Support::most : Support::all;
}

// Returns for each array the fewest of the arrays that share any one of its infinities.
std::vector<std::size_t> least_support(std::span<const ArrayView> arrays) {
  std::vector<std::span<const ArrayView>> rows;
  for (const ArrayView& array : arrays) rows.emplace_back(&array, 1);
  std::vector<std::size_t> least(arrays.size(), arrays.size());
  std::vector<std::array<std::size_t, 2>> holders;
  Table(rows, 1).sweep([&](const Block& block) {
    const auto same = [&](const std::byte* row) { return std::memcmp(row, block.rows.data[0], block.bytes()) == 0; };
    if (std::all_of(block.rows.data + 1, block.rows.data + block.rows.size, same)) return;
    const auto for_each_infinity = [&](auto body) {
      for (std::size_t row = 0; row < arrays.size(); ++row) {
        block.widen(row, block.scratch.values);
        for (std::size_t at = 0; at < block.count; ++at) {
          const double value = block.scratch.values[at];
          if (std::isinf(value)) body(row, holders[at][value < 0 ? 0 : 1]);
        }
      }
    };
    holders.assign(block.count, {});
    for_each_infinity([](std::size_t, std::size_t& count) { ++count; });
    for_each_infinity([&](std::size_t row, std::size_t count) { least[row] = std::min(least[row], count); });
  });
  return least;
}

bool model_holds_them(const Tensor& tensor, const ArrayView& array, const Stats& stats) {
  // A global model whose weights have overflowed does not excuse the clients that send them back.
  if (!tensor.model || (stats.negative_inf < stats.inf && state::purpose_of(tensor.name) == Purpose::learned)) {
    return false;
  }
  return least_support(std::array{array, *tensor.model}).front() == 2;
}

}  // namespace

std::optional<Problem> check_weight(double weight) {
  if (std::isfinite(weight) && weight >= 0) return std::nullopt;
  return Problem{
      Defect::weight, std::nullopt, {"state.bad_weight", {{"weight", weight}, {"finite", std::isfinite(weight)}}}};
}

std::optional<Problem> check_tensor(std::span<const Tensor> tensors, std::size_t tensor, const Stats& stats,
                                    bool may_be_infinite) {
  const std::string& name = tensors[tensor].name;
  const bool variance = tensors[tensor].role == TensorRole::variance;
  if (stats.nan > 0 || (stats.inf > 0 && (variance || !may_be_infinite))) return not_finite(tensors, tensor, stats);
  if (!variance || !(stats.min < 0)) return std::nullopt;
  return Problem{Defect::state, tensor, {"state.below_zero", {{"name", name}, {"min", stats.min}}}};
}

std::vector<std::optional<Problem>> check_rows(std::span<const Tensor> tensors, const Table& table,
                                               std::span<const Stats> stats) {
  const std::size_t rows = table.rows();
  std::vector<std::optional<Problem>> problems(rows);
  std::vector<Support> needs(stats.size(), Support::not_needed);
  for (std::size_t i = 0; i < stats.size(); ++i) {
    const std::size_t tensor = i / rows, row = i % rows;
    if (problems[row]) continue;
    const ArrayView& array = table.at(tensor, row);
    if (stats[i].inf > 0 && stats[i].nan == 0 && !model_holds_them(tensors[tensor], array, stats[i])) {
      needs[i] = support_needed(tensors[tensor], array, stats[i]);
    }
    problems[row] = check_tensor(tensors, tensor, stats[i], needs[i] != Support::none_suffice);
  }
  if (std::ranges::any_of(problems, [](const auto& problem) { return problem.has_value(); })) return problems;

  for (std::size_t tensor = 0; tensor < tensors.size(); ++tensor) {
    std::vector<std::size_t> support;
    for (std::size_t row = 0; row < rows; ++row) {
      const std::size_t i = tensor * rows + row;
      if (problems[row] || needs[i] == Support::not_needed) continue;
      if (support.empty()) support = least_support({&table.at(tensor), rows});
      const std::size_t enough = needs[i] == Support::most ? rows / 2 + 1 : std::max<std::size_t>(rows, 2);
      if (support[row] < enough) problems[row] = not_finite(tensors, tensor, stats[i]);
    }
  }
  return problems;
}

}  // namespace firstfault::aggregation
