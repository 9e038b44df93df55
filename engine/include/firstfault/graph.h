// Holds the operations of one inspected step, and walks from a symptom back to the value that started it.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "firstfault/rules.h"
#include "firstfault/scan.h"

namespace firstfault {

using ValueId = std::int32_t;
using OpId = std::int32_t;

// Says what the walk must know about an operation.
struct OpTraits {
  bool backward = false;
  bool keeps_masks = false;      // it moves or shifts values, so a deliberate infinity stays deliberate
  bool writes_infinity = false;  // one of its plain numbers is an infinity, as in masked_fill(mask, -inf)
  bool selects = false;          // it keeps some elements and drops others, as `where` does
  bool scratch_outputs = false;  // outputs after the first are working space, in which infinities are normal
  OpId forward = -1;             // in the backward pass, the operation whose gradient this is part of
};

// Describes one tensor in the graph.
struct Value {
  Stats stats;
  OpId producer = -1;  // -1 for a value that came from outside the step
  bool mask = false;   // it holds infinities and no NaN, and they were written on purpose
  OpId masked_by = -1;

  [[nodiscard]] bool suspect() const { return stats.bad() && !mask; }
};

// Holds the result of a walk.
struct Trace {
  ValueId origin = -1;     // the first bad value that leads to the symptom
  std::vector<OpId> path;  // from the operation that made or first read it to the one that made the symptom
  OpId hidden_by = -1;     // the forward operation that kept the bad value out of the loss, but not out of the gradient
};

// Links the values of a step by the operations that read and made them.
class Graph {
 public:
  // Adds a value that came from outside the step.
  ValueId add_source(const Stats& stats, Source source);
  // Adds an operation, in the order in which they ran. Its outputs get consecutive ids from `first_output`.
  OpId add_op(const OpTraits& traits, std::span<const ValueId> inputs, std::span<const Stats> outputs);

  [[nodiscard]] const Value& value(ValueId id) const { return values_.at(id); }
  [[nodiscard]] ValueId first_output(OpId op) const { return ops_.at(op).first_output; }
  // Returns whether the operation made a bad value that none of its inputs accounts for.
  [[nodiscard]] bool is_origin(OpId op) const;
  // Returns the latest bad value that one of the last `window` operations read: what a failed check was looking at.
  [[nodiscard]] std::optional<ValueId> last_read(int window) const;
  // Walks back from a symptom to its origin. Returns nothing if the symptom is finite, or is only a mask.
  [[nodiscard]] std::optional<Trace> trace(ValueId symptom) const;

 private:
  struct Op {
    OpTraits traits;
    std::vector<ValueId> inputs;
    ValueId first_output = 0;
    int output_count = 0;
  };

  [[nodiscard]] bool inherits_mask(const Op& op, const Stats& output) const;
  [[nodiscard]] bool accounts_for(ValueId input, ValueId output) const;
  [[nodiscard]] OpId find_hider(ValueId origin) const;

  std::vector<Value> values_;
  std::vector<Op> ops_;
};

}  // namespace firstfault
