#include "firstfault/history.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <random>
#include <vector>

#include "check.h"
#include "messages.h"

using namespace firstfault;

namespace {

struct Step : Observation {
  std::vector<double> norms{1, 1, 1};
};

struct Run {
  History history;
  std::vector<std::int64_t> warnings;

  Run(std::int64_t steps, const std::function<void(Step&)>& edit) {
    for (std::int64_t i = 0; i < steps; ++i) {
      Step step{{.step = i, .loss = 1, .learning_rate = 0.1, .input_scale = 1}};
      edit(step);
      if (history.add(step, step.norms)) warnings.push_back(i);
    }
  }

  [[nodiscard]] Divergence fault() const {
    const std::vector<std::string> names{"body.0.weight", "body.0.bias", "head.weight"};
    return history.diverged(names, true).value_or(Divergence{.onset = -1, .layer = {}, .message = {}});
  }

  [[nodiscard]] bool quiet() const { return warnings.empty() && fault().onset == -1; }
  [[nodiscard]] bool says(std::string_view parameters) const {
    return check::written(fault().message).find(parameters) != std::string::npos;
  }
};

// 1 until the onset, and `rate` times more with each step from there.
double growing(const Step& step, std::int64_t onset, double rate) {
  return step.step < onset ? 1 : std::pow(rate, static_cast<double>(step.step - onset + 1));
}

// Log-normal, with a deviation in decades.
auto noise(unsigned seed, double decades) {
  return [engine = std::mt19937(seed), normal = std::normal_distribution(0.0, decades)]() mutable {
    return std::pow(10.0, normal(engine));
  };
}

}  // namespace

TEST(a_blow_up_is_dated_and_warned_of_once) {
  const Run run(230, [](Step& step) { step.loss = growing(step, 200, 10); });
  const Divergence found = run.fault();
  CHECK_EQ(run.warnings, std::vector<std::int64_t>{206});
  CHECK_EQ(found.onset, 200);
  CHECK_EQ(found.steps, 30);
  CHECK(std::abs(std::log10(found.growth) - 30) < 1e-6);
  CHECK(found.change == Change::none);
  CHECK(check::written(found.message).starts_with("state.divergence( overflowed=1 "));
  const std::optional<Divergence> warning = run.history.diverged({}, false);
  CHECK(warning && check::written(warning->message).starts_with("state.divergence( overflowed=0 ") &&
        warning->layer.empty());
}

TEST(a_blow_up_too_fast_for_a_warning) {
  const Run run(52, [](Step& step) { step.loss = growing(step, 50, 1e8); });
  CHECK(run.warnings.empty());
  CHECK_EQ(run.fault().onset, 50);
}

TEST(a_small_rise_and_a_huge_one_are_a_blow_up_but_one_spike_is_not) {
  const auto ending = [](double last_but_one) {
    return Run(52, [&](Step& step) { step.loss = step.step < 50 ? 1 : step.step == 50 ? last_but_one : 1e12; });
  };
  CHECK_EQ(ending(20).fault().onset, 50);
  CHECK(ending(1).quiet());
}

namespace {

// The losses are those of the steps after step 50, which is the first to have the new rate.
Run after_leap(const std::vector<double>& losses, double rate = 10, double early_rate = 0.1) {
  return {51 + std::ssize(losses), [&](Step& step) {
            if (step.step < 10) step.learning_rate = early_rate;
            if (step.step >= 50) step.learning_rate = rate;
            if (step.step > 50) step.loss = losses[step.step - 51];
          }};
}

}  // namespace

TEST(a_leap_in_the_rate_explains_a_short_or_ragged_climb) {
  for (const auto& losses : std::vector<std::vector<double>>{{1e15}, {4, 1e3}, {3e10, 300}, {60, 6, 4e5, 50}}) {
    const Run run = after_leap(losses);
    CHECK_EQ(run.fault().onset, 50);
    CHECK(run.says("rate_rose( before=0.1 after=10 "));
    CHECK(!run.history.diverged({}, false));
  }
}

