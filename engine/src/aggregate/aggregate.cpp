// Aggregates one round. A round is first aggregated as if every update were valid, and checked in that same pass. If
// one was not, the round starts again without it, so that it leaves no trace in the result.
#include "firstfault/aggregate.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "aggregate/distances.h"
#include "aggregate/validate.h"
#include "simd/float_mode.h"

namespace firstfault::aggregation {
namespace {

// Holds some of a round's updates.
struct Selection {
  Selection(std::span<const Update> updates, std::vector<std::size_t> chosen, unsigned threads)
      : positions(std::move(chosen)), table(rows_of(updates, positions), threads) {
    for (const std::size_t position : positions) weights.push_back(updates[position].weight);
  }

  static std::vector<std::span<const ArrayView>> rows_of(std::span<const Update> updates,
                                                         std::span<const std::size_t> positions) {
    std::vector<std::span<const ArrayView>> rows;
    for (const std::size_t position : positions) rows.emplace_back(updates[position].arrays);
    return rows;
  }

  [[nodiscard]] bool weightless() const { return std::ranges::max(weights) == 0; }

  std::vector<std::size_t> positions;
  Table table;
  std::vector<double> weights;
};

// Combines one selection of updates, and checks them on the way.
class Round {
 public:
  Round(std::span<const Tensor> tensors, std::span<const Update> updates, std::vector<std::size_t> positions,
        const Options& options, std::span<const ArrayView> results)
      : tensors_(tensors),
        updates_(updates),
        options_(options),
        results_(results),
        all_(updates, std::move(positions), options.threads),
        survey_(all_.table) {}

  // Returns the problem of each update.
  std::vector<std::optional<Problem>> first_pass() {
    const Table& table = all_.table;
    if (!has_result() || options_.method == Method::similarity) {
      table.sweep([&](const Block& block) { survey_.measure(block); });
    } else if (options_.method == Method::krum) {
      Krum krum(table);
      table.sweep([&](const Block& block) {
        survey_.measure(block);
        krum.measure(block);
      });
      for (const std::size_t row : krum.select(options_.malicious, options_.select)) {
        used_.push_back(all_.positions[row]);
      }
    } else {
      const Rule rule = column_rule();
      write(table, [&](const Block& block, const ArrayView& to) { return rule.write(block, to, survey_.ring(block)); });
      used_ = all_.positions;
    }
    survey_.finish(table);
    scan_suspects();
    return check_rows(tensors_, table, stats_);
  }

  // For a round with no problem.
  void finish(Outcome& outcome) {
    outcome.outliers = find_outliers(tensors_, all_.table, survey_, all_.weights);
    for (Outlier& outlier : outcome.outliers) outlier.update = all_.positions[outlier.update];
    if (!has_result()) return;
    if (options_.method == Method::krum) write_chosen();
    if (options_.method == Method::similarity) write_by_similarity();
    outcome.used = used_;
    outcome.invalid = check_result();
  }

 private:
  [[nodiscard]] bool has_result() const { return !results_.empty() && !all_.weightless(); }

  [[nodiscard]] Rule column_rule() const {
    const std::size_t rows = all_.table.rows();
    if (options_.method == Method::mean) return Rule::mean(all_.weights);
    if (options_.method == Method::median) return Rule::median(rows);
    return Rule::trimmed(rows,
                         std::min(static_cast<std::size_t>(options_.trim * static_cast<double>(rows)), (rows - 1) / 2));
  }

  template <class Write>
  void write(const Table& table, Write write_block) {
    std::vector<char> odd(table.pieces().size());
    table.sweep([&](const Block& block) {
      const Table::Piece& piece = table.pieces()[block.piece];
      if (block.begin == piece.begin) map_pages(results_[block.tensor], piece);
      if (!write_block(block, results_[block.tensor])) odd[block.piece] = 1;
    });
    not_finite_.assign(tensors_.size(), false);
    for (std::size_t piece = 0; piece < odd.size(); ++piece) {
      if (odd[piece] != 0) not_finite_[table.pieces()[piece].tensor] = true;
    }
  }

  void write_chosen() {
    Selection chosen(updates_, used_, options_.threads);
    if (chosen.weightless()) std::ranges::fill(chosen.weights, 1);
    const Rule rule = Rule::mean(chosen.weights);
    write(chosen.table, [&](const Block& block, const ArrayView& to) { return rule.write(block, to); });
  }

