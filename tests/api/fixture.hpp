#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <functional>
#include <iosfwd>
#include <span>
#include <string>
#include <vector>

#include <symmem/symmem.hpp>

#include "harness/raises.hpp"
#include "harness/ranks.hpp"
#include "harness/shared.hpp"
#include "operations/all_reduce/selftest.hpp"

// Test names end in the backend and the hosting, as in Windows.Name/cuda_threads.
//
// Ranks that are threads on one GPU must not allocate or free while a peer's kernel waits for them,
// so tests set up first, meet, and only then start collectives. See RankContext.
namespace symmem::testing {

using selftest::AllReduceCase;
using selftest::CaseData;
using selftest::CaseRunner;
using selftest::Placement;
using selftest::RankContext;

inline constexpr std::size_t kKiB = 1024;
inline constexpr std::size_t kMiB = 1024 * kKiB;
/// For a wait that is meant to expire.
inline constexpr std::chrono::milliseconds kBriefly{100};
/// Time for an emulator or a sanitizer.
inline const ProcessOptions kUnhurried = {.watchdog = std::chrono::seconds(280)};

struct Setup {
  Backend backend;
  Hosting hosting;

  [[nodiscard]] bool on_gpu() const noexcept { return backend != Backend::host; }
  [[nodiscard]] bool in_processes() const noexcept { return hosting == Hosting::processes; }
  /// NCCL and NVSHMEM only obtain and map memory. So tests of protocols and of arguments, which see
  /// only addresses, leave them out; Smoke runs every operation on them.
  [[nodiscard]] bool has_vendor() const noexcept {
    return backend == Backend::nccl || backend == Backend::nvshmem;
  }
  /// Processes that share a GPU take turns: a context costs half a second, a barrier milliseconds.
  [[nodiscard]] bool is_time_sliced() const noexcept { return on_gpu() && in_processes(); }
};

void PrintTo(const Setup& setup, std::ostream* out);

/// Those among all backends and hostings that `wanted` accepts. NVSHMEM has no thread ranks, so
/// there processes stand in for them.
std::vector<Setup> setups_where(bool (*wanted)(const Setup&));

// NOLINTBEGIN(bugprone-macro-parentheses): Suite is a name.
/// Declares a suite of ApiTests for every `setup` that meets the condition.
#define SYMMEM_API_SUITE(Suite, condition)                                                      \
  using Suite = ApiTest;                                                                        \
  INSTANTIATE_TEST_SUITE_P(, Suite,                                                             \
                           ::testing::ValuesIn(setups_where(                                    \
                               []([[maybe_unused]] const Setup& setup) { return condition; })), \
                           ::testing::PrintToStringParamName())
// NOLINTEND(bugprone-macro-parentheses)

/// A rank that can form groups on the test's backend.
class Member : public Rank {
 public:
  Member(const Rank& rank, Setup setup, const ThreadWorld& world);

  [[nodiscard]] Device device() const noexcept { return device_; }
  [[nodiscard]] int next() const noexcept { return (number() + 1) % size(); }
  [[nodiscard]] int previous() const noexcept { return (number() + size() - 1) % size(); }

  [[nodiscard]] Pool make_pool() const;
  /// With the test's device and backend filled in.
  [[nodiscard]] GroupOptions complete(GroupOptions options = {}) const;
  /// Both are collective.
  Group join(const GroupOptions& options = {}) const { return join_with(complete(options)); }
  Group join_with(const GroupOptions& exact_options) const;

 private:
  Setup setup_;
  ThreadWorld world_;
  Device device_;
};

class ApiTest : public ::testing::TestWithParam<Setup> {
 protected:
  using Body = std::function<void(const Member&, RankContext&)>;

  /// Starts the ranks under a watchdog, or skips the test if the backend is unavailable.
  static void start(int size, const std::function<void(const Member&)>& body,
                    const ProcessOptions& options = {});
  /// Also forms their group.
  static void run(int size, const Body& body, const ProcessOptions& options = {});
  /// Forms a group that lasts until all ranks have run `body`.
  static void in_new_group(const Member& member, const Body& body,
                           const GroupOptions& options = {});
};

/// Like raises(), but also for an error that a GPU reports only once it is synchronised.
::testing::AssertionResult fails(const RankContext& context, const std::function<void()>& call,
                                 const ExpectedError& expected);

/// Makes an all-reduce that is rejected: float32 has no bit_or.
void reject_a_call(const RankContext& context);

/// The context's options with a timeout of kBriefly.
Options briefly(const RankContext& context);

using Word = std::int32_t;
using Words = std::vector<Word>;

Buffer<Word> allocate(const RankContext& context, std::size_t count);
/// Collective: the window of a new buffer that is full of `value`.
Window<Word> make_window(const RankContext& context, std::size_t count, Word value = 0);
/// Both wait for the stream.
void write(const RankContext& context, std::span<Word> destination, Word value);
Words read(const RankContext& context, std::span<const Word> source);

/// Collective: checks that an all-reduce on the buffer is exact.
void expect_sum(const RankContext& context, const Buffer<Word>& buffer,
                Algorithm algorithm = Algorithm::two_shot);
/// Collective: checks a rendezvous, a barrier and an all-reduce.
void expect_working(const RankContext& context);
void expect_working(const Group& group);

}  // namespace symmem::testing
