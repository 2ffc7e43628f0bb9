#include <array>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <stdexcept>
#include <string>

#include "api/fixture.hpp"
#include "api/user_kernel.hpp"
#include "runtime/cuda/driver.hpp"
#include "runtime/cuda/gpu.hpp"

namespace symmem::testing {
namespace {

namespace cu = detail::cu;

SYMMEM_API_SUITE(UserKernel, !setup.is_time_sliced());

bool is_fake(Device device) {
  return device.is_cuda() && cu::Gpu::get(device.index()).name().starts_with("Fake GPU");
}

/// CMake puts it beside this program wherever nvcc has built the library's own kernels.
cu::Function load_kernel(Device device) {
  const auto program = std::filesystem::read_symlink("/proc/self/exe");
  std::ifstream file(program.parent_path() / "user_kernel.fatbin", std::ios::binary);
  if (!file) throw std::runtime_error("user_kernel.fatbin is not beside the test program");
  const std::string image(std::istreambuf_iterator<char>(file), {});
  const cu::ContextScope scope(cu::Gpu::get(device.index()));
  cu::Module module = nullptr;
  cu::Function kernel = nullptr;
  SYMMEM_CU(cuModuleLoadData, &module, image.data());
  SYMMEM_CU(cuModuleGetFunction, &kernel, module, "ring");
  return kernel;
}

constexpr std::size_t kPairs = 3000;

/// Runs pass_around_ring: in the calling thread on the host, and as a kernel on a GPU.
class Ring {
 public:
  Ring(const Member& member, const RankContext& context)
      : context_(context),
        window_(make_window(context, 2 * kPairs + 6).slice(6, 2 * kPairs)),
        completed_(allocate(context, member.device().is_cuda() ? 3 : 1)) {
    if (member.device().is_cuda()) kernel_ = load_kernel(member.device());
    member.meet();
  }

  [[nodiscard]] const Window<Word>& window() const { return window_; }

  /// Checks that every block completes `expected` of the rounds.
  void run(int rounds, int expected, const Options& options, int first_channel = 0) const {
    RingJob job = {window_.view(options), rounds, first_channel, completed_.data()};
    if (kernel_ == nullptr) {
      pass_around_ring(device::ThisBlock{}, job);
    } else {
      const cu::ContextScope scope(cu::Gpu::get(completed_.device().index()));
      std::array<void*, 1> parameters = {&job};
      SYMMEM_CU(cuLaunchKernel, kernel_, completed_.size(), 1, 1, 96, 1, 1, 0, context_.stream(),
                parameters.data(), nullptr);
    }
    EXPECT_EQ(read(context_, completed_), Words(completed_.size(), expected));
  }

 private:
  const RankContext& context_;
  Window<Word> window_;
  Buffer<Word> completed_;
  cu::Function kernel_ = nullptr;
};

TEST_P(UserKernel, PassesDataAroundARing) {
  run(3, [](const Member& member, RankContext& context) {
    if (is_fake(member.device())) GTEST_SKIP() << "the fake driver runs no user's kernel";
    const Ring ring(member, context);
    const int rounds = 200;
    ring.run(rounds, rounds, context.options());
    context.synchronize();
    Words expected;
    for (std::size_t pair = 0; pair < kPairs; ++pair) {
      expected.push_back(member.previous() + rounds - 1);
      expected.push_back(member.previous() * rounds + rounds * (rounds - 1) / 2);
    }
    EXPECT_EQ(read(context, ring.window().local()), expected);
  });
}

TEST_P(UserKernel, EndTheKernelAndReachTheCheck) {
  run(2, [](const Member& member, RankContext& context) {
    if (is_fake(member.device())) GTEST_SKIP() << "the fake driver runs no user's kernel";
    const Ring ring(member, context);
    const auto check = [&] { context.group().check(); };
    if (member.is(0)) {
      ring.run(1, 0, briefly(context));
      EXPECT_TRUE(raises(check, {ErrorCode::timeout, 1, {"wait", "100 ms"}}));
      check();
      ring.run(1, 0, context.options(), ring.window().channels());
    } else {
      wait_until([&] { return raises(check, {ErrorCode::invalid_argument}); });
      ring.run(1, 0, context.options(), 100);
    }
    EXPECT_TRUE(raises(check, {ErrorCode::invalid_argument, 0, {"channel"}}));
  });
}

}  // namespace
}  // namespace symmem::testing
