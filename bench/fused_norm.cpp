// Times all_reduce_rms_norm beside all_reduce followed by the kernel of fused_norm.cu, as graph
// replays on ranks that are threads, and checks both.

#include "bench/fused_norm.hpp"

#include <array>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <functional>
#include <random>
#include <span>
#include <string>
#include <vector>

#include <symmem/symmem.hpp>

#include "bench/program.hpp"
#include "cli/bench/graph_timer.hpp"
#include "cli/host_group.hpp"
#include "cli/ranks.hpp"
#include "runtime/cuda/driver.hpp"
#include "runtime/cuda/gpu.hpp"
#include "selftest/rank_context.hpp"
#include "support/text.hpp"

asm(".pushsection .rodata\n.balign 16\nkPlainNormFatbin:\n.incbin \"" PLAIN_NORM_FATBIN
    "\"\n.popsection\n");
extern "C" [[gnu::visibility("hidden")]] const char kPlainNormFatbin[];

namespace symmem::bench {
namespace {

namespace cu = detail::cu;

constexpr std::size_t kMostTokens = 64;
constexpr std::size_t kMostElements = kMostTokens * kHidden;
constexpr int kMostRanks = 16;
constexpr float kEpsilon = 1e-6F;
constexpr int kResidualSeed = kMostRanks;
constexpr int kWeightSeed = kMostRanks + 1;

/// Eighths below 2, so that a sum over kMostRanks and the residual is exact in bfloat16.
std::vector<float> generate(int seed) {
  std::mt19937 random(seed);
  std::vector<float> values(kMostElements);
  for (float& value : values) value = (static_cast<float>(random() % 31) - 15) / 8;
  return values;
}

struct Expected {
  explicit Expected(int ranks) : sums(generate(kResidualSeed)), outputs(kMostElements) {
    for (int rank = 0; rank < ranks; ++rank) {
      const std::vector<float> input = generate(rank);
      for (std::size_t i = 0; i < kMostElements; ++i) sums[i] += input[i];
    }
    const std::vector<float> weight = generate(kWeightSeed);
    for (std::size_t row = 0; row < kMostElements; row += kHidden) {
      double squares = 0;
      for (const double x : std::span(sums).subspan(row, kHidden)) squares += x * x;
      const double scale = 1 / std::sqrt(squares / kHidden + kEpsilon);
      for (std::size_t i = 0; i < kHidden; ++i) {
        outputs[row + i] = static_cast<float>(sums[row + i] * scale * weight[i]);
      }
    }
  }

  std::vector<float> sums;
  std::vector<float> outputs;
};

/// One rank's operands, and the two ways from its input to its outputs.
class Layer {
 public:
  explicit Layer(selftest::RankContext& context)
      : context_(context),
        group_(context.group()),
        input_(make_symmetric()),
        reduced_(make_symmetric()),
        plain_{.input = reduced_.data(),
               .residual = fill(make_ordinary(), kResidualSeed),
               .weight = fill(make_ordinary(), kWeightSeed),
               .residual_output = make_ordinary(),
               .output = make_ordinary(),
               .epsilon = kEpsilon} {
    fill(input_.data(), group_.rank());
    const cu::ContextScope scope(cu::Gpu::get(group_.device().index()));
    cu::Module module = nullptr;
    SYMMEM_CU(cuModuleLoadData, &module, kPlainNormFatbin);
    SYMMEM_CU(cuModuleGetFunction, &kernel_, module, "plain_norm");
    // As the library decides it for its own kernels.
    int architecture = 0;
    int driver_version = 0;
    SYMMEM_CU(cuFuncGetAttribute, &architecture, cu::kFunctionPtxVersion, kernel_);
    SYMMEM_CU(cuDriverGetVersion, &driver_version);
    can_overlap_ = architecture >= 90 && driver_version >= 12030;
  }

  Algorithm run_fused(std::size_t tokens, Algorithm algorithm) const {
    const std::size_t count = tokens * kHidden;
    return all_reduce_rms_norm(group_, input_.slice(0, count), std::span(plain_.output, count),
                               {.weight = std::span(plain_.weight, kHidden),
                                .epsilon = kEpsilon,
                                .residual = std::span(plain_.residual, count),
                                .residual_output = std::span(plain_.residual_output, count)},
                               {.stream = context_.stream(), .algorithm = algorithm});
  }

  Algorithm run_separate(std::size_t tokens) const {
    const std::size_t count = tokens * kHidden;
    const Algorithm algorithm = all_reduce(group_, input_.slice(0, count), reduced_.slice(0, count),
                                           ReduceOp::sum, context_.options());
    PlainNorm job = plain_;
    std::array<void*, 1> parameters = {&job};
    const cu::ContextScope scope(cu::Gpu::get(group_.device().index()));
    cu::LaunchAttribute overlap{cu::kLaunchProgrammaticSerialization, {1}};
    const cu::LaunchConfig config{.grid = {static_cast<unsigned>(tokens), 1, 1},
                                  .block = {kNormThreads, 1, 1},
                                  .shared_bytes = 0,
                                  .stream = context_.stream(),
                                  .attributes = &overlap,
                                  .attribute_count = can_overlap_ ? 1U : 0U};
    SYMMEM_CU(cuLaunchKernelEx, &config, kernel_, parameters.data(), nullptr);
    return algorithm;
  }

  /// Fills everything that a call writes with NaNs.
  void spoil() const {
    for (BFloat16* written : {reduced_.data(), plain_.residual_output, plain_.output}) {
      context_.fill(written, kMostElements * sizeof(BFloat16), std::byte{0xFF});
    }
  }

