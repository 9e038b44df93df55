#include "firstfault/graph.h"

#include <initializer_list>

#include "check.h"

using namespace firstfault;

namespace {

Stats holding(std::int64_t nan, std::int64_t positive_inf, std::int64_t negative_inf, double max = 1) {
  return {
      .count = 10, .nan = nan, .inf = positive_inf + negative_inf, .negative_inf = negative_inf, .min = 0, .max = max};
}

Stats finite() { return holding(0, 0, 0); }
Stats with_nan() { return holding(1, 0, 0); }
Stats with_inf() { return holding(0, 1, 0); }
Stats with_negative_inf() { return holding(0, 0, 1); }

struct Step : Graph {
  ValueId op(std::initializer_list<ValueId> inputs, const Stats& output, const OpTraits& traits = {}) {
    return first_output(add_op(traits, inputs, {&output, 1}));
  }
  ValueId input(const Stats& stats = finite()) { return add_source(stats, Source::batch); }
  [[nodiscard]] Trace traced(ValueId symptom) const { return trace(symptom).value_or(Trace{}); }
};

constexpr OpTraits kFill{.keeps_masks = true, .writes_infinity = true};
constexpr OpTraits kPointwise{.keeps_masks = true};

}  // namespace

TEST(the_first_infinity_is_the_origin_of_the_nan_that_follows) {
  Step step;
  const ValueId log = step.op({step.input()}, with_negative_inf(), kPointwise);
  const ValueId product = step.op({step.input(), log}, with_nan());
  const ValueId loss = step.op({product}, with_nan());
  CHECK_EQ(step.traced(loss).origin, log);
  CHECK_EQ(step.traced(loss).path, (std::vector<OpId>{0, 1, 2}));
  CHECK(step.is_origin(0) && !step.is_origin(1));
}

TEST(a_bad_value_that_is_dropped_is_not_blamed) {
  Step step;
  const ValueId known = step.op({step.input(with_nan())}, finite());
  const ValueId mean = step.op({known}, with_nan());
  CHECK_EQ(step.traced(mean).origin, mean);
  CHECK(!step.trace(known));
}

TEST(a_written_infinity_is_never_the_origin) {
  Step step;
  const ValueId masked = step.op({step.input()}, with_negative_inf(), kFill);
  const ValueId scaled = step.op({masked}, with_negative_inf(), kPointwise);
  const ValueId softmax = step.op({scaled}, with_nan());
  const ValueId picked = step.op({scaled}, with_inf());
  CHECK_EQ(step.traced(softmax).origin, softmax);
  CHECK_EQ(step.traced(picked).origin, picked);
  CHECK_EQ(step.value(scaled).masked_by, 0);
  CHECK(!step.trace(scaled));
}

TEST(an_overflow_beside_a_mask_is_not_part_of_it) {
  Step step;
  const ValueId mask = step.op({}, with_negative_inf(), kFill);
  const ValueId sum = step.op({step.input(), mask}, holding(0, 1, 1), kPointwise);
  CHECK_EQ(step.traced(step.op({sum}, with_nan())).origin, sum);
}

TEST(masks_from_outside_are_told_from_bad_input) {
  Step step;
  CHECK(step.value(step.add_source(holding(0, 0, 4, 0), Source::batch)).mask);
  CHECK(step.value(step.add_source(with_negative_inf(), Source::buffer)).mask);
  CHECK(!step.value(step.add_source(with_negative_inf(), Source::batch)).mask);
  CHECK(!step.value(step.add_source(with_inf(), Source::buffer)).mask);
  CHECK(!step.value(step.add_source(holding(0, 0, 4, 0), Source::parameter)).mask);
}

TEST(nan_does_not_account_for_an_infinity) {
  Step step;
  const ValueId quotient = step.op({step.input(with_nan())}, with_inf());
  CHECK_EQ(step.traced(quotient).origin, quotient);
}

TEST(scratch_outputs_stay_quiet) {
  Step step;
  const std::vector<Stats> outputs{finite(), with_negative_inf()};
  const ValueId log_alpha = step.first_output(step.add_op({.scratch_outputs = true}, {}, outputs)) + 1;
  const ValueId gradient = step.op({log_alpha}, with_nan(), {.backward = true, .forward = 0});
  CHECK_EQ(step.traced(gradient).origin, gradient);
}

TEST(the_where_that_hid_a_forward_infinity_is_named) {
  Step step;
  const ValueId x = step.input();
  const ValueId log = step.op({x}, with_negative_inf());
  step.op({log}, finite(), {.selects = true});
  const ValueId gradient = step.op({x}, with_nan(), {.backward = true, .forward = 0});
  CHECK_EQ(step.traced(gradient).origin, gradient);
  CHECK_EQ(step.traced(gradient).hidden_by, 1);
}

TEST(a_failed_check_points_at_what_it_read) {
  Step step;
  const ValueId loc = step.op({step.input()}, with_nan());
  step.op({step.op({loc}, finite())}, finite());
  CHECK_EQ(step.last_read(2), loc);
  CHECK(!step.last_read(1));
}
