#include "firstfault/aggregate.h"

#include <cfloat>
#include <stdexcept>
#include <utility>

#include "check.h"
#include "firstfault/aggregate_running.h"
#include "firstfault/aggregate_server.h"
#include "samples.h"

using namespace firstfault;
using namespace firstfault::aggregation;
using namespace samples;

namespace {

static_assert(LDBL_MAX_EXP > DBL_MAX_EXP, "the reference needs a long double with more range than a double");

using Column = std::vector<long double>;

constexpr std::array kMethods{Method::mean, Method::median, Method::trimmed_mean, Method::krum, Method::similarity};

// Half the gap between 1 and the next value.
double rounding(DType dtype) {
  constexpr std::array kRounding{1e-14, 0x1.01p-24, 0x1.01p-11, 0x1.01p-8, 0x1.01p-4, 0x1.01p-3};
  return kRounding.at(static_cast<int>(dtype));
}

// Updates of one tensor, from the whole range of its type.
struct Round {
  Round(DType dtype, std::size_t rows, std::int64_t count, std::mt19937_64& random)
      : buffers(rows, Buffer(dtype, count)), result(dtype, count) {
    for (Buffer& buffer : buffers) {
      buffer.fill(random);
      updates.push_back({{buffer.view()}, static_cast<double>(1 + random() % 99) / 7});
    }
  }

  Outcome run(const Options& options) { return aggregate(tensors, updates, options, std::array{result.view()}); }

  [[nodiscard]] Column column(std::int64_t at) const {
    Column values;
    for (const Update& update : updates) values.push_back(update.arrays[0].at(at));
    return values;
  }

  [[nodiscard]] Column weights() const {
    Column values;
    for (const Update& update : updates) values.push_back(update.weight);
    return values;
  }

  void check_mean(std::int64_t at, const Column& values, const Column& shares, double accuracy = 1e-14) const {
    long double sum = 0, size = 0, total = 0;
    for (std::size_t i = 0; i < values.size(); ++i) {
      sum += values[i] * shares[i];
      size += std::abs(values[i]) * shares[i];
      total += shares[i];
    }
    const DType dtype = result.view().dtype;
    const long double underflow = info(dtype).smallest * (dtype == DType::float64 ? 2.0L * values.size() : 0.51L);
    CHECK(close(result.view().at(at), sum / total, rounding(dtype), accuracy * size / total + underflow));
  }

  std::vector<Tensor> tensors{{"w", TensorRole::parameter, std::nullopt}};
  std::vector<Buffer> buffers;
  std::vector<Update> updates;
  Buffer result;
};

template <class Body>
void on_random_rounds(Body body) {
  on_every_isa([&] {
    auto random = seeded(1);
    for (const DType dtype : kFloatTypes) {
      for (const auto& [rows, count] : {std::pair{1, 70}, {2, 2200}, {3, 1}, {6, 128}, {9, 65}, {16, 63}, {37, 9}}) {
        Round round(dtype, rows, count, random);
        body(round, count, random);
      }
    }
  });
}

long double squared_distance(const ArrayView& a, const ArrayView& b) {
  long double sum = 0;
  for (std::int64_t at = 0; at < a.count(); ++at) {
    const long double apart = static_cast<long double>(a.at(at)) - b.at(at);
    sum += apart * apart;
  }
  return sum;
}

}  // namespace

TEST(means_agree_with_long_double) {
  on_random_rounds([](Round& round, int count, auto&) {
    const Outcome outcome = round.run({});
    CHECK(outcome.rejected.empty() && !outcome.invalid);
    for (int at = 0; at < count; ++at) round.check_mean(at, round.column(at), round.weights());

    RunningMean running(round.tensors);
    for (const Update& update : round.updates) CHECK(!running.add(update));
    round.result = Buffer(round.result.view().dtype, count);
    CHECK(!running.finish(std::array{round.result.view()}));
    for (int at = 0; at < count; ++at) round.check_mean(at, round.column(at), round.weights());
  });
}

TEST(medians_and_trimmed_means_agree_with_a_sort) {
  on_random_rounds([](Round& round, int count, auto&) {
    for (const Method method : {Method::median, Method::trimmed_mean}) {
      CHECK(!round.run({.method = method, .trim = 0.25}).invalid);
      const auto cut = method == Method::median ? (std::ssize(round.updates) - 1) / 2 : std::ssize(round.updates) / 4;
      for (int at = 0; at < count; ++at) {
        Column values = round.column(at);
        std::ranges::sort(values);
        round.check_mean(at, {values.begin() + cut, values.end() - cut}, Column(values.size(), 1));
      }
    }
  });
}

