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
#include "messages.h"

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

void expect(const Message& found, const std::string& name, const char* parameters) {
  CHECK_EQ(found.key, "rules." + name);
  if (check::written(found).find(parameters) == std::string::npos) CHECK_EQ(check::written(found), parameters);
}

}  // namespace

TEST(element_wise_causes_quote_the_operand_at_fault) {
  Values v;
  expect(explain(forward("log", {v({1, 0})}, v({0, -kInf}))), "domain_log_zero",
         "value=0 digits=4 exponent=none place=rules.place( position=[1] ");
  expect(explain(forward("log", {v({1, -2})}, v({0, kNaN}))), "domain_log_negative",
         "value=-2 digits=4 exponent=none place=rules.place( position=[1] ");
  expect(explain(forward("sqrt", {v({-0.25F})}, v({kNaN}))), "domain_sqrt", "value=-0.25 ");
  expect(explain(forward("pow", {v({-8}), v({0.5F})}, v({kNaN}))), "domain_pow", "value=-8 digits=4 exponent=0.5 ");
  expect(explain(forward("acos", {v({1.0000001F})}, v({kNaN}))), "domain_within_one", "digits=8 ");
  expect(explain(forward("div", {v({0}), v({0})}, v({kNaN}))), "division_zero_by_zero", "numerator=0 ");
  expect(explain(forward("div", {v({7}), v({0})}, v({kInf}))), "division_by_zero", "numerator=7 ");
  expect(explain(forward("exp", {v({100})}, v({kInf}))), "overflow_exponential", "edge=88.72");
  expect(explain(forward("sub", {v({kInf}), v({kInf})}, v({kNaN}))), "inf_minus_inf", "a=inf sign=- b=inf ");
  expect(explain(forward("mul", {v({0}), v({kInf})}, v({kNaN}))), "zero_times_inf", "a=0 sign=* b=inf ");
}

TEST(a_value_that_was_only_handed_down_is_not_the_cause) {
  Values v;
  expect(explain(forward("sqrt", {v({kNaN, 4, -9})}, v({kNaN, 2, kNaN}))), "domain_sqrt",
         "value=-9 digits=4 exponent=none place=rules.place( position=[2] ");
}

TEST(a_rule_is_silent_when_the_operands_do_not_show_its_cause) {
  Values v;
  expect(explain(forward("log", {v({2, 3})}, v({kNaN, 1}))), "unknown", "name=x dtype=float32 shape=[2] min=2 max=3 ");
  expect(explain(forward("unheard_of", {v({5})}, v({kInf}))), "unknown", "op=unheard_of made=Inf ");
  expect(explain({}), "unknown", "op= made=none ");
}

TEST(a_masked_row_names_where_it_was_masked) {
  Values v;
  Operand scores = v({-kInf, -kInf});
  scores.mask = true;
  scores.made_at = "model.py:44";
  expect(explain(forward("softmax", {scores}, v({kNaN, kNaN}))), "masked_row", "made_at=model.py:44 ");
}

TEST(a_gradient_is_explained_by_its_forward_operation) {
  Values v;
  Evidence evidence = forward("div", {v({1}), v({0})}, v({kInf}));
  evidence.phase = Phase::backward;
  evidence.forward = forward("sqrt", {v({0})}, v({0})).call;
  expect(explain(evidence), "slope_sqrt", "op=sqrt x=0 ");
  evidence.hidden_by = "where";
  expect(explain(evidence), "hidden_branch", "op=where ");
}

TEST(values_that_were_already_bad_are_named_by_their_source) {
  Values v;
  Evidence evidence = forward("", {}, v({1, kNaN, kInf}));
  evidence.tensor = "table";
  evidence.source = Source::batch;
  expect(explain(evidence), "bad_batch", "tensor=table contents=rules.bad_values( nan=1 inf=1 bad=2 count=3 ");
  evidence.source = Source::tensor;
  expect(explain(evidence), "bad_tensor", "tensor=table ");
  evidence.source = Source::buffer;
  expect(explain(evidence), "bad_buffer", "tensor=table ");
}

TEST(an_eps_is_blamed_only_if_the_type_cannot_hold_it) {
  Values v;
  Evidence evidence = forward("", {}, v({kNaN}));
  evidence.phase = Phase::optimizer;
  evidence.source = Source::parameter;
  evidence.optimizer = "Adam";
  evidence.settings = {{"eps", 1e-50}};
  expect(explain(evidence), "optimizer_eps", "eps=1e-50 ");
  evidence.settings = {{"eps", 1e-8}};
  expect(explain(evidence), "optimizer_unknown", "name=eps value=1e-08 ");
}

TEST(silent_faults_give_their_figures) {
  expect(explain_clip({.norm = 3e20, .tensors = {{"bias", 1}, {"weight", 3e20}}}), "clip_overflow",
         "dominant=rules.named_norm( name=weight norm=3e+20 ) )");
  expect(explain_frozen({"head.weight", "exp_avg_sq", 1e25}), "frozen", "gradient=1e+25 square_overflows=1 ");
}

// An integration may pass operands that are missing, empty, or of shapes that do not fit the kernel.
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
  std::set<std::string> keys;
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
    const Message found = explain(evidence);
    CHECK(found.key.starts_with("rules.") && !found.parameters.empty());
    keys.insert(found.key);
  }
  CHECK(keys.size() > 20);
}
