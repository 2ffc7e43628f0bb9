#pragma once

#include <cstddef>

#include <symmem/array_ref.hpp>

#include "api/collective_call.hpp"
#include "api/hosts/operations.hpp"

namespace symmem::detail {

/// An exchange of chunks of rows: one launch plans it on the device, and one moves the rows.
class SplitCall {
 public:
  /// Checks the matrices. The caller then completes splits(), and launches.
  SplitCall(CollectiveCall& call, const ConstMatrixRef& input, const ConstMatrixRef& output);

  [[nodiscard]] Splits& splits() const noexcept { return call_.work.tokens.splits; }
  /// Takes `entries` as the number of chunks, for all ranks together.
  void set_chunks(std::size_t entries) const;
  void set_major_align(std::size_t rows) const;
  /// Checks a table of that many int64.
  [[nodiscard]] std::int64_t* locate_table(const ConstArrayRef& table, std::size_t count,
                                           const char* name) const;

  void launch_planning();
  Algorithm launch_moves() const;

 private:
  CollectiveCall& call_;
  Operand input_;
  Operand output_;
  Plan moves_;
  SignatureFields fields_;
  /// The plan of a call across hosts.
  SplitFlows flows_;
};

/// A matrix whose rows must be packed, and may be none.
Operand locate_rows(const CollectiveCall& call, const ConstMatrixRef& matrix, const char* name);

void check_major_align(std::size_t rows);

}  // namespace symmem::detail