TEST(the_network_finds_the_median_of_any_number_of_updates) {
  auto random = seeded(2);
  for (std::size_t rows = 1; rows < 300; rows += rows < 70 ? 1 : 57) {
    std::vector<std::array<float, 64>> values(rows);
    std::vector<Update> updates;
    for (auto& row : values) {
      for (float& value : row) value = static_cast<float>(random() % 4096);
      updates.push_back({{ArrayView::flat(row.data(), DType::float32, 64)}});
    }
    std::array<float, 64> result{};
    aggregate(std::array{Tensor{}}, updates, {.method = Method::median},
              std::array{ArrayView::flat(result.data(), DType::float32, 64)});
    for (std::size_t at = 0; at < result.size(); ++at) {
      std::vector<float> column(rows);
      std::ranges::transform(values, column.begin(), [&](const auto& row) { return row[at]; });
      std::ranges::sort(column);
      CHECK_EQ(result[at], (column[(rows - 1) / 2] + column[rows / 2]) / 2);
    }
  }
}

TEST(krum_chooses_a_best_score) {
  on_random_rounds([](Round& round, int, auto&) {
    const Outcome outcome = round.run({.method = Method::krum, .malicious = 1});
    const auto rows = std::ssize(round.updates);
    Column scores;
    for (const Update& update : round.updates) {
      Column distances;
      for (const Update& peer : round.updates) distances.push_back(squared_distance(update.arrays[0], peer.arrays[0]));
      std::ranges::sort(distances);
      const auto end = distances.begin() + std::min(rows, std::max<std::ptrdiff_t>(2, rows - 2));
      scores.push_back(std::accumulate(distances.begin(), end, 0.0L));
    }
    CHECK_EQ(outcome.used.size(), 1U);
    CHECK(close(scores.at(outcome.used.at(0)), std::ranges::min(scores), 1e-5));
    CHECK(round.result == round.buffers[outcome.used[0]]);
  });
}

TEST(similarity_agrees_with_long_double) {
  on_random_rounds([](Round& round, int count, auto&) {
    if (round.updates.size() < 3) return;
    round.run({.method = Method::similarity});
    Column shares(round.updates.size());
    for (int at = 0; at < count; ++at) {
      const Column values = round.column(at);
      const long double mean = std::accumulate(values.begin(), values.end(), 0.0L) / values.size();
      for (std::size_t i = 0; i < values.size(); ++i) shares[i] += (values[i] - mean) * (values[i] - mean);
    }
    const long double farthest = std::sqrt(std::ranges::max(shares));
    for (long double& share : shares) share = farthest == 0 ? 1 : 1 / (std::sqrt(share) / farthest + 1e-5L);
    const Column weights = round.weights();
    const long double all_shares = std::accumulate(shares.begin(), shares.end(), 0.0L);
    const long double all_weights = std::accumulate(weights.begin(), weights.end(), 0.0L);
    for (std::size_t i = 0; i < shares.size(); ++i) shares[i] = shares[i] / all_shares + weights[i] / all_weights;
    for (int at = 0; at < count; ++at) round.check_mean(at, round.column(at), shares, 1e-9);
  });
}

TEST(one_bad_value_anywhere_rejects_its_update_and_no_other) {
  on_random_rounds([](Round& round, int, std::mt19937_64& random) {
    const Method method = kMethods[random() % kMethods.size()];
    const std::size_t bad = random() % round.updates.size();
    round.buffers[bad].poison(random, 1);
    round.updates[bad].weight *= static_cast<double>(random() % 2);
    const Outcome outcome = round.run({.method = method});
    CHECK(outcome.rejected.size() == 1 && outcome.rejected[0].update == bad);
    const Buffer with_it = round.result;
    round.updates.erase(round.updates.begin() + static_cast<std::ptrdiff_t>(bad));
    CHECK_EQ(round.run({.method = method}).used.empty(), round.updates.empty());
    CHECK(round.result == with_it);
  });
}

