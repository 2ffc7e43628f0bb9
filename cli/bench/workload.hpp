#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <numeric>
#include <optional>
#include <span>

#include "cli/host_group.hpp"
#include "cli/requests.hpp"
#include "selftest/rank_context.hpp"
#include "selftest/reference.hpp"

namespace symmem::cli {

/// The algorithm that ran, if the operation has several.
using Ran = std::optional<Algorithm>;

/// What an output holds before the call that is checked.
inline constexpr std::byte kPoison{0xA5};

/// One size of a benchmark, on one rank.
struct Trial {
  const BenchRequest& request;
  selftest::RankContext& context;
  std::size_t bytes = 0;
  /// Each has room for `bytes`, in the kind of memory that was asked for. In place they are one.
  std::byte* input = nullptr;
  std::byte* output = nullptr;
  selftest::Values values = selftest::Values::ordinary;

  [[nodiscard]] Options options() const {
    Options options = context.options();
    options.algorithm = request.algorithm;
    options.max_blocks = request.max_blocks;
    return options;
  }
};

/// The operands of a trial, the call that is timed, and what that must leave. All ranks construct
/// theirs together while no kernel runs, so a constructor may allocate and take set-up steps.
class Workload {
 public:
  explicit Workload(const Trial& trial) : trial_(trial) {}
  virtual ~Workload() = default;

  /// The size as it is reported.
  [[nodiscard]] virtual std::size_t bytes() const { return trial_.bytes; }
  /// What the CPU's timing loop rewrites before each call. Empty on a rank that sends nothing.
  [[nodiscard]] virtual std::span<std::byte> input() const { return {trial_.input, trial_.bytes}; }

  /// Spoils the outputs and writes known inputs. It runs no collective.
  virtual void prepare() const = 0;
  virtual Ran call() const = 0;
  /// Elements of the outputs that are not what one call after prepare() must leave.
  [[nodiscard]] virtual std::size_t count_wrong() const = 0;

  /// Collective: those three in turn, with another library's or another form's `call`.
  [[nodiscard]] std::size_t check(const HostGroup& host_group,
                                  const std::function<void()>& call) const {
    prepare();
    // No kernel may wait for a rank whose copies could be waiting for that kernel.
    host_group.barrier();
    call();
    trial_.context.synchronize();
    return count_wrong();
  }

 protected:
  [[nodiscard]] const Trial& trial() const { return trial_; }

  /// Fills `operand` with copies of `pattern`; the last may be cut short.
  void upload_repeated(std::span<const std::byte> pattern, std::span<std::byte> operand) const {
    const selftest::RankContext& context = trial_.context;
    context.upload(operand.data(), pattern.first(std::min(pattern.size(), operand.size())));
    for (std::size_t done = pattern.size(); done < operand.size(); done *= 2) {
      context.runtime().copy(operand.data(), operand.data() + done,
                             std::min(done, operand.size() - done), context.stream());
    }
    context.runtime().synchronize(context.stream());
  }

  /// Elements that differ in any bit. Summable floats are for peers, some of which reserve a zero
  /// of one sign to mean "not yet"; so there only the values count.
  [[nodiscard]] std::size_t count_differences(std::span<const std::byte> actual,
                                              std::span<const std::byte> expected) const {
    const DataType type = trial_.request.type;
    const std::size_t differences = selftest::count_differences(actual, expected, size_of(type));
    if (differences == 0 || trial_.values != selftest::Values::summable) return differences;
    const auto values = selftest::to_floats(actual, type);
    return std::transform_reduce(values.begin(), values.end(),
                                 selftest::to_floats(expected, type).begin(), std::size_t{0},
                                 std::plus{}, std::not_equal_to{});
  }

 private:
  Trial trial_;
};

}  // namespace symmem::cli
