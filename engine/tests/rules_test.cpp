// The rules on hand-made evidence, as a framework other than PyTorch would give it.
#include "firstfault/rules.h"

#include <algorithm>
#include <deque>
#include <limits>
#include <random>
#include <set>
#include <sstream>

#include "check.h"
#include "firstfault/silent.h"

using namespace firstfault;

namespace {

constexpr float kInf = std::numeric_limits<float>::infinity();
constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();

// Owns the values that its operands view.
class Values {
 public:
  Operand operator()(std::vector<float> values, std::string name = "x") {
    const std::vector<float>& kept = kept_.emplace_back(std::move(values));
    return {.name = std::move(name),
            .array = ArrayView::flat(kept.data(), DType::float32, std::ssize(kept)),
            .made_at = {}};
  }

 private:
  std::deque<std::vector<float>> kept_;
};

Evidence forward(const std::string& kernel, std::vector<Operand> inputs, const Operand& output) {
  Evidence evidence;
  evidence.call = {kernel, kernel, std::move(inputs), {output}};
  return evidence;
}

void expect(const Explanation& found, const char* code, const char* words) {
  CHECK_EQ(found.code, code);
  if (found.cause.find(words) == std::string::npos) CHECK_EQ(found.cause, words);
  CHECK(found.fix.ends_with('.'));
}

}  // namespace

TEST(element_wise_causes_quote_the_operand_at_fault) {
  Values v;
  expect(explain(forward("log", {v({1, 0})}, v({0, -kInf}))), "FF0101", "given 0 at [1]");
  expect(explain(forward("log", {v({1, -2})}, v({0, kNaN}))), "FF0102", "given -2 at [1]");
  expect(explain(forward("sqrt", {v({-0.25F})}, v({kNaN}))), "FF0103", "given -0.25");
  expect(explain(forward("pow", {v({-8}), v({0.5F})}, v({kNaN}))), "FF0104", "-8 to the power 0.5");
  expect(explain(forward("acos", {v({1.0000001F})}, v({kNaN}))), "FF0105", "1.0000001");
  expect(explain(forward("div", {v({0}), v({0})}, v({kNaN}))), "FF0107", "0 by 0");
  expect(explain(forward("div", {v({7}), v({0})}, v({kInf}))), "FF0108", "7 by 0");
  expect(explain(forward("exp", {v({100})}, v({kInf}))), "FF0201", "88.72");
  expect(explain(forward("sub", {v({kInf}), v({kInf})}, v({kNaN}))), "FF0205", "inf - inf");
  expect(explain(forward("mul", {v({0}), v({kInf})}, v({kNaN}))), "FF0206", "0 * inf");
}

TEST(a_value_that_was_only_handed_down_is_not_the_cause) {
  Values v;
  expect(explain(forward("sqrt", {v({kNaN, 4, -9})}, v({kNaN, 2, kNaN}))), "FF0103", "given -9 at [2]");
}

TEST(a_rule_is_silent_when_the_operands_do_not_show_its_cause) {
  Values v;
  expect(explain(forward("log", {v({2, 3})}, v({kNaN, 1}))), "FF0001", "x: float32 [2], from 2 to 3");
  expect(explain(forward("unheard_of", {v({5})}, v({kInf}))), "FF0001", "unheard_of gave Inf");
  expect(explain({}), "FF0001", "An operation");
}

TEST(a_masked_row_names_where_it_was_masked) {
  Values v;
  Operand scores = v({-kInf, -kInf});
  scores.mask = true;
  scores.made_at = "model.py:44";
  expect(explain(forward("softmax", {scores}, v({kNaN, kNaN}))), "FF0203", "masked at model.py:44");
}

TEST(a_gradient_is_explained_by_its_forward_operation) {
  Values v;
  Evidence evidence = forward("div", {v({1}), v({0})}, v({kInf}));
  evidence.phase = Phase::backward;
  evidence.forward = forward("sqrt", {v({0})}, v({0})).call;
  expect(explain(evidence), "FF0301", "sqrt was given 0");
  evidence.hidden_by = "where";
  expect(explain(evidence), "FF0302", "where keeps the bad value out of the loss");
}

