#include "operations/all_to_all_v/split_call.hpp"

#include "operations/all_to_all_v/tables.hpp"
#include "support/digest.hpp"

namespace symmem::detail {

Operand locate_rows(const CollectiveCall& call, const ConstMatrixRef& matrix, const char* name) {
  if (matrix.columns == 0) reject("the ", name, " has no columns; give it at least one");
  if (matrix.rows > 1 && matrix.stride != matrix.columns) {
    reject("the ", name, "'s rows of ", matrix.columns, " are ", matrix.stride,
           " apart; pack them");
  }
  return call.locate_start(extent_of(matrix, name), name);
}

void check_major_align(std::size_t rows) {
  constexpr std::size_t kLargest = std::size_t{1} << 30;
  if (rows == 0 || rows > kLargest) reject("major_align is ", rows, "; use 1 to ", kLargest);
}

SplitCall::SplitCall(CollectiveCall& call, const ConstMatrixRef& input,
                     const ConstMatrixRef& output)
    : call_(call),
      tokens_(call.work.set(Tokens{})),
      input_(locate_rows(call, input, "input")),
      output_(locate_rows(call, output, "output")),
      moves_(plan_split_moves(call.geometry(), input_.is_symmetric, call.options())),
      fields_{.type = input.array.type, .count = input.columns, .input = input_.location} {
  check_type(output.array.type, input.array.type, "output");
  if (output.columns != input.columns) {
    reject("the output has ", output.columns, " columns, but must have ", input.columns);
  }
  check_apart(input_, "input", output_, "output");
  if (call.ranks() > kMostChunks) {
    reject("an exchange with counts takes at most ", kMostChunks, " ranks; use subgroups");
  }
  call.work.type = fields_.type;
  call.work.op = fields_.op;
  splits().row_bytes = input.columns * size_of(input.array.type);
  splits().input_rows = static_cast<std::int64_t>(input.rows);
  splits().output_rows = static_cast<std::int64_t>(output.rows);
  splits().chunks = 1;
}

void SplitCall::set_chunks(std::size_t entries) const {
  if (entries == 0 || entries % call_.ranks() != 0 || entries > kMostChunks) {
    reject("there are ", entries, " splits; use a multiple of the ", call_.ranks(),
           " ranks, up to ", kMostChunks);
  }
  splits().chunks = static_cast<int>(entries / call_.ranks());
}

void SplitCall::set_major_align(std::size_t rows) const {
  check_major_align(rows);
  splits().major_align = static_cast<std::int64_t>(rows);
}

std::int64_t* SplitCall::locate_table(const ConstArrayRef& table, std::size_t count,
                                      const char* name) const {
  check_type(table.type, DataType::int64, name);
  check_count(table.count, count, name);
  const Operand operand = call_.locate(table, name);
  check_apart(operand, name, input_, "input");
  check_apart(operand, name, output_, "output");
  return reinterpret_cast<std::int64_t*>(operand.data);
}

void SplitCall::launch_planning() {
  fields_.shape =
      digest_of(1, splits().chunks, splits().major_align, call_.spans_hosts() ? 0 : moves_.blocks);
  call_.work.input = input_.data;
  call_.work.output = output_.data;
  if (call_.spans_hosts()) {
    far_moves_ = plan_splits_across_hosts(call_, fields_);
  } else {
    call_.launch(fields_, {Algorithm::staged, &protocols::plan_splits});
  }
}

Algorithm SplitCall::launch_moves() const {
  if (call_.spans_hosts()) {
    return call_.across_hosts(fields_, [&](HostsCall& hosts) { far_moves_.move(hosts); });
  }
  call_.work.input = input_.data;
  call_.work.output = output_.data;
  call_.work.bytes = output_.bytes / call_.ranks();
  if (call_.geometry().cpu_threads == 1) return call_.launch(fields_, moves_);
  // Planning has ended, and has left the longest stream of any rank in the tables.
  const std::size_t bytes = tables_in(call_.work, call_.work.lane).longest * splits().row_bytes;
  return call_.launch(fields_, plan_split_moves(call_.geometry(), input_.is_symmetric,
                                                call_.options(), bytes * call_.ranks()));
}

}  // namespace symmem::detail
