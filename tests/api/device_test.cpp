#include <array>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <new>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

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
cu::Function load_kernel(Device device, const char* name) {
  const auto program = std::filesystem::read_symlink("/proc/self/exe");
  std::ifstream file(program.parent_path() / "user_kernel.fatbin", std::ios::binary);
  if (!file) throw std::runtime_error("user_kernel.fatbin is not beside the test program");
  const std::string image(std::istreambuf_iterator<char>(file), {});
  const cu::ContextScope scope(cu::Gpu::get(device.index()));
  cu::Module module = nullptr;
  cu::Function kernel = nullptr;
  SYMMEM_CU(cuModuleLoadData, &module, image.data());
  SYMMEM_CU(cuModuleGetFunction, &kernel, module, name);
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
    if (member.device().is_cuda()) kernel_ = load_kernel(member.device(), "ring");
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

SYMMEM_API_SUITE(UserKernelAndCpu, !setup.has_vendor() && !setup.in_processes());

/// What both sides of a volley reach: pinned memory if one is a GPU.
struct Court {
  static constexpr int kChannels = 4;
  std::array<std::array<std::uint32_t, 2 * kChannels>, 2> pads = {};
  std::array<std::uint32_t*, 2> table = {pads[0].data(), pads[1].data()};
  std::array<std::uint32_t, 2> begun = {};
  std::array<std::array<std::uint32_t, VolleyJob::kBlocks>, 2> done = {};
};

// The CPU is a real peer across PCIe, where compare-and-swap is not atomic.
TEST_P(UserKernelAndCpu, TakeEachSignalOnceWithoutAtomics) {
  run(1, [](const Member& member, RankContext& context) {
    if (is_fake(member.device())) GTEST_SKIP() << "the fake driver runs no user's kernel";
    const bool on_gpu = member.device().is_cuda();
    const std::uint32_t alone = on_gpu ? 500'000 : 500;
    const std::uint32_t shared = alone / 5;
    Court on_stack;
    Court* court = &on_stack;
    if (on_gpu) {
      const cu::ContextScope scope(cu::Gpu::get(member.device().index()));
      void* pinned = nullptr;
      SYMMEM_CU(cuMemHostAlloc, &pinned, sizeof(Court), cu::kHostPortable | cu::kHostDeviceMap);
      court = new (pinned) Court;
    }
    // Each side takes its deadline and its locks from a group of its own.
    const Group on_cpu = Group::from_threads(ThreadWorld(1), 0);
    const std::array windows = {make_window(context, 1),
                                on_cpu.rendezvous(on_cpu.allocate<Word>(1))};
    std::array<VolleyJob, 2> jobs{};
    for (int rank = 0; rank < 2; ++rank) {
      const auto view = windows[rank].view({.timeout = std::chrono::seconds(on_gpu ? 5 : 60)});
      const device::detail::PlainLinks to_peer{2U >> rank, 0, view.plain_links.locks};
      jobs[rank] = {{court->table.data(), rank, 2, Court::kChannels, view.watch, to_peer},
                    court->begun.data(),
                    alone,
                    shared,
                    court->done[rank].data()};
    }

    if (on_gpu) {
      cu::Function kernel = load_kernel(member.device(), "volley");
      const cu::ContextScope scope(cu::Gpu::get(member.device().index()));
      std::array<void*, 1> parameters = {jobs.data()};
      SYMMEM_CU(cuLaunchKernel, kernel, VolleyJob::kBlocks, 1, 1, 1, 1, 1, 0, context.stream(),
                parameters.data(), nullptr);
    }
    std::vector<std::jthread> threads;
    for (int rank = on_gpu ? 1 : 0; rank < 2; ++rank) {
      for (int block = 0; block < VolleyJob::kBlocks; ++block) {
        threads.emplace_back([&, rank, block] { volley(device::ThisBlock{}, jobs[rank], block); });
      }
    }
    threads.clear();
    EXPECT_NO_THROW(context.synchronize());
    for (int rank = 0; rank < 2; ++rank) {
      EXPECT_EQ(court->done[rank], (std::array{alone, alone, shared, shared, shared, shared}));
      EXPECT_EQ(court->pads[rank], Court().pads[rank]) << "a signal was left over";
    }
  });
}

TEST(PlainLink, GivesTheSignalOfAPeerThatLeftWhileAnotherThreadHasTheLock) {
  device::detail::Health health{};
  health.gone[0] = 0b10;
  device::detail::FaultFlags fault_flags{};
  std::array<std::uint32_t, 2> pad = {0, 1};
  const std::array<std::uint32_t*, 2> pads = {pad.data(), nullptr};
  std::array<std::uint32_t, device::detail::PlainLinks::kLocks> locks{0, 1};
  const device::Watch watch{&health, &fault_flags, 60'000'000'000, 0, false};
  const device::ThisBlock thread;
  const std::jthread holder([&] {
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    thread.store_release(&locks[1], 0);
  });
  EXPECT_TRUE(device::wait(thread, {pads.data(), 0, 2, 1, watch, {0b10, 0, locks.data()}}, 1));
  EXPECT_EQ(pad[1], 0);
}

SYMMEM_API_SUITE(RemoteAdd, !setup.on_gpu() && !setup.in_processes());

TEST_P(RemoteAdd, IsRefusedWhereItIsNotAtomic) {
  run(2, [](const Member& member, RankContext& context) {
    const auto counter = make_window(context, 1, 5).as<std::uint32_t>();
    device::WindowView<std::uint32_t> view = counter.view();
    const device::ThisBlock thread;
    EXPECT_TRUE(device::remote_add(thread, view, member.next(), 0, 2));
    member.meet();
    if (member.is(0)) {
      view.plain_links.low_ranks = 0b10;
      EXPECT_FALSE(device::remote_add(thread, view, 1, 0, 2));
      EXPECT_TRUE(raises([&] { context.group().check(); },
                         {ErrorCode::unavailable, 0, {"word of rank 1", "no atomics"}}));
    }
    member.meet();
    EXPECT_EQ(counter.local()[0], 7);
  });
}

}  // namespace
}  // namespace symmem::testing
