#pragma once

#include <cstddef>

#include <symmem/array_ref.hpp>

#include "group/collective_call.hpp"
#include "group/hosts/shards.hpp"
#include "operations/all_to_all_v/plan.hpp"

namespace symmem::detail {

/// Does the work of plan_splits for `call.work`, on the host.
[[gnu::cold]] ShardTable plan_splits_across_hosts(CollectiveCall& call, SignatureFields fields);

/// An exchange of chunks of rows: one launch plans it on the device, and one moves the rows.
class SplitCall {
 public:
  /// Checks the matrices. The caller then completes splits(), and launches.
  SplitCall(CollectiveCall& call, const ConstMatrixRef& input, const ConstMatrixRef& output);

  [[nodiscard]] Tokens& tokens() const noexcept { return tokens_; }
  [[nodiscard]] Splits& splits() const noexcept { return tokens_.splits; }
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
  Tokens& tokens_;
  Operand input_;
  Operand output_;
  Plan moves_;
  SignatureFields fields_;
  /// The plan of a call across hosts.
  ShardTable far_moves_;
};

/// A matrix whose rows must be packed, and may be none.
Operand locate_rows(const CollectiveCall& call, const ConstMatrixRef& matrix, const char* name);

void check_major_align(std::size_t rows);

}  // namespace symmem::detail
