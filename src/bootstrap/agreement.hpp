#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "bootstrap/team.hpp"
#include "support/errors.hpp"

namespace symmem::detail {

/// One round of a step. Unless all ranks give the same `value`, all throw and quote two that
/// differ.
inline void require_agreement(Step& step, std::string_view subject, const std::string& value,
                              std::string_view remedy) {
  const std::vector<Message> values = step.gather({value});
  for (int rank = 1; rank < std::ssize(values); ++rank) {
    if (values[rank].bytes == values[0].bytes) continue;
    throw Error(ErrorCode::mismatch,
                concat("ranks differ in ", subject, ": rank 0 has ", values[0].bytes, ", but rank ",
                       rank, " has ", values[rank].bytes, "; ", remedy),
                rank);
  }
}

}  // namespace symmem::detail
