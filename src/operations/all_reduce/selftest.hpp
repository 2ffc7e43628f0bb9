#pragma once

#include "selftest/family.hpp"

namespace symmem::selftest {

struct AllReduceCase {
  DataType type = DataType::float32;
  ReduceOp op = ReduceOp::sum;
  std::size_t count = 1000;
  Algorithm algorithm = Algorithm::automatic;
  Placement placement = Placement::symmetric;
  std::size_t input_shift = 0;
  std::size_t output_shift = 0;
  Values values = Values::ordinary;
  int max_blocks = 0;

  operator TestCase() const;
};

}  // namespace symmem::selftest
