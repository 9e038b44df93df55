// Cause rules: from the operation at which a bad value was born, and its real operands, to a cause and a fix.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "firstfault/array.h"

namespace firstfault {

enum class Phase : std::uint8_t { input, forward, backward, clip, optimizer, aggregate, state };

struct Operand {
  std::string name;      // the kernel's name for the argument: "self", "other", "exponent", "dim", "target"
  ArrayView array;       // its values before the operation ran. A number is a rank-0 float64, a list of numbers rank 1
  bool literal = false;  // a number or a list of numbers, not a tensor
  bool mask = false;     // its infinities were written on purpose
  std::string made_at;   // for a mask, where they were written: "train.py:44". May be empty
};

struct Call {
  std::string op;      // as the user would name it: "cross_entropy"
  std::string kernel;  // the primitive that ran, with no namespace, overload or outer underscores: "nll_loss_forward"
  std::vector<Operand> inputs;
  std::vector<Operand> outputs;
};

// A bad value that was already there when the step began, or that no visible operation wrote.
enum class Source : std::uint8_t { operation, batch, tensor, parameter, buffer };

struct Evidence {
  Phase phase = Phase::forward;
  Source source = Source::operation;
  std::string tensor;  // the name of the source, or of the parameter that an optimizer damaged. May be empty
  // The kernel that made the bad value. For the other sources it has no inputs, and its one output is the value.
  Call call;
  // In the backward pass: the forward operation whose gradient `call` was computing. For a custom autograd
  // function, `op` is its name and `kernel` is "custom_function".
  std::optional<Call> forward;
  // The loss was finite because this operation ("where", "masked_fill", "index") dropped a bad value of the forward
  // pass, and the gradient was bad all the same. `hidden_at` is its location.
  std::string hidden_by;
  std::string hidden_at;
  // In an optimizer: its class, and its numeric settings by name ("lr", "eps").
  std::string optimizer;
  std::vector<std::pair<std::string, double>> settings;
};

struct Explanation {
  std::string code;  // "FF0203": stable, and the name of a page for `firstfault explain`
  std::string cause;
  std::string fix;
};

// Always answers: an operation that no rule knows gets a general code, and its operands in the cause.
Explanation explain(const Evidence& evidence);

}  // namespace firstfault
