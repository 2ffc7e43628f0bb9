#pragma once

#include <optional>
#include <string>

#include "cli/requests.hpp"

namespace symmem::cli {

/// A flag's value as it was typed, if it was.
using Typed = std::optional<std::string>;

/// The flags that only `bench` has.
struct BenchFlags {
  std::string operation;
  Typed type;
  Typed reduce_op;
  Typed sizes;
  Typed first_size;
  Typed last_size;
  Typed factor;
  Typed buffers;
  Typed algorithm;
  Typed max_blocks;
  Typed hidden;
  Typed late;
  bool in_place = false;
};

/// Throws invalid_argument for a bad value, or for values that cannot go together.
BenchRequest interpret(const BenchFlags& flags);

}  // namespace symmem::cli
