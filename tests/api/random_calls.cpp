#include "api/random_calls.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <chrono>
#include <thread>

namespace symmem::testing {

using selftest::RankContext;
using selftest::Root;
using selftest::RoutedOperation;

RandomCalls::RandomCalls(RankContext& context, std::uint64_t seed, std::size_t largest_block)
    : context_(context),
      group_(context.group()),
      rank_(group_.rank()),
      ranks_(group_.size()),
      largest_block_(largest_block),
      room_(ranks_ * largest_block + 4096),
      random_(seed),
      sums_(room_) {
  expected_.reserve(room_);
  for (std::size_t rank = 0; rank < ranks_; ++rank) {
    std::vector<float>& table = tables_.emplace_back(room_);
    for (std::size_t index = 0; index < room_; ++index) {
      table[index] = static_cast<float>((index * 31 + rank * 1009) % 65'521);
      sums_[index] += table[index];
    }
  }
  for (Buffer<float>* buffer :
       {&table_, &log_, &normed_, &inputs_[0], &inputs_[1], &outputs_[0], &outputs_[1]}) {
    *buffer = group_.allocate<float>(room_, context.stream());
  }
  group_.rendezvous(inputs_[0], context.options());
  group_.rendezvous(outputs_[0], context.options());
  context.upload(table_.data(), selftest::bytes_of(tables_[rank_]));
}

void RandomCalls::make_one() {
  const std::size_t most = draw(300) == 0 ? largest_block_ : std::size_t{1} << draw(14);
  count_ = draw(most + 1);
  start_ = draw(4000);
  input_ = inputs_[draw(2)].slice(draw(3), room_ - 3);
  output_ = outputs_[draw(2)].slice(draw(3), room_ - 3);
  options_ = context_.options();
  options_.max_blocks = static_cast<int>(draw(4));
  if (draw(4) == 0) options_.algorithm = Algorithm::staged;
  if (draw(200) == rank_) std::this_thread::sleep_for(std::chrono::microseconds(300));
  if (expected_.size() + ranks_ * count_ > room_ || ++unchecked_ == 100) check();

  const auto operations = selftest::routed_operations();
  const RoutedOperation& operation = operations[draw(operations.size())];
  if (operation.is_flat) return call_routed(operation);
  switch (draw(4)) {
    case 0: barrier(group_, options_); return;
    case 1: return call_ring();
    case 2: return call_with_counts();
    default: return call_norm();
  }
}

void RandomCalls::check() {
  context_.synchronize();
  check_log();
}

void RandomCalls::check_log() {
  const auto expected = selftest::bytes_of(expected_);
  EXPECT_EQ(selftest::compare(context_.download(log_.data(), expected.size()), expected, 4), "");
  expected_.clear();
  unchecked_ = 0;
}

template <class Call>
void RandomCalls::around(std::size_t given, const Buffer<float>& output, Call call) {
  const Buffer<float> input = input_.slice(0, given);
  copy(group_, table_.slice(start_, given), input, options_);
  call(input);
  if (output.data() != input.data())
    context_.fill(input.data(), input.size_bytes(), std::byte{0xFF});
  copy(group_, output, log_.slice(expected_.size(), output.size()), options_);
  context_.fill(output.data(), output.size_bytes(), std::byte{0xFF});
}

void RandomCalls::expect(const std::vector<float>& table, std::size_t first) {
  const float* from = table.data() + start_ + first;
  expected_.insert(expected_.end(), from, from + count_);
}

void RandomCalls::call_routed(const RoutedOperation& operation) {
  const std::size_t root = draw(ranks_);
  const bool receives = operation.root != Root::receives || root == rank_;
  const std::size_t taken = !receives ? 0 : operation.output_axis ? ranks_ * count_ : count_;
  const Buffer<float> output = (operation.has_one_operand ? input_ : output_).slice(0, taken);
  around(operation.input_axis ? ranks_ * count_ : count_, output, [&](const auto& input) {
    operation.call({group_,
                    {input, 1, input.size()},
                    {output, 1, taken},
                    static_cast<int>(root),
                    ReduceOp::sum,
                    options_});
  });
  const std::size_t first = operation.input_axis ? rank_ * count_ : 0;
  if (!receives) return;
  if (operation.reduces) return expect(sums_, first);
  for (std::size_t sender = 0; sender < ranks_; ++sender) {
    if (operation.root != Root::sends || sender == root) expect(tables_[sender], first);
  }
}

void RandomCalls::call_ring() {
  const std::size_t stride = draw(ranks_);
  const std::size_t from = (rank_ + ranks_ - stride) % ranks_;
  const Buffer<float> output = output_.slice(0, count_);
  around(count_, output, [&](const auto& input) {
    send_receive(group_, input, static_cast<int>((rank_ + stride) % ranks_), output,
                 static_cast<int>(from), options_);
  });
  expect(tables_[from], 0);
}

void RandomCalls::call_with_counts() {
  const std::vector<std::size_t> counts(ranks_, count_);
  const Buffer<float> output = output_.slice(0, ranks_ * count_);
  around(ranks_ * count_, output,
         [&](const auto& input) { all_to_all(group_, input, counts, output, counts, options_); });
  for (const std::vector<float>& table : tables_) expect(table, rank_ * count_);
}

/// What is exact is the sum before the norm.
void RandomCalls::call_norm() {
  const std::size_t columns = 1 + std::min<std::size_t>(count_, 9000) / (1 + draw(5));
  count_ = count_ / columns * columns;
  const Buffer<float> output = output_.slice(0, count_);
  around(count_, output, [&](const auto& input) {
    all_reduce_rms_norm(group_, input, normed_.slice(0, count_),
                        {.weight = table_.slice(0, columns), .residual_output = output}, options_);
  });
  expect(sums_, 0);
}

}  // namespace symmem::testing
