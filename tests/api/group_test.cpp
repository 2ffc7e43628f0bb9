#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>
#include <random>
#include <tuple>

#include "api/fixture.hpp"
#include "harness/shared_store.hpp"

namespace symmem::testing {
namespace {

SYMMEM_API_SUITE(Forming, true);
SYMMEM_API_SUITE(Groups, !setup.is_time_sliced());
SYMMEM_API_SUITE(HostGroups, !setup.on_gpu());
SYMMEM_API_SUITE(Variables, !setup.on_gpu() && setup.in_processes());
SYMMEM_API_SUITE(MaskedDevices, setup.is_time_sliced());

TEST_P(Forming, WorksDirectlyOverAStoreAndAsSubgroups) {
  SharedStore store;
  start(3, [&](const Member& member) {
    const Group world = member.join();
    const Group stored = Group::from_store(store, 2 - member.number(), 3, member.complete());
    EXPECT_EQ(world.rank(), member.number());
    EXPECT_EQ(stored.rank(), 2 - member.number());
    for (const Group& group : {world, stored}) {
      EXPECT_EQ(group.size(), 3);
      EXPECT_TRUE(std::ranges::equal(group.global_ranks(), std::array{0, 1, 2}));
      EXPECT_EQ(group.device(), member.device());
      EXPECT_EQ(group.backend(), GetParam().backend);
      EXPECT_NE(group.backend_reason(), "");
      expect_working(group);
      member.meet();
    }

    if (!member.is(1)) {
      const Group pair = world.subgroup(std::array{2, 0});
      const Group swapped = pair.subgroup(std::array{1, 0});
      EXPECT_EQ(pair.rank(), member.is(2) ? 0 : 1);
      EXPECT_TRUE(std::ranges::equal(pair.global_ranks(), std::array{2, 0}));
      EXPECT_TRUE(std::ranges::equal(swapped.global_ranks(), std::array{0, 2}));
      pair.close();
      expect_working(swapped);
    }
    member.meet();
    expect_working(world);
  });
}

TEST_P(Groups, BadOrDifferentOptionsFailAllRanks) {
  struct Row {
    GroupOptions odd;
    ErrorCode code;
    std::vector<std::string> mentions;
  };
  const std::vector<Row> rows = {
      {{.signal_pad_bytes = 4096}, ErrorCode::mismatch, {"4096", "9216"}},
      {{.lanes = 2}, ErrorCode::mismatch, {"lanes", "has 1", "has 2"}},
      {{.lanes = 0}, ErrorCode::invalid_argument, {"lanes"}},
      {{.signal_pad_bytes = 8}, ErrorCode::invalid_argument, {"signal_pad_bytes"}},
      {{.signal_pad_bytes = ~std::size_t{3}}, ErrorCode::invalid_argument, {"signal_pad_bytes"}},
      {{.timeout = Duration::zero()}, ErrorCode::invalid_argument, {"timeout"}}};
  start(3, [&](const Member& member) {
    const auto expect_all_raise = [&](const GroupOptions& odd, const ExpectedError& expected) {
      member.meet();
      EXPECT_TRUE(
          raises([&] { member.join_with(member.is(1) ? odd : member.complete()); }, expected));
    };
    for (const Row& row : rows) {
      expect_all_raise(member.complete(row.odd), {row.code, {}, row.mentions});
    }
    const bool on_gpu = member.device().is_cuda();
    expect_all_raise({.device = on_gpu ? Device::host() : Device::cuda()},
                     {ErrorCode::mismatch, {}, {"GPU", "host"}});
    expect_all_raise({.device = member.device(), .backend = on_gpu ? Backend::host : Backend::cuda},
                     {.mentions = {"backend"}});
    expect_all_raise({.device = member.device(), .backend = Backend{99}},
                     {.mentions = {"backend"}});
    if (on_gpu) {
      expect_all_raise({.device = Device::cuda(device_count()), .backend = GetParam().backend},
                       {.mentions = {"device " + std::to_string(device_count())}});
    }
    expect_working(member.join({.timeout = Duration::max()}));
  });
}

TEST_P(HostGroups, NameARankThatNeverComes) {
  start(3, [](const Member& member) {
    if (member.is(2)) return;
    member.meet();
    EXPECT_TRUE(raises([&] { member.join({.timeout = 4 * kBriefly}); },
                       {ErrorCode::timeout, 2, {"rank 2"}}));
  });
}

// Fifty groups and a thousand rendezvous; a fifth of that on a GPU, where groups are dear.
TEST_P(Groups, ManyGetThroughManyRendezvousWithRandomDelays) {
  start(
      4,
      [](const Member& member) {
        const RankContext context(member.join());
        const Group& world = context.group();
        std::minstd_rand plan(7);  // The same on all ranks.
        std::minstd_rand delays(member.number() + 1);
        std::vector<std::optional<Group>> groups(member.device().is_cuda() ? 10 : 50);
        for (std::optional<Group>& group : groups) {
          std::vector<int> ranks = {0, 1, 2, 3};
          std::shuffle(ranks.begin(), ranks.end(), plan);
          ranks.resize(2 + plan() % 3);
          if (std::ranges::count(ranks, member.number()) != 0) group = world.subgroup(ranks);
        }
        std::vector<Window<Word>> windows;
        for (Word turn = 0; turn < 20 * std::ssize(groups); ++turn) {
          const std::optional<Group>& group = groups[plan() % groups.size()];
          if (!group) continue;
          if (delays() % 16 == 0) sleep_ms(1);
          const Buffer<Word> buffer = allocate(context, 1);
          write(context, buffer, 10 * turn + group->rank());
          windows.push_back(group->rendezvous(buffer, context.options()));
          for (int peer = 0; peer < group->size(); ++peer) {
            ASSERT_EQ(read(context, windows.back().peer(peer)), Words{10 * turn + peer});
          }
        }
        member.meet();
      },
      kUnhurried);
}

TEST_P(Variables, ChooseTheBackendAndTheTimeout) {
  start(2, [](const Member& member) {
    const auto with = [&](const char* name, const char* value) {
      ::setenv(name, value, 1);
      member.meet();
      return [] { return Group::from_environment(); };
    };
    ::unsetenv("SYMMEM_BACKEND");
    EXPECT_TRUE(rejects(with("TORCH_SYMMMEM", "gloo"), {"TORCH_SYMMMEM", "gloo", "nvshmem"}));
    // A variable chooses within the device's kind.
    EXPECT_EQ(with("TORCH_SYMMMEM", "NVSHMEM")().backend(), Backend::host);
    EXPECT_NE(with("SYMMEM_BACKEND", "HoSt")().backend_reason().find("SYMMEM_BACKEND"),
              std::string::npos);
    EXPECT_TRUE(rejects(with("SYMMEM_BACKEND", member.is(0) ? "hots" : "auto"), {"hots"}));
    ::unsetenv("SYMMEM_BACKEND");
    EXPECT_TRUE(rejects(with("SYMMEM_SUM_ALGORITHM", "staged"), {"staged", "multicast"}));
    EXPECT_TRUE(raises(with("SYMMEM_SUM_ALGORITHM", member.is(0) ? "NVLS" : "auto"),
                       {ErrorCode::mismatch, {}, {"sums", "multicast", "auto"}}));
    ::unsetenv("SYMMEM_SUM_ALGORITHM");
    EXPECT_TRUE(rejects(with("SYMMEM_TIMEOUT", member.is(0) ? "soon" : "15"), {"soon"}));

    const Group group = with("SYMMEM_TIMEOUT", "700ms")();
    const Window<Word> window = group.rendezvous(group.allocate<Word>(1));
    EXPECT_TRUE(raises([&] { window.wait(member.next()); }, {ErrorCode::timeout, {}, {"700 ms"}}));
    EXPECT_EQ(local_rank(), member.number());
    member.meet();
  });
}

TEST(Alone, AProcessIsAGroupOfOne) {
  run_processes(1, [](int) {
    ::clearenv();
    const Group group = Group::from_environment();
    EXPECT_EQ(std::tuple(group.rank(), group.size(), local_rank()), std::tuple(0, 1, 0));
    EXPECT_EQ(group.backend(), Backend::host);
    expect_working(group);
    EXPECT_TRUE(rejects([] { ThreadWorld{kMaxRanks + 1}; }, {"72"}));
    EXPECT_TRUE(rejects([] { Group::from_threads(ThreadWorld(2), 2); }, {"rank 2"}));
  });
}

TEST(Alone, WithoutAGpuItsBackendsSayWhy) {
  run_processes(1, [](int) {
    ::setenv("CUDA_VISIBLE_DEVICES", "", 1);
    EXPECT_EQ(device_count(), 0);
    for (const BackendInfo& info : backends()) {
      EXPECT_EQ(info.available, info.backend == Backend::host);
      EXPECT_EQ(info.reason.empty(), info.available);
      if (info.available) continue;
      for (const Backend asked : {info.backend, Backend::automatic}) {
        const ExpectedError expected = {ErrorCode::unavailable, {}, {info.reason}};
        EXPECT_TRUE(raises([&] { Pool({Device::cuda(), asked}); }, expected));
        EXPECT_TRUE(raises(
            [&] {
              Group::from_threads(ThreadWorld(1), 0, {Device::cuda(), asked});
            },
            expected));
      }
    }
  });
}

TEST_P(MaskedDevices, MayAllBeCalledDeviceZero) {
  const Shared<std::atomic<int>> devices;
  start(1, [&](const Member&) { *devices = device_count(); });
  if (IsSkipped()) return;
  if (*devices < 2) GTEST_SKIP() << "there is only one GPU";
  run_ranks(Hosting::processes, 2, [](const Rank& rank) {
    for (const char* mask : {"CUDA_VISIBLE_DEVICES", "SYMMEM_FAKE_FIRST_DEVICE"}) {
      ::setenv(mask, std::to_string(rank.number()).c_str(), 1);
    }
    expect_working(Group::from_environment({Device::cuda(0), GetParam().backend}));
  });
}

}  // namespace
}  // namespace symmem::testing
