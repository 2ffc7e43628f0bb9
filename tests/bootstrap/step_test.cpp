#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>

#include <random>
#include <stdexcept>
#include <vector>

#include "bootstrap/frame.hpp"
#include "bootstrap/teams.hpp"
#include "harness/system.hpp"
#include "support/errors.hpp"

namespace symmem::testing {
namespace {

using detail::concat;
using detail::UniqueFd;

using Steps = TeamTest;
using SocketSteps = TeamTest;
INSTANTIATE_TEST_SUITE_P(, Steps, ::testing::Values(Way::sockets, Way::threads), TeamTest::name_of);
INSTANTIATE_TEST_SUITE_P(, SocketSteps, ::testing::Values(Way::sockets), TeamTest::name_of);

/// Gathers a file and an object from each rank, both holding its number.
void exchange_attachments(Team& team) {
  const int own = team.rank();
  const auto file = std::make_shared<const UniqueFd>(::memfd_create("attachment", MFD_CLOEXEC));
  ASSERT_EQ(::write(file->get(), &own, sizeof(own)), sizeof(own));
  team.run_step("attachments", {kPatience}, [&](Step& step) {
    const auto messages = step.gather({"", file, std::make_shared<int>(own)});
    for (int rank = 0; rank < team.size(); ++rank) {
      int content = -1;
      EXPECT_EQ(::pread(messages[rank].descriptor->get(), &content, sizeof(int), 0), sizeof(int));
      EXPECT_EQ(content, rank);
      const auto object = std::static_pointer_cast<int>(messages[rank].object);
      EXPECT_EQ(object ? *object : -1, team.is_threads() || rank == own ? rank : -1);
    }
  });
}

TEST_P(Steps, CarryAttachmentsAndMessagesOfAnySize) {
  run(3, [](const Rank& rank, Team& team) {
    exchange_attachments(team);
    const auto text_of = [](int sender, std::size_t bytes) {
      return std::string(bytes * sender / 2, static_cast<char>('a' + sender));
    };
    team.run_step("sizes", {kPatience}, [&](Step& step) {
      for (const std::size_t bytes : {0UL, 2UL, 300'001UL, detail::kMaxMessageBytes}) {
        const auto messages = step.gather({text_of(rank.number(), bytes)});
        for (int sender = 0; sender < 3; ++sender) {
          EXPECT_TRUE(messages[sender].bytes == text_of(sender, bytes)) << bytes;
        }
      }
    });
    const std::string text = rank.is(2) ? text_of(2, detail::kMaxMessageBytes + 1) : "";
    EXPECT_TRUE(rejects([&] { gather(team, text); }, {"16 MiB"}));
    expect_working(team);
  });
}

TEST_P(Steps, ThrowOnAllRanksWhereverOneThrows) {
  constexpr int kRounds = 3;
  run(4, [](const Rank& rank, Team& team) {
    std::minstd_rand delays(rank.number() + 1);
    for (int turn = 0; turn < 200; ++turn) {
      const int thrower = turn % 4;
      const int before_round = turn / 4 % (kRounds + 1);
      // Some are too long for the socket's buffer, so that the cancellation queues behind them.
      const std::string text(turn % 7 == 0 ? 400'000 : 10, 'x');
      const auto body = [&](Step& step) {
        for (int round = 0; round <= kRounds; ++round) {
          if (delays() % 16 == 0) sleep_ms(1);
          if (rank.is(thrower) && round == before_round) {
            throw Error(ErrorCode::out_of_memory, concat("turn ", turn, '.'));
          }
          if (round < kRounds) step.gather({text});
        }
      };
      ASSERT_TRUE(raises([&] { team.run_step("trial", {kPatience}, body); },
                         {.code = ErrorCode::out_of_memory,
                          .rank = rank.is(thrower) ? Error::kNoRank : thrower,
                          .mentions = {"trial", concat("turn ", turn, '.')}}));
      if (turn % 3 == 0) expect_working(team, concat(turn));
    }
  });
}

TEST_P(Steps, PassOnForeignExceptionsEvenIfTheBodyHidesThem) {
  run(2, [](const Rank& rank, Team& team) {
    if (rank.is(0)) {
      const auto body = [](Step&) { throw std::logic_error("foreign"); };
      EXPECT_THROW(team.run_step("trial", {kPatience}, body), std::logic_error);
    } else {
      const auto body = [](Step& step) { EXPECT_THROW(step.gather({}), Error); };
      EXPECT_TRUE(raises([&] { team.run_step("trial", {kPatience}, body); },
                         {ErrorCode::system, 0, {"trial failed on rank 0", "foreign"}}));
    }
    expect_working(team);
  });
}

TEST_P(Steps, MismatchInNameOrRounds) {
  run(3, [](const Rank& rank, Team& team) {
    const auto once = [](Step& step) { step.gather({}); };
    EXPECT_TRUE(raises([&] { team.run_step(rank.is(1) ? "this" : "that", {kPatience}, once); },
                       {.code = ErrorCode::mismatch, .mentions = {"in this", "in that"}}));
    const auto unequal = [&](Step& step) {
      step.gather({});
      if (rank.is(2)) step.gather({});
    };
    EXPECT_TRUE(raises([&] { team.run_step("trial", {kPatience}, unequal); },
                       {.code = ErrorCode::mismatch, .mentions = {"rounds"}}));
    expect_working(team);
  });
}

TEST_P(Steps, TellALateRankThatItWasLate) {
  run(3, [](const Rank& rank, Team& team) {
    if (rank.is(1)) rank.meet();
    EXPECT_TRUE(raises([&] { gather(team, "", {kBriefly}); },
                       {ErrorCode::timeout, 1, {"gather", "rank 1 did not arrive", "200 ms"}}));
    if (!rank.is(1)) rank.meet();
    expect_working(team);
  });
}

TEST_P(Steps, PassOverThoseThatARankSkipped) {
  run(3, [](const Rank& rank, Team& team) {
    for (std::uint64_t position = 0; position < 2; ++position) {
      if (!rank.is(1)) {
        EXPECT_TRUE(raises(
            [&] {
              gather(team, "", {kBriefly, position});
            },
            {ErrorCode::timeout, 1}));
      }
      rank.meet();
    }
    team.run_step("later", {kPatience, 2}, [&](Step& step) {
      EXPECT_EQ(step.gather({concat(rank.number())})[1].bytes, "1");
    });
    expect_working(team);
  });
}

TEST_P(Steps, EndWhenTheWaitingHookThrows) {
  run(2, [](const Rank& rank, Team& team) {
    const auto interrupt = [] { throw Error(ErrorCode::aborted, "interrupted"); };
    if (rank.is(1)) rank.meet();
    EXPECT_TRUE(
        raises([&] { gather(team, "", {.timeout = kPatience, .while_waiting = interrupt}); },
               {.code = ErrorCode::aborted, .mentions = {"interrupted"}}));
    if (rank.is(0)) rank.meet();
    expect_working(team);
  });
}

TEST_P(Steps, FailTheTeamIfARankStallsHalfWay) {
  run(3, [](const Rank& rank, Team& team) {
    const auto body = [&](Step& step) {
      step.gather({});
      if (rank.is(2)) wait_until([&] { return team.is_gone(0) && team.is_gone(1); });
    };
    rank.meet();
    EXPECT_TRUE(raises([&] { team.run_step("trial", {2 * kBriefly}, body); },
                       {ErrorCode::timeout, 2, {"stopped answering"}}));
    EXPECT_TRUE(raises([&] { gather(team); }, {ErrorCode::timeout, 2}));
  });
}

TEST_P(SocketSteps, KeepShortAndLongFramesInOrderWhenARankRunsAhead) {
  run(3, [](const Rank& rank, Team& team) {
    // Steps that fail at once wait for nobody, so rank 0 fills its queues and goes on by socket.
    const auto text_of = [](int turn) { return std::string(turn % 3 == 2 ? 300 : 1, 'a' + turn); };
    if (!rank.is(0)) rank.meet();
    for (int turn = 0; turn < 20; ++turn) {
      const auto body = [&](Step& step) {
        if (rank.is(0)) throw Error(ErrorCode::system, text_of(turn) + '!');
        step.gather({});
      };
      EXPECT_TRUE(raises([&] { team.run_step("s", {kPatience}, body); },
                         {ErrorCode::system, {}, {text_of(turn) + '!'}}));
    }
    if (rank.is(0)) rank.meet();
    for (std::size_t length = 100; length < 120; ++length) {
      expect_working(team, std::string(length, 'x'));
    }
  });
}

TEST_P(SocketSteps, NameARankWithNoRoomForDescriptors) {
  run(3, [](const Rank& rank, Team& team) {
    const int before = count_descriptors();
    std::vector<UniqueFd> hoard;
    if (rank.is(1)) {
      limit_descriptors(64);
      while (hoard.emplace_back(::dup(STDERR_FILENO))) continue;
      hoard.resize(hoard.size() - 3);  // Room for its own file, and for one of the peers'.
    }
    EXPECT_TRUE(raises([&] { exchange_attachments(team); }, {ErrorCode::system, 1, {"ulimit -n"}}));
    hoard.clear();
    exchange_attachments(team);
    EXPECT_EQ(count_descriptors(), before);
  });
}

// Without privilege, the descriptors that all of a user's processes have in flight share one limit.
TEST_P(SocketSteps, PassMoreDescriptorsThanMayBeInFlight) {
  start(most_ranks(), [&](const Rank& rank) {
    become_nobody();
    limit_descriptors(256);
    exchange_attachments(*join(rank));
  });
}

}  // namespace
}  // namespace symmem::testing
