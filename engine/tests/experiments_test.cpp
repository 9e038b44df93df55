#include "firstfault/experiments.h"

#include <algorithm>
#include <set>

#include "check.h"

using namespace firstfault;

namespace {

using Rows = std::vector<int>;

// The walk names the first origin that is not sanitized, while any harmful one is left.
SanitizingTrial origins(const std::vector<Origin>& all, const std::set<Origin>& harmful) {
  return [=](const std::vector<Origin>& sanitized) -> std::optional<Origin> {
    const auto left = [&](Origin origin) { return std::ranges::count(sanitized, origin) == 0; };
    if (std::ranges::none_of(harmful, left)) return std::nullopt;
    return *std::ranges::find_if(all, left);
  };
}

BatchTrial poisoned(const std::set<int>& bad) {
  return [=](const Rows& rows) {
    return std::ranges::any_of(rows, [&](int row) { return bad.contains(row); }) ? Outcome::faulty : Outcome::healthy;
  };
}

BatchSearch batch_of(int count, const Rows& hints = {}) { return {.count = count, .hints = hints}; }

}  // namespace

TEST(a_harmless_origin_is_passed_over) {
  const Isolated found = isolate_origin(1, origins({1, 2, 3}, {2}));
  CHECK_EQ(found.origin, 2);
  CHECK_EQ(found.benign, std::vector<Origin>{1});
  CHECK(found.confirmed);
}

TEST(of_two_harmful_origins_the_first_is_blamed) { CHECK_EQ(isolate_origin(1, origins({1, 2}, {1, 2})).origin, 1); }

TEST(a_origin_that_sanitizing_does_not_cure_is_unconfirmed) {
  CHECK(!isolate_origin(1, [](const auto&) { return std::optional<Origin>(1); }).confirmed);
}

TEST(one_bad_sample_is_found_at_any_position_whatever_the_hint) {
  for (const int count : {2, 3, 16, 37}) {
    for (int row = 0; row < count; ++row) {
      for (const Rows& hints : {Rows{}, Rows{row}, Rows{(row + 1) % count}, Rows{-5, 99}}) {
        CHECK_EQ(find_bad_samples(batch_of(count, hints), poisoned({row})), Rows{row});
      }
    }
  }
}

TEST(several_bad_samples_are_all_found) {
  CHECK_EQ(find_bad_samples(batch_of(32), poisoned({3, 20, 31})), (Rows{3, 20, 31}));
}

TEST(a_batch_of_one_needs_a_spare_sample) {
  CHECK(find_bad_samples(batch_of(1), poisoned({0})).empty());
  CHECK_EQ(find_bad_samples({.count = 1, .spare = 2, .hints = {}}, poisoned({0, 1})), Rows{0});
}

TEST(nobody_is_blamed_for_a_fault_of_the_whole_batch) {
  CHECK(find_bad_samples(batch_of(16, {0}), [](const Rows&) { return Outcome::faulty; }).empty());
  CHECK(find_bad_samples(batch_of(16), poisoned({0, 1, 2, 3, 4, 5})).empty());
}

TEST(samples_that_fail_alone_may_be_up_to_half_of_the_batch) {
  CHECK(find_bad_samples(batch_of(8), poisoned({1, 6})).empty());
  CHECK_EQ(find_bad_samples({.count = 8, .hints = {}, .fails_alone = true}, poisoned({1, 6})), (Rows{1, 6}));
  CHECK(find_bad_samples({.count = 8, .hints = {}, .fails_alone = true}, poisoned({0, 1, 2, 3, 4})).empty());
}

TEST(nobody_is_blamed_when_any_change_cures) {
  const auto only_unchanged = [](const Rows& rows) {
    return std::set<int>(rows.begin(), rows.end()).size() == rows.size() ? Outcome::faulty : Outcome::healthy;
  };
  CHECK(find_bad_samples(batch_of(16, {4}), only_unchanged).empty());
}

TEST(nobody_is_blamed_when_the_trials_run_out) {
  CHECK(find_bad_samples({.count = 64, .hints = {}, .max_trials = 4}, poisoned({40})).empty());
}

TEST(nobody_is_blamed_when_one_outside_sample_cures_wherever_it_stands) {
  const auto lacks_a_label = [](const Rows& rows) {
    return std::ranges::max(rows) < 16 ? Outcome::faulty : Outcome::healthy;
  };
  CHECK(find_bad_samples({.count = 16, .spare = 2, .hints = {}}, lacks_a_label).empty());
}