TEST(values_that_were_already_bad_are_named_by_their_source) {
  Values v;
  Evidence evidence = forward("", {}, v({1, kNaN, kInf}));
  evidence.tensor = "table";
  evidence.source = Source::batch;
  expect(explain(evidence), "FF0501", "The input table already holds 1 NaN and 1 Inf among its 3 values");
  evidence.source = Source::tensor;
  expect(explain(evidence), "FF0502", "The tensor table");
  evidence.source = Source::buffer;
  expect(explain(evidence), "FF0503", "The buffer table");
}

TEST(an_eps_is_blamed_only_if_the_type_cannot_hold_it) {
  Values v;
  Evidence evidence = forward("", {}, v({kNaN}));
  evidence.phase = Phase::optimizer;
  evidence.source = Source::parameter;
  evidence.optimizer = "Adam";
  evidence.settings = {{"eps", 1e-50}};
  expect(explain(evidence), "FF0401", "rounds to 0 in float32");
  evidence.settings = {{"eps", 1e-8}};
  expect(explain(evidence), "FF0403", "eps=1e-8");
}

TEST(silent_faults_give_their_figures) {
  expect(explain_clip({.norm = 3e20, .tensors = {{"bias", 1}, {"weight", 3e20}}}), "FF0601", "in weight (3e20).");
  expect(explain_frozen({"head.weight", "exp_avg_sq", 1e25}), "FF0602", "reached 1e25");
  expect(explain_skipping(1200, 0.5, std::nullopt), "FF0605", "1,200 steps");
}

// An adapter may pass operands that are missing, empty, or of shapes that do not fit the kernel.
TEST(any_evidence_gets_an_answer) {
  std::istringstream listed(
      "log pow div addcdiv copy softmax masked_softmax scaled_dot_product_attention mm addmm baddbmm mean var sum norm "
      "nll_loss_forward ctc_loss native_layer_norm native_batch_norm linalg_eigh linalg_svd linalg_inv_ex "
      "linalg_slogdet linalg_solve_triangular linalg_qr logsumexp convolution prod dim target weight mask eps "
      "running_var correction input_lengths target_lengths targets ignore_index reduction self");
  std::vector<std::string> words;
  for (std::string word; listed >> word;) words.push_back(word);
  const std::size_t kernels = std::ranges::find(words, "dim") - words.begin();
  const std::vector<float> pool{0, 1, -1, 2, 1e30F, -100, kInf, -kInf, kNaN};
  std::mt19937 random(7);  // NOLINT(bugprone-random-generator-seed)
  std::set<std::string> codes;
  for (int trial = 0; trial < 20'000; ++trial) {
    Values v;
    const auto operands = [&](std::size_t most) {
      std::vector<Operand> made(random() % (most + 1));
      for (Operand& operand : made) {
        std::vector<float> values(27);
        for (float& value : values) value = pool[random() % pool.size()];
        operand = v(values, words[kernels + random() % (words.size() - kernels)]);
        operand.array.rank = static_cast<int>(random() % 4);
        std::int64_t stride = operand.array.strides[0];
        for (int axis = operand.array.rank; axis-- > 0; stride *= 3) {
          operand.array.shape[axis] = static_cast<std::int64_t>(random() % 4);
          operand.array.strides[axis] = stride;
        }
      }
      return made;
    };
    Evidence evidence;
    evidence.call = {"", words[random() % kernels], operands(5), operands(2)};
    if (trial % 3 == 0) evidence.forward = Call{"", words[random() % kernels], operands(3), operands(3)};
    const Explanation found = explain(evidence);
    CHECK(found.cause.ends_with('.') && !found.fix.empty());
    codes.insert(found.code);
  }
  CHECK(codes.size() > 15);
}
