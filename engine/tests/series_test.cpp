#include "firstfault/series.h"

#include <sys/wait.h>
#include <unistd.h>

#include <cmath>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <functional>
#include <numeric>

#include "../src/event_log/series_layout.h"
#include "check.h"
#include "firstfault/first_difference.h"
#include "scratch.h"

using namespace firstfault;

namespace {

struct Update {
  Observation seen;
  std::vector<double> gradients;
  std::vector<double> weights;
};

using Edit = std::function<void(Update&)>;

void write(const std::string& path, std::int64_t steps, const Edit& edit, std::size_t layers = 4,
           std::size_t slot = 0) {
  EventLogWriter log(path, 0, true);
  std::vector<std::uint32_t> layer_of(layers);
  std::iota(layer_of.begin(), layer_of.end(), 0);
  SeriesWriter writer(log, slot, layer_of);
  Update update;
  for (std::int64_t step = 0; step < steps; ++step) {
    update.seen = {step, static_cast<double>(step + 1), 0.1, 1};
    update.gradients.assign(layers, 2);
    update.weights.assign(layers, 3);
    if (edit) edit(update);
    writer.add(update.seen, update.gradients);
    writer.weigh(update.weights);
  }
}

Series run(std::int64_t steps, const Edit& edit = {}, std::size_t layers = 4, std::size_t slot = 0) {
  const Scratch scratch;
  write(scratch.path, steps, edit, layers, slot);
  return read_series(scratch.path, slot);
}

Edit from(std::int64_t step, const Edit& edit) {
  return [=](Update& update) { update.seen.step >= step ? edit(update) : void(); };
}

bool is_whole(const Series& series) {
  std::uint64_t next = 0;
  for (const Row& row : series.rows) {
    if (row.begin != next || row.first_step != next || row.last_step + 1 < row.end) return false;
    if (row.values[kLoss] < static_cast<float>(row.end)) return false;
    next = row.end;
  }
  return next == series.count;
}

}  // namespace

TEST(every_update_is_in_one_row_whatever_the_length) {
  for (std::size_t slot = 0; slot < 4; ++slot) {
    for (const std::int64_t steps : {0, 1, 64, 65, 97, 5000}) {
      const Series series = run(steps, {}, most_layers(slot), slot);
      CHECK_EQ(series.count, static_cast<std::uint64_t>(steps));
      CHECK(is_whole(series));
    }
  }
}

TEST(a_chart_of_a_million_steps_shows_a_spike_and_the_last_steps_singly) {
  const Series series = run(1'000'000, [](Update& update) {
    update.seen.loss = update.seen.step == 700'001 || update.seen.step > 999'990 ? 50 : 1;
  });
  const std::vector<Row> rows = chart(series, 200, 2);
  CHECK(rows.size() <= 200 && rows.size() > 150);
  for (const Row& row : rows) {
    const bool high = (row.first_step <= 700'001 && row.last_step >= 700'001) || row.first_step > 999'990;
    CHECK_EQ(row.values[kLoss], high ? 50 : 1);
    CHECK_EQ(row.values.size(), kFirstLayer + 2U);
    CHECK_EQ(row.values[kFirstLayer], std::hypot(2.0F, 2.0F));
  }
}

TEST(a_series_survives_sigkill) {
  const Scratch scratch;
  const pid_t pid = fork();
  if (pid == 0) write(scratch.path, 30'000, from(20'000, [](Update&) { static_cast<void>(raise(SIGKILL)); }));
  waitpid(pid, nullptr, 0);
  const Series series = read_series(scratch.path, 0);
  CHECK_EQ(series.count, 20'000U);
  CHECK(is_whole(series));
}

