// Searches a batch for the samples that cause a fault.
#include <algorithm>
#include <iterator>
#include <numeric>
#include <utility>

#include "firstfault/experiments.h"

namespace firstfault {
namespace {

using Rows = std::vector<int>;

Rows range(int begin, int end) {
  Rows rows(std::max(end - begin, 0));
  std::iota(rows.begin(), rows.end(), begin);
  return rows;
}

Rows without(const Rows& rows, const Rows& left_out) {
  Rows kept;
  std::ranges::copy_if(rows, std::back_inserter(kept), [&](int row) { return std::ranges::count(left_out, row) == 0; });
  return kept;
}

std::pair<Rows, Rows> halves(const Rows& rows) {
  const auto middle = rows.begin() + std::ssize(rows) / 2;
  return {{rows.begin(), middle}, {middle, rows.end()}};
}

// Runs the search. Samples are replaced, never removed: a program may have its batch size written into its code.
class Searcher {
 public:
  Searcher(const BatchSearch& search, const BatchTrial& trial)
      : search_(search), trial_(trial), all_(range(0, search.count)), trials_left_(search.max_trials) {}

  Rows run() {
    if (!find_cure()) return {};
    Rows bad = shrink(cure_, {});
    const int most = search_.fails_alone ? std::clamp(search_.count / 2, 1, 8) : std::clamp(search_.count / 8, 1, 4);
    if (std::ssize(bad) > most || !controls_stay_faulty(bad) || gave_up_) return {};
    std::ranges::sort(bad);
    return bad;
  }

 private:
  Outcome replace(const Rows& replaced, const Rows& donors) {
    gave_up_ = gave_up_ || trials_left_-- <= 0;
    if (gave_up_) return Outcome::unknown;
    Rows rows = all_;
    for (std::size_t i = 0; i < replaced.size(); ++i) rows[replaced[i]] = donors[i % donors.size()];
    return trial_(rows);
  }

  bool try_cure(const Rows& replaced, const Rows& donors) {
    if (replaced.empty() || donors.empty() || replace(replaced, donors) != Outcome::healthy) return false;
    cure_ = replaced;
    donors_ = donors;
    return true;
  }

  bool find_cure() {
    Rows hints = without(all_, without(all_, search_.hints));
    if (try_cure(hints, without(all_, hints))) return true;
    const auto [front, back] = halves(all_);
    if (try_cure(front, back) || try_cure(back, front)) return true;
    // Bad samples in both halves: look for a quarter or an eighth with none, and fill the batch from it.
    for (const int parts : {4, 8}) {
      for (int part = 0; part < parts && search_.count >= 2 * parts; ++part) {
        const Rows donors = range(part * search_.count / parts, (part + 1) * search_.count / parts);
        if (try_cure(without(all_, donors), donors)) return true;
      }
    }
    for (const int spare : range(search_.count, search_.count + search_.spare)) {
      if (try_cure(all_, {spare})) return true;
    }
    return false;
  }

  // The part of `suspects` that must be replaced, given that `also` is replaced too and both together cure.
  Rows shrink(const Rows& suspects, const Rows& also) {
    if (suspects.size() == 1 || gave_up_) return suspects;
    const auto joined = [](Rows a, const Rows& b) {
      a.insert(a.end(), b.begin(), b.end());
      return a;
    };
    const auto [front, back] = halves(suspects);
    if (replace(joined(front, also), donors_) == Outcome::healthy) return shrink(front, also);
    if (replace(joined(back, also), donors_) == Outcome::healthy) return shrink(back, also);
    const Rows needed = shrink(front, joined(back, also));
    return joined(needed, shrink(back, joined(needed, also)));
  }

  // A sum that only just overflows is cured by replacing almost anything, and no one sample is to blame for it.
  bool controls_stay_faulty(const Rows& bad) {
    const auto [front, back] = halves(without(all_, bad));
    // A batch that lacks something, such as any label at all, is cured by the same donor in whichever row it stands.
    const Rows others = without(all_, bad);
    if (!others.empty() && donors_.front() >= search_.count && replace(others, donors_) != Outcome::faulty)
      return false;
    if (front.empty()) return true;
    return replace(front, back) == Outcome::faulty && replace(back, front) == Outcome::faulty;
  }

  const BatchSearch& search_;
  const BatchTrial& trial_;
  Rows all_;
  Rows cure_;
  Rows donors_;
  int trials_left_;
  bool gave_up_ = false;
};

}  // namespace

std::vector<int> find_bad_samples(const BatchSearch& search, const BatchTrial& trial) {
  return Searcher(search, trial).run();
}

}  // namespace firstfault
