#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "bootstrap/team.hpp"
#include "support/errors.hpp"
#include "support/wire.hpp"

// Rounds of a step in which ranks show each other a value.
namespace symmem::detail {

/// Every rank's value, by rank.
template <class T>
std::vector<T> gather_values(Step& step, const T& value) {
  std::vector<T> values;
  for (const Message& message : step.gather({encode(value)})) {
    T theirs{};
    decode(message.bytes, theirs);
    values.push_back(std::move(theirs));
  }
  return values;
}

/// Unless all ranks give the same `value`, all throw and quote two that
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
