// Finds the cause of a bad value from the operation that made it and its real operands.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "firstfault/array.h"
#include "firstfault/message.h"

namespace firstfault {

enum class Phase : std::uint8_t { input, forward, backward, clip, optimizer, aggregate, state };

// Describes an argument or a result of a kernel.
struct Operand {
  std::string name;      // the kernel's name for the argument: "self", "other", "exponent", "dim", "target"
  ArrayView array;       // its values before the operation ran. A number is a rank-0 float64, a list of numbers rank 1
  bool literal = false;  // a number or a list of numbers, not a tensor
  bool mask = false;     // its infinities were written on purpose
  std::string made_at;   // for a mask, where they were written: "train.py:44". May be empty
};

// Describes one call of a kernel.
struct Call {
  std::string op;      // as the user would name it: "cross_entropy"
  std::string kernel;  // the primitive that ran, with no namespace, overload or outer underscores: "nll_loss_forward"
  std::vector<Operand> inputs;
  std::vector<Operand> outputs;
};

// Says where a bad value came from. All but `operation` were there before any visible operation wrote them.
enum class Source : std::uint8_t { operation, batch, tensor, parameter, buffer };

// Holds all that the rules may look at.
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

// Returns the cause of a bad value. An operation that no rule knows gets a general message that lists its operands.
Message explain(const Evidence& evidence);

}  // namespace firstfault
