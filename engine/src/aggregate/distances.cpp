#include "aggregate/distances.h"

#include <algorithm>
#include <cstring>
#include <numeric>

namespace firstfault::aggregation {
namespace {

constexpr double kLeastSafe = 0x1p-900, kGreatestSafe = 0x1p900;

void add_gap(const Block& block, const Scratch::Values& a, const Scratch::Values& b, WideSum& sum) {
  constexpr int kShift = 600;
  const auto gap = [&](int before, int after) {
    return wide().gap(a.data(), b.data(), block.rows.count, std::ldexp(1, before), std::ldexp(1, after));
  };
  const double plain = gap(0, 0);
  if (plain > kGreatestSafe) return sum.add(gap(-kShift, 0), 2 * kShift);
  if (plain < kLeastSafe && block.dtype == DType::float64) return sum.add(gap(0, kShift), -2 * kShift);
  sum.add(plain);
}

std::size_t pair_index(std::size_t high, std::size_t low) { return high * (high - 1) / 2 + low; }

}  // namespace

double log_distance(const WideSum& squares) { return (std::log2(squares.scaled()) + squares.exponent()) / 2; }

Spread spread_about(const Table& table, const Rule& centre, const Table::Filter& wanted) {
  const std::vector<WideSum> zeros(table.rows() + 1);
  Spread by_piece(table.pieces().size(), zeros), by_tensor(table.tensors(), zeros);
  table.sweep(
      [&](const Block& block) {
        Scratch& scratch = block.scratch;
        centre.apply(block);
        for (std::size_t row = 0; row < table.rows(); ++row) {
          block.widen(row, scratch.other);
          add_gap(block, scratch.values, scratch.other, by_piece[block.piece][row]);
        }
        std::fill_n(scratch.other.begin(), block.rows.count, 0);
        add_gap(block, scratch.values, scratch.other, by_piece[block.piece].back());
      },
      [&](std::size_t tensor) { return is_float(table.at(tensor).dtype) && (!wanted || wanted(tensor)); });
  for (std::size_t piece = 0; piece < by_piece.size(); ++piece) {
    for (std::size_t i = 0; i < zeros.size(); ++i) by_tensor[table.pieces()[piece].tensor][i].merge(by_piece[piece][i]);
  }
  return by_tensor;
}

std::vector<double> similarity_weights(std::span<const WideSum> spread, std::span<const double> weights) {
  // Added to each distance, as a share of the greatest, so that an update at the mean divides nothing by zero.
  constexpr double kFloor = 1e-5;
  std::vector<double> nearness(weights.size());
  std::ranges::transform(spread.first(weights.size()), nearness.begin(), log_distance);
  const double farthest = std::ranges::max(nearness), heaviest = std::ranges::max(weights);
  double all_nearness = 0, all_weights = 0;
  for (std::size_t row = 0; row < weights.size(); ++row) {
    nearness[row] = std::isinf(farthest) ? 1 : 1 / (std::exp2(nearness[row] - farthest) + kFloor);
    all_nearness += nearness[row];
    all_weights += weights[row] / heaviest;
  }
  for (std::size_t row = 0; row < weights.size(); ++row) {
    nearness[row] = nearness[row] / all_nearness + weights[row] / heaviest / all_weights;
  }
  return nearness;
}

Krum::Krum(const Table& table)
    : rows_(table.rows()), pairs_(table.groups(), std::vector<WideSum>(pair_index(rows_, 0))) {
  for (const Table::Piece& piece : table.pieces()) has_floats_ |= is_float(table.at(piece.tensor).dtype);
}

void Krum::measure(const Block& block) {
  // Beside floats, integers are counters, whose differences would outweigh those of all the parameters.
  if (is_float(block.dtype) != has_floats_) return;
  const double least = block.dtype == DType::float64 ? kLeastSafe : 0x1p-90;
  const Rows& rows = block.rows;
  Scratch& scratch = block.scratch;
  scratch.gaps.assign(rows_, 0);
  for (std::size_t high = 1; high < rows_; ++high) {
    if (has_floats_) block.kernel().rough_gaps(rows.data[high], {rows.data, high, rows.count}, scratch.gaps.data());
    for (std::size_t low = 0; low < high; ++low) {
      WideSum& sum = pairs_[block.group][pair_index(high, low)];
      const double rough = scratch.gaps[low];
      if (rough > least && rough < kGreatestSafe) {
        sum.add(rough);
      } else if (std::memcmp(rows.data[high], rows.data[low], block.bytes()) != 0) {
        block.widen(high, scratch.values);
        block.widen(low, scratch.other);
        add_gap(block, scratch.values, scratch.other, sum);
      }
    }
  }
}

std::vector<std::size_t> Krum::select(std::size_t malicious, std::size_t count) const {
  const std::size_t nearest = std::min(rows_ - 1, rows_ > 2 && rows_ - 2 > malicious ? rows_ - 2 - malicious : 1);
  std::vector<double> scores(rows_);
  std::vector<std::pair<double, WideSum>> peers;
  for (std::size_t row = 0; row < rows_; ++row) {
    peers.clear();
    for (std::size_t peer = 0; peer < rows_; ++peer) {
      if (peer == row) continue;
      WideSum squares;
      for (const auto& group : pairs_) squares.merge(group[pair_index(std::max(row, peer), std::min(row, peer))]);
      peers.emplace_back(log_distance(squares), squares);
    }
    std::ranges::sort(peers, {}, [](const auto& peer) { return peer.first; });
    WideSum score;
    for (std::size_t i = 0; i < nearest; ++i) score.merge(peers[i].second);
    scores[row] = log_distance(score);
  }
  std::vector<std::size_t> best(rows_);
  std::iota(best.begin(), best.end(), 0);
  std::ranges::stable_sort(best, {}, [&](std::size_t row) { return scores[row]; });
  best.resize(std::min(count, rows_));
  std::ranges::sort(best);
  return best;
}

}  // namespace firstfault::aggregation
