#include <algorithm>
#include <array>
#include <cstring>
#include <random>

#include "api/fixture.hpp"
#include "selftest/routed_cases.hpp"

namespace symmem::testing {
namespace {

using selftest::Root;
using selftest::RoutedOperation;

SYMMEM_API_SUITE(Stress, !setup.in_processes());

constexpr std::size_t kRanks = 4;
constexpr std::size_t kLargestBlock = 150'000;
constexpr std::size_t kRoom = kRanks * kLargestBlock + 4096;

/// One rank's calls. Each takes its input from a table of whole numbers, which sum exactly, and its
/// output goes to a log in stream order: nothing waits for a call until the log is full.
class RandomCalls {
 public:
  explicit RandomCalls(Workbench& bench)
      : bench_(bench), group_(bench.group()), rank_(group_.rank()), sums_(kRoom) {
    for (std::size_t rank = 0; rank < kRanks; ++rank) {
      std::vector<float>& table = tables_.emplace_back(kRoom);
      for (std::size_t index = 0; index < kRoom; ++index) {
        table[index] = static_cast<float>((index * 31 + rank * 1009) % 65'521);
        sums_[index] += table[index];
      }
    }
    for (Buffer<float>* buffer :
         {&table_, &log_, &normed_, &inputs_[0], &inputs_[1], &outputs_[0], &outputs_[1]}) {
      *buffer = group_.allocate<float>(kRoom, bench.stream());
    }
    group_.rendezvous(inputs_[0], bench.options());
    group_.rendezvous(outputs_[0], bench.options());
    bench.upload(table_.data(), selftest::bytes_of(tables_[rank_]));
  }

  void make_one() {
    const std::size_t most = draw(300) == 0 ? kLargestBlock : std::size_t{1} << draw(14);
    count_ = draw(most + 1);
    start_ = draw(4000);
    input_ = inputs_[draw(2)].slice(draw(3), kRoom - 3);
    output_ = outputs_[draw(2)].slice(draw(3), kRoom - 3);
    options_ = bench_.options();
    options_.max_blocks = static_cast<int>(draw(4));
    if (draw(4) == 0) options_.algorithm = Algorithm::staged;
    if (draw(200) == rank_) std::this_thread::sleep_for(std::chrono::microseconds(300));
    if (expected_.size() + kRanks * count_ > kRoom || ++unchecked_ == 100) check();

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

  void check() {
    bench_.synchronize();
    const auto expected = selftest::bytes_of(expected_);
    EXPECT_EQ(selftest::compare(bench_.download(log_.data(), expected.size()), expected, 4), "");
    expected_.clear();
    unchecked_ = 0;
  }

 private:
  /// The same on every rank.
  std::size_t draw(std::size_t bound) { return random_() % bound; }

  /// Fills the input, calls, logs the output and spoils both at once.
  template <class Call>
  void around(std::size_t given, const Buffer<float>& output, Call call) {
    const Buffer<float> input = input_.slice(0, given);
    copy(group_, table_.slice(start_, given), input, options_);
    call(input);
    if (output.data() != input.data())
      bench_.fill(input.data(), input.size_bytes(), std::byte{0xFF});
    copy(group_, output, log_.slice(expected_.size(), output.size()), options_);
    bench_.fill(output.data(), output.size_bytes(), std::byte{0xFF});
  }

  void expect(const std::vector<float>& table, std::size_t first) {
    const float* from = table.data() + start_ + first;
    expected_.insert(expected_.end(), from, from + count_);
  }

  void call_routed(const RoutedOperation& operation) {
    const std::size_t root = draw(kRanks);
    const bool receives = operation.root != Root::receives || root == rank_;
    const std::size_t taken = !receives ? 0 : operation.output_axis ? kRanks * count_ : count_;
    const Buffer<float> output = (operation.has_one_operand ? input_ : output_).slice(0, taken);
    around(operation.input_axis ? kRanks * count_ : count_, output, [&](const auto& input) {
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
    for (std::size_t sender = 0; sender < kRanks; ++sender) {
      if (operation.root != Root::sends || sender == root) expect(tables_[sender], first);
    }
  }

  void call_ring() {
    const std::size_t stride = draw(kRanks);
    const std::size_t from = (rank_ + kRanks - stride) % kRanks;
    const Buffer<float> output = output_.slice(0, count_);
    around(count_, output, [&](const auto& input) {
      send_receive(group_, input, static_cast<int>((rank_ + stride) % kRanks), output,
                   static_cast<int>(from), options_);
    });
    expect(tables_[from], 0);
  }

  void call_with_counts() {
    const std::vector<std::size_t> counts(kRanks, count_);
    const Buffer<float> output = output_.slice(0, kRanks * count_);
    around(kRanks * count_, output,
           [&](const auto& input) { all_to_all(group_, input, counts, output, counts, options_); });
    for (const std::vector<float>& table : tables_) expect(table, rank_ * count_);
  }

  /// What is exact is the sum before the norm.
  void call_norm() {
    const std::size_t columns = 1 + std::min<std::size_t>(count_, 9000) / (1 + draw(5));
    count_ = count_ / columns * columns;
    const Buffer<float> output = output_.slice(0, count_);
    around(count_, output, [&](const auto& input) {
      all_reduce_rms_norm(group_, input, normed_.slice(0, count_),
                          {.weight = table_.slice(0, columns), .residual_output = output},
                          options_);
    });
    expect(sums_, 0);
  }

  Workbench& bench_;
  const Group& group_;
  std::size_t rank_;
  std::mt19937_64 random_{2026};
  std::vector<std::vector<float>> tables_;
  std::vector<float> sums_;
  Buffer<float> table_;
  Buffer<float> normed_;
  /// Symmetric, then ordinary.
  std::array<Buffer<float>, 2> inputs_;
  std::array<Buffer<float>, 2> outputs_;

  Buffer<float> log_;
  std::vector<float> expected_;
  int unchecked_ = 0;

  // Of the current call.
  std::size_t count_ = 0;
  std::size_t start_ = 0;
  Buffer<float> input_;
  Buffer<float> output_;
  Options options_;
};

TEST_P(Stress, TenThousandRandomCallsBackToBackAreExact) {
  const auto body = [](const Member& member, Workbench& bench) {
    RandomCalls calls(bench);
    member.meet();
    for (int call = 0; call < 10'000; ++call) calls.make_one();
    calls.check();
    member.meet();
  };
  run(kRanks, body, kUnhurried);
}

}  // namespace
}  // namespace symmem::testing