TEST(a_leap_that_the_loss_bore_explains_nothing) {
  for (const auto& losses : std::vector<std::vector<double>>{{}, {1}, {4, 5}, {1e3, 30, 1}, {1, 1, 1, 1e15}}) {
    CHECK(after_leap(losses).quiet());
  }
  CHECK(after_leap(std::vector<double>(20, 100)).quiet());
}

TEST(a_small_rise_a_restart_and_a_warm_up_are_no_leaps) {
  CHECK(after_leap({1e15}, 0.3).quiet());
  CHECK(after_leap({1e15}, 10, 10).quiet());
  for (std::int64_t spike = 1; spike < 12; ++spike) {
    CHECK(Run(spike + 1, [&](Step& step) {
            step.learning_rate = 1e-9 + 0.01 * static_cast<double>(step.step);
            if (step.step == spike) step.loss = 1e15;
          }).quiet());
  }
}

TEST(a_blow_up_from_the_first_update) {
  const Run run(5, [](Step& step) { step.loss = growing(step, 1, 100); });
  CHECK_EQ(run.fault().onset, 0);
}

TEST(a_loss_that_runs_to_minus_infinity) {
  CHECK_EQ(Run(60, [](Step& step) { step.loss = -growing(step, 40, 10); }).fault().onset, 40);
}

TEST(the_layer_that_goes_first_is_not_the_one_that_ends_largest) {
  const Run run(60, [](Step& step) {
    step.loss = growing(step, 40, 10);
    step.norms = {1, growing(step, 40, 5), 100 * growing(step, 44, 50)};
  });
  CHECK_EQ(run.fault().layer, "body.0");
}

TEST(parameters_may_be_added_and_need_no_names) {
  const Run run(600, [](Step& step) {
    step.loss = growing(step, 580, 10);
    step.norms.resize(step.step < 301 ? 2 : 5, step.loss);
    if (step.step >= 301) step.norms[2] = step.loss;
  });
  CHECK_EQ(run.fault().layer, "head");
}

TEST(the_onset_moves_back_to_the_change_that_caused_it) {
  const Run run(130, [](Step& step) {
    step.loss = growing(step, 103, 3);
    step.learning_rate = step.step < 100 ? 0.1 : 2.5;
  });
  CHECK_EQ(run.fault().onset, 100);
  CHECK(run.says("rate_rose( before=0.1 after=2.5 "));
}

TEST(changes_long_before_or_after_the_onset_are_not_blamed) {
  const Run run(130, [](Step& step) {
    step.loss = growing(step, 100, 10);
    step.learning_rate = step.step < 60 ? 0.1 : 2.5;
    step.input_scale = growing(step, 102, 10);
  });
  CHECK_EQ(run.fault().onset, 100);
  CHECK(run.fault().change == Change::none);
}

TEST(a_new_shape_is_blamed_only_where_shapes_were_steady) {
  const auto with_batch = [](auto batch) {
    return Run(120, [&](Step& step) {
      step.loss = growing(step, 100, 10);
      step.input_shape = InputShape::of(std::array<std::int64_t, 2>{batch(step.step), 8});
    });
  };
  CHECK(with_batch([](std::int64_t i) { return i < 100 ? 32 : 512; }).says("before=[32, 8] after=[512, 8]"));
  CHECK(with_batch([](std::int64_t i) { return i == 98 ? 5 : 32; }).fault().change == Change::none);
  CHECK(with_batch([](std::int64_t i) { return i + 1; }).fault().change == Change::none);
}

TEST(gradients_count_only_where_the_loss_is_unknown) {
  const auto with_loss = [](double loss) {
    return Run(60, [&](Step& step) {
      step.loss = loss;
      step.norms[2] = growing(step, 40, 10);
    });
  };
  CHECK_EQ(with_loss(Observation::kUnknown).fault().onset, 40);
  CHECK(with_loss(1).quiet());
}

TEST(steps_that_are_not_finite_are_left_out) {
  const Run run(62, [](Step& step) {
    step.loss = step.step < 60 ? growing(step, 40, 10) : HUGE_VAL;
    if (step.step % 7 == 0) step.norms[0] = Observation::kUnknown;
  });
  CHECK_EQ(run.fault().steps, 20);
  CHECK(Run(9, [](Step& step) { step.loss = step.norms[0] = Observation::kUnknown; }).quiet());
  CHECK(Run(0, [](Step&) {}).quiet());
}