  void write_by_similarity() {
    used_ = all_.positions;
    std::erase_if(used_, [&](std::size_t position) { return updates_[position].weight == 0; });
    const Selection weighted(updates_, used_, options_.threads);
    const Spread spread = spread_about(weighted.table, Rule::trimmed(used_.size(), 0), nullptr);
    std::vector<Rule> rules;
    for (std::size_t tensor = 0; tensor < tensors_.size(); ++tensor) {
      const bool floats = is_float(weighted.table.at(tensor).dtype);
      rules.push_back(Rule::mean(floats ? similarity_weights(spread[tensor], weighted.weights) : weighted.weights));
    }
    write(weighted.table,
          [&](const Block& block, const ArrayView& to) { return rules[block.tensor].write(block, to); });
  }

  void scan_suspects() {
    const Table& table = all_.table;
    std::vector<ArrayView> arrays;
    std::vector<std::size_t> places;
    for (std::size_t tensor = 0; tensor < tensors_.size(); ++tensor) {
      for (std::size_t row = 0; row < table.rows(); ++row) {
        if (tensors_[tensor].role != TensorRole::variance && !survey_.suspect(tensor, row)) continue;
        arrays.push_back(table.at(tensor, row));
        places.push_back(tensor * table.rows() + row);
      }
    }
    std::vector<Stats> found(arrays.size());
    scan_many(arrays, found, options_.threads);
    stats_.resize(tensors_.size() * table.rows());
    for (std::size_t i = 0; i < found.size(); ++i) stats_[places[i]] = found[i];
  }

  [[nodiscard]] std::optional<Problem> check_result() const {
    const std::size_t rows = all_.table.rows();
    for (std::size_t tensor = 0; tensor < tensors_.size(); ++tensor) {
      if (!not_finite_[tensor] && tensors_[tensor].role != TensorRole::variance) continue;
      const bool masked = std::ranges::any_of(std::span(stats_).subspan(tensor * rows, rows), &Stats::bad);
      if (auto problem = check_tensor(tensors_, tensor, scan(results_[tensor]), masked)) return problem;
    }
    return std::nullopt;
  }

  std::span<const Tensor> tensors_;
  std::span<const Update> updates_;
  const Options& options_;
  std::span<const ArrayView> results_;
  Selection all_;
  Survey survey_;
  std::vector<Stats> stats_;
  std::vector<std::size_t> used_;
  std::vector<bool> not_finite_;
};

void validate(std::span<const Tensor> tensors, std::span<const Update> updates, const Options& options,
              std::span<const ArrayView> results) {
  if (!(options.trim >= 0 && options.trim < 0.5)) throw std::invalid_argument("trim must be from 0 to below 0.5");
  if (options.select == 0) throw std::invalid_argument("select must be 1 or more");
  if (!results.empty()) require_fit(tensors, results);
  for (const Update& update : updates) {
    require_fit(tensors, update.arrays);
    for (std::size_t i = 0; i < tensors.size(); ++i) require_alike(update.arrays[i], updates[0].arrays[i]);
  }
  if (updates.empty()) return;
  for (std::size_t i = 0; i < results.size(); ++i) require_result(results[i], updates[0].arrays[i]);
}

}  // namespace

Outcome aggregate(std::span<const Tensor> tensors, std::span<const Update> updates, const Options& options,
                  std::span<const ArrayView> results) {
  const DefaultFloatMode mode;
  validate(tensors, updates, options, results);
  Outcome outcome;
  std::vector<std::size_t> valid;
  const auto sort_out = [&](std::size_t position, std::optional<Problem> problem) {
    if (problem) {
      outcome.rejected.push_back({position, std::move(*problem)});
    } else {
      valid.push_back(position);
    }
  };
  for (std::size_t i = 0; i < updates.size(); ++i) sort_out(i, check_weight(updates[i].weight));
  while (!valid.empty()) {
    const std::vector<std::size_t> tried = std::exchange(valid, {});
    Round round(tensors, updates, tried, options, results);
    auto problems = round.first_pass();
    for (std::size_t row = 0; row < tried.size(); ++row) sort_out(tried[row], std::move(problems[row]));
    if (valid.size() < tried.size()) continue;
    round.finish(outcome);
    break;
  }
  std::ranges::sort(outcome.rejected, {}, &Rejection::update);
  return outcome;
}

Inspection inspect(std::span<const Tensor> tensors, const Update& update, unsigned threads) {
  const DefaultFloatMode mode;
  require_fit(tensors, update.arrays);
  std::vector<Stats> stats(tensors.size());
  scan_many(update.arrays, stats, threads);
  Inspection inspection{check_weight(update.weight), {}};
  for (const Stats& part : stats) inspection.stats = inspection.stats.merged(part);
  if (inspection.problem) return inspection;
  inspection.problem = check_rows(tensors, Table(std::array{std::span(update.arrays)}, 1), stats).front();
  return inspection;
}

}  // namespace firstfault::aggregation