TEST(a_mask_passes_through_every_type_that_can_hold_one) {
  on_random_rounds([](Round& round, int count, std::mt19937_64& random) {
    if (round.result.view().dtype == DType::float8_e4m3fn) return;
    round.tensors[0].name = std::string("mask");
    for (Buffer& buffer : round.buffers) buffer.set_bits(count - 1, (buffer.largest_bits() + 1) | buffer.sign_bit());
    const Outcome outcome = round.run({.method = kMethods[random() % kMethods.size()]});
    CHECK(outcome.rejected.empty() && !outcome.invalid);
    CHECK_EQ(round.result.view().at(count - 1), -HUGE_VAL);
  });
}

TEST(any_strides_are_read_in_row_major_order) {
  auto random = seeded(3);
  for (int trial = 0; trial < 24; ++trial) {
    Buffer source(kFloatTypes[trial % kFloatTypes.size()], 6000);
    source.fill(random);
    const ArrayView view = scrambled(source.view(), random);
    const Buffer memory(view.dtype, view.count());
    const ArrayView result =
        ArrayView::contiguous(memory.view().data, view.dtype, std::span(view.shape).first(view.rank));
    aggregate(std::array{Tensor{}}, std::vector<Update>(2, {{view}}), {}, std::array{result});
    CHECK(squared_distance(result, view) == 0);
  }
}

TEST(server_steps_agree_with_long_double) {
  on_every_isa([] {
    auto random = seeded(4);
    for (const Optimizer optimizer : {Optimizer::momentum, Optimizer::adam, Optimizer::yogi, Optimizer::adagrad}) {
      for (const DType dtype : kFloatTypes) {
        constexpr int kCount = 70;
        Buffer model(dtype, kCount), result(dtype, kCount);
        const std::array tensors{Tensor{"w", TensorRole::parameter, model.view()}};
        const Buffer state(DType::float64, state_size(optimizer, tensors[0]));
        Column first(kCount), second(kCount);
        for (int round = 1; round <= 3; ++round) {
          result.fill(random);
          const Buffer old(dtype, kCount), mean(dtype, kCount);
          copy_array(model.view(), old.view());
          copy_array(result.view(), mean.view());
          const ServerSettings settings{optimizer, 0.125, 0.5, 0.75, 1e-3, round};
          CHECK(!server_step(tensors, settings, std::array{result.view()}, std::array{state.view()}).invalid);
          CHECK(model == result);
          for (int at = 0; at < kCount; ++at) {
            const long double from = old.view().at(at), change = mean.view().at(at) - from, square = change * change;
            long double move = first[at] = first[at] / 2 + change / (optimizer == Optimizer::momentum ? 1 : 2);
            if (optimizer == Optimizer::adam) second[at] = 0.75L * second[at] + square / 4;
            if (optimizer == Optimizer::adam)
              move *= std::sqrt(1 - std::pow(0.75, round + 1)) / (1 - std::pow(0.5, round + 1));
            if (optimizer == Optimizer::yogi && square != second[at])
              second[at] += std::copysign(square / 4, square - second[at]);
            if (optimizer == Optimizer::adagrad) second[at] += square;
            if (optimizer != Optimizer::momentum) move /= std::sqrt(second[at]) + 1e-3L;
            const long double slack = 1e-12 * (std::abs(from) + std::abs(move)) + info(dtype).smallest + 1e-300;
            CHECK(close(result.view().at(at), from + move / 8, rounding(dtype), slack));
          }
        }
      }
    }
  });
}

TEST(threads_change_nothing) {
  auto random = seeded(5);
  constexpr std::int64_t kCount = 140'001;
  std::vector<double> values(kCount + 16);
  for (double& value : values) value = static_cast<double>(random() % 100'000) / 999;
  Round round(DType::float64, 0, kCount, random);
  for (int row = 0; row < 16; ++row) round.updates.push_back({{ArrayView::flat(&values[row], DType::float64, kCount)}});
  for (const Method method : kMethods) {
    round.run({.method = method, .select = 3, .threads = 1});
    const Buffer alone = std::exchange(round.result, Buffer(DType::float64, kCount));
    round.run({.method = method, .select = 3, .threads = 2});
    CHECK(round.result == alone);
  }
}

TEST(arrays_that_do_not_fit_are_refused) {
  auto random = seeded(6);
  Round round(DType::float32, 2, 8, random);
  round.updates[1].arrays[0].shape[0] = 7;
  try {
    round.run({});
    CHECK(false);
  } catch (const std::invalid_argument& error) {
    CHECK_EQ(std::string(error.what()), "the arrays of a tensor differ in shape or type");
  }
}