  [[nodiscard]] std::size_t count_wrong(std::size_t tokens, const Expected& expected) const {
    constexpr float kLastPlace = 1.0F / 128;
    const std::size_t count = tokens * kHidden;
    return count_beyond(0, plain_.residual_output, std::span(expected.sums).first(count)) +
           count_beyond(kLastPlace, plain_.output, std::span(expected.outputs).first(count));
  }

 private:
  [[nodiscard]] Buffer<BFloat16> make_symmetric() const {
    const auto buffer = group_.allocate<BFloat16>(kMostElements, context_.stream());
    return group_.rendezvous(buffer, context_.options()).local();
  }

  [[nodiscard]] BFloat16* make_ordinary() const {
    return reinterpret_cast<BFloat16*>(context_.allocate(kMostElements * sizeof(BFloat16)).data());
  }

  BFloat16* fill(BFloat16* destination, int seed) const {
    std::vector<BFloat16> elements;
    elements.reserve(kMostElements);
    for (const float value : generate(seed)) {
      elements.push_back({static_cast<std::uint16_t>(std::bit_cast<std::uint32_t>(value) >> 16)});
    }
    context_.upload(destination, std::as_bytes(std::span(elements)));
    return destination;
  }

  [[nodiscard]] std::size_t count_beyond(float relative_error, const BFloat16* actual,
                                         std::span<const float> expected) const {
    const auto bytes = context_.download(actual, expected.size() * sizeof(BFloat16));
    std::size_t wrong = 0;
    for (std::size_t i = 0; i < expected.size(); ++i) {
      std::uint16_t bits = 0;
      std::memcpy(&bits, &bytes[i * sizeof(bits)], sizeof(bits));
      const float error = std::bit_cast<float>(std::uint32_t{bits} << 16) - expected[i];
      if (!(std::abs(error) <= relative_error * std::abs(expected[i]))) ++wrong;
    }
    return wrong;
  }

  selftest::RankContext& context_;
  const Group& group_;
  Buffer<BFloat16> input_;
  Buffer<BFloat16> reduced_;
  PlainNorm plain_;
  cu::Function kernel_ = nullptr;
  bool can_overlap_ = false;
};

struct Result {
  std::string algorithm = {};
  double time_us = 0;
  std::size_t wrong = 0;
};

int compare_on_rank(const cli::Rank& rank, Algorithm algorithm, const Expected& expected) {
  const cli::HostGroup host_group(rank);
  selftest::RankContext context(rank.join(rank.options()));
  const Layer layer(context);
  cli::GraphTimer timer(context, host_group, cli::kConcurrentRanks);

  const auto measure = [&](std::size_t tokens, const std::function<Algorithm()>& call) {
    layer.spoil();
    // No kernel may wait for a rank whose copies could be waiting for that kernel.
    host_group.barrier();
    Result result = {.algorithm = std::string(to_string(call()))};
    context.synchronize();
    result.wrong = host_group.total(layer.count_wrong(tokens, expected));
    result.time_us = timer.time(call).seconds_per_call * 1e6;
    return result;
  };

  std::size_t wrong = 0;
  for (std::size_t tokens = 1; tokens <= kMostTokens; tokens *= 2) {
    try {
      const Result fused = measure(tokens, [&] { return layer.run_fused(tokens, algorithm); });
      const Result apart = measure(tokens, [&] { return layer.run_separate(tokens); });
      wrong += fused.wrong + apart.wrong;
      if (rank.number() != 0) continue;
      std::printf("%8zu%12s%12.2f%12s%12.2f%12.2f%12zu\n", tokens, fused.algorithm.c_str(),
                  fused.time_us, apart.algorithm.c_str(), apart.time_us,
                  apart.time_us / fused.time_us, fused.wrong + apart.wrong);
      std::fflush(stdout);
    } catch (const Error& error) {
      // A forced algorithm may not take every size. All ranks reject it alike, so the group goes
      // on.
      if (error.code() != ErrorCode::invalid_argument || tokens == 1) throw;
      if (rank.number() == 0) std::printf("%8zu  %s\n", tokens, error.what());
    }
  }
  host_group.barrier();
  return wrong == 0 ? cli::kSuccess : cli::kFailure;
}

int compare(const Flags& flags) {
  const Algorithm algorithm =
      detail::parse_algorithm(flags.get("--algorithm", "auto"), "--algorithm");
  std::vector<int> rank_counts = {2, 4, 8};
  if (flags.values.contains("-n")) {
    rank_counts = {
        static_cast<int>(detail::parse_integer(flags.values.at("-n"), "-n", 1, kMostRanks))};
  }

  int status = cli::kSuccess;
  for (const int ranks : rank_counts) {
    const cli::Placement placement =
        cli::place_ranks({.count = ranks, .backend = Backend::cuda, .kind = cli::RankKind::threads},
                         cli::RankKind::threads);
    std::printf("%s: bfloat16, hidden size %d, symmetric input\n%s\n", placement.describe().c_str(),
                kHidden, placement.shares_a_gpu() ? "Ranks that share a GPU use no NVLink.\n" : "");
    std::printf("%8s%12s%12s%12s%12s%12s%12s\n", "tokens", "fused", "time us", "separate",
                "time us", "speed-up", "wrong");
    const Expected expected(ranks);
    status |= cli::run_on_ranks(placement, [&](const cli::Rank& rank) {
      return compare_on_rank(rank, algorithm, expected);
    });
    std::printf("\n");
  }
  return status;
}

}  // namespace
}  // namespace symmem::bench

int main(int argc, char** argv) {
  return symmem::bench::run_program(
      {argv + 1, argv + argc}, {"-n", "--algorithm"},
      "bench_fused_norm [-n RANKS] [--algorithm packet|one_shot|two_shot|staged]",
      symmem::bench::compare);
}