TEST(a_blow_up_that_came_back_does_not_explain_a_later_fault) {
  const Run run(100, [](Step& step) { step.loss = step.step < 55 ? growing(step, 40, 10) : 2; });
  CHECK_EQ(run.warnings.size(), 1U);
  CHECK_EQ(run.fault().onset, -1);
}

TEST(a_blow_up_that_stays_up_keeps_its_exact_onset) {
  const Run run(9000, [](Step& step) { step.loss = std::min(growing(step, 1001, 10), 1e20); });
  CHECK_EQ(run.fault().onset, 1001);
}

TEST(noisy_blow_ups_of_any_speed_are_dated) {
  for (const double rate : {1.003, 1.03, 1.3, 3.0, 30.0}) {
    const auto per_decade = static_cast<std::int64_t>(std::ceil(1 / std::log10(rate)));
    for (unsigned seed = 0; seed < 10; ++seed) {
      auto jitter = noise(seed, 0.15);
      const Run run(3000 + 12 * per_decade, [&](Step& step) { step.loss = growing(step, 3000, rate) * jitter(); });
      CHECK_EQ(run.warnings.size(), 1U);
      CHECK(std::abs(run.fault().onset - 3000) <= per_decade);
    }
  }
}

// Asks at every step, as if an unrelated NaN had come then.
TEST(noise_spikes_jumps_and_drift_are_no_divergence) {
  const std::vector<std::function<double(double)>> levels{
      [](double) { return 1; },
      [](double i) { return i == 150 ? 1e30 : 1; },
      [](double i) { return i < 150 ? 1 : 1e12; },
      [](double i) { return std::pow(1e4, std::floor(i / 140)); },
      [](double i) { return std::pow(10, i / 100); },
      [](double i) { return i < 200 ? std::pow(10, -i / 20) : std::min(1.0, std::pow(10, i - 210)); },
      [](double i) { return 1e4 * std::sin(i / 30); },
      [](double i) { return std::fmod(i, 2) == 0 ? 1e-3 : 1e7; },
  };
  for (const auto& level : levels) {
    int alarms = 0;
    for (unsigned seed = 0; seed < 12; ++seed) {
      const double decades = 0.05 * (seed + 1);
      auto jitter = noise(seed, decades);
      History history;
      for (int i = 0; i < 400; ++i) {
        const bool warned = history.add({.step = i, .loss = level(i) * jitter()}, {});
        // Wilder noise, on top of a real rise, can pass for a blow-up for a step or two. It still must not warn.
        if (warned || (decades < 0.4 && history.diverged({}, true))) ++alarms;
      }
    }
    CHECK_EQ(alarms, 0);
  }
}

TEST(two_million_steps_stay_bounded_and_exact) {
  const Run run(2'000'010, [](Step& step) { step.loss = growing(step, 2'000'000, 10); });
  CHECK(run.history.entries() <= 512);
  CHECK_EQ(run.fault().onset, 2'000'000);
}

TEST(a_range_test_is_told_from_a_schedule) {
  const auto sweeps = [](std::int64_t steps, const std::function<double(double)>& rate) {
    return Run(steps, [&](Step& step) { step.learning_rate = rate(static_cast<double>(step.step)); }).history.sweeps();
  };
  CHECK(sweeps(60, [](double step) { return 1e-6 * std::pow(1.2, step); }));
  CHECK(sweeps(50, [](double step) { return 1e-5 * std::pow(10, std::floor(step / 10)); }));
  CHECK(sweeps(30, [](double step) { return 0.1 * (step + 1); }));
  CHECK(!sweeps(900, [](double step) { return 1e-6 * (step + 1); }));
  CHECK(!sweeps(90, [](double step) { return std::min(1e-6 * std::pow(1.2, step), 0.1); }));
  CHECK(!sweeps(60, [](double step) { return std::pow(0.9, step); }));
  CHECK(!sweeps(60, [](double step) { return step < 59 ? 0.01 : 10.0; }));
}
