#pragma once

#include <cstdint>

#include <symmem/device/wait.hpp>

#include "protocol/call.hpp"

namespace symmem::detail {

/// What a rank found wrong with counts in device memory.
struct CountError {
  enum class Kind : std::uint64_t {
    none,
    bad_split,       ///< Split `index` is `value`; the input has `limit` rows.
    input_overrun,   ///< Split `index` starts at `value`, and passes the input's `limit` rows.
    output_overrun,  ///< The output needs `value` rows, and has `limit`.
    unexpected,      ///< Rank `index` sends `value`, where `limit` are expected.
    wrong_total,     ///< `value` rows come back, where `limit` are expected.
    bad_expert,      ///< Entry `index` names expert `value`, of `limit`.
    bad_position,    ///< Entry `index` lies at row `value`, of `limit`.
    full_expert,     ///< Expert `index` gets `value` rows, and has room for `limit`.
    not_sent,        ///< The second half of a call came without its first.
    not_received,    ///< A call came between the halves of another.
  };

  Kind kind;
  std::int64_t index;
  std::int64_t value;
  std::int64_t limit;
};

/// As a Fault holds it.
SYMMEM_INLINE Signature quote(const CountError& error) {
  const auto word = [](auto value) { return static_cast<std::uint64_t>(value); };
  return {{word(error.kind), word(error.index), word(error.value), word(error.limit), 0}};
}

/// Fails the group with that rank's error.
template <class M>
SYMMEM_INLINE void report_count_error(const M& machine, const Call& call, int rank,
                                      const CountError& error) {
  device::detail::report(machine, call.watch,
                         {Status::bad_counts, call.operation, rank, 0, 0, quote(error), {}});
}

}  // namespace symmem::detail