TEST(with_no_room_steps_are_only_timed) {
  const Scratch scratch;
  EventLogWriter log(scratch.path);
  SeriesWriter writer(log, 0, {0});
  for (int step = 0; step < 3; ++step) writer.add({step, 1}, std::vector{1.0});
  CHECK_EQ(read_series(scratch.path, 0).count, 0U);
  CHECK(read_event_log(scratch.path).step_seconds > 0);
  for (const double seconds : {1e-6, 0.0008, 0.25, 3600.0}) {
    CHECK(std::abs(event_log::pace_seconds(event_log::pace_bin(static_cast<std::uint64_t>(seconds * 1e9))) / seconds -
                   1) < 0.07);
  }
}

TEST(a_page_that_the_disk_refuses_ends_the_series_and_not_the_program) {
  const Scratch scratch;
  EventLogWriter log(scratch.path, 0, true);
  SeriesWriter writer(log, 0, {0});
  const std::uintmax_t size = std::filesystem::file_size(scratch.path);
  std::filesystem::resize_file(scratch.path, size - event_log::kHistoryBytes + event_log::kSlots[0].size / 4 + 65'536);
  for (int step = 0; step < 5000; ++step) writer.add({step, static_cast<double>(step + 1)}, std::vector{1.0});
  std::filesystem::resize_file(scratch.path, size);
  const Series series = read_series(scratch.path, 0);
  CHECK(series.count > 1000 && series.count < 5000 && is_whole(series));
}

TEST(a_damaged_series_is_refused) {
  const Scratch scratch;
  write(scratch.path, 10, {});
  const auto start = static_cast<std::streamoff>(std::filesystem::file_size(scratch.path) - event_log::kHistoryBytes);
  std::fstream(scratch.path, std::ios::in | std::ios::out).seekp(start + 8).write("\xff\xff", 2);
  try {
    read_series(scratch.path, 0);
    CHECK(false);
  } catch (const EventLogError& error) {
    CHECK(error.damage() == Damage::kBadLayout);
  }
}

TEST(equal_runs_do_not_part_even_if_one_is_longer) {
  const FirstDifference difference = find_first_difference(run(300), run(100'000), true);
  CHECK(!difference.steps);
  CHECK_EQ(difference.agreed, 300U);
}

TEST(a_backward_pass_parts_at_the_layer_nearest_the_loss) {
  const Edit edit = from(700, [](Update& update) { update.gradients = {9, 2.5, 2, 2}; });
  const FirstDifference difference = find_first_difference(run(2000), run(900, edit), true);
  CHECK(difference.steps && difference.steps->first == 700 && difference.steps->last == 700);
  CHECK(difference.suspect && difference.suspect->layer == 1 && difference.suspect->clue == Clue::kFirstGradient);
  CHECK(!difference.loss && !difference.rounding && difference.visible && difference.visible->first == 700);
}

TEST(an_update_that_differs_names_its_layer) {
  const FirstDifference difference =
      find_first_difference(run(50), run(50, from(9, [](Update& update) { update.weights[2] = 4; })), true);
  CHECK(difference.steps && difference.steps->first == 10);
  CHECK(difference.suspect && difference.suspect->layer == 2 && difference.suspect->clue == Clue::kOnlyWeights);
}

TEST(rounding_is_told_from_a_real_difference) {
  const Edit edit = [](Update& update) { update.seen.loss *= update.seen.step < 30 ? 1 + 1e-6 : 1.5; };
  const FirstDifference difference = find_first_difference(run(50), run(50, edit), true);
  CHECK(difference.rounding && difference.steps && difference.steps->first == 0);
  CHECK(difference.visible && difference.visible->first == 30);
}

TEST(late_in_a_long_run_the_first_difference_is_a_range_that_holds_it) {
  for (const std::uint32_t step : {40'000U, 43'774U, 43'775U, 300'001U}) {
    const Edit once = [&](Update& update) { update.gradients[0] = update.seen.step == step ? 1 : 2; };
    const FirstDifference difference = find_first_difference(run(400'000), run(350'000, once), true);
    CHECK(difference.steps && difference.steps->first <= step && step <= difference.steps->last);
    CHECK(difference.steps && difference.steps->last - difference.steps->first <= (step < 43'774 ? 0 : step / 256));
  }
}
