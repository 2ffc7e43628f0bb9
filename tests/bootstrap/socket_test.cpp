#include <gtest/gtest.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <atomic>
#include <cstdlib>
#include <vector>

#include "bootstrap/socket/abstract_socket.hpp"
#include "bootstrap/socket/socket_mesh.hpp"
#include "bootstrap/teams.hpp"
#include "harness/system.hpp"
#include "support/errors.hpp"
#include "support/wire.hpp"

namespace symmem::testing {
namespace {

using detail::concat;
using detail::UniqueFd;

TEST(Sockets, TwoJobsAtOnceNeverMeet) {
  run_ranks(Hosting::processes, 4, [](const Rank& rank) {
    const std::string job = concat(std::getenv("SYMMEM_JOB"), '-', rank.number() / 2);
    ::setenv("SYMMEM_JOB", job.c_str(), 1);
    ::setenv("SYMMEM_RANK", concat(rank.number() % 2).c_str(), 1);
    ::setenv("SYMMEM_WORLD_SIZE", "2", 1);
    for (int round = 0; round < 10; ++round) {
      rank.meet();
      expect_working(*Team::from_environment({kPatience}), job);
    }
  });
}

detail::Meeting meeting_of(int rank, int size) {
  return {std::getenv("SYMMEM_JOB"), rank, size, detail::world_size_terms(size), kPatience};
}

TEST(Sockets, DifferentVersionsFailAll) {
  run_ranks(Hosting::processes, 3, [](const Rank& rank) {
    const char* version = rank.is(1) ? "0.0.9" : "0.1.0";
    EXPECT_TRUE(raises([&] { meet_over_sockets(meeting_of(rank.number(), 3), version); },
                       {.code = ErrorCode::mismatch, .mentions = {"0.0.9", "0.1.0"}}));
  });
}

TEST(Sockets, ARankThatWasToldOfAConflictMayTryAgainAtOnce) {
  run_ranks(Hosting::processes, 2, [](const Rank& rank) {
    // Rank 0 lingers to tell a third rank that never comes; rank 1 gives up on that sooner.
    detail::Meeting wrong = meeting_of(rank.number(), 2 + rank.number());
    if (rank.is(1)) wrong.timeout = 2 * kBriefly;
    rank.meet();
    EXPECT_TRUE(raises([&] { meet_over_sockets(wrong); }, {ErrorCode::mismatch}));
    EXPECT_NE(meet_over_sockets(meeting_of(rank.number(), 2)), nullptr);
  });
}

/// Of three ranks. Rank 1 dies after it has waited a while.
detail::Meeting meeting_that_kills_rank_1(const Rank& rank) {
  detail::Meeting meeting = meeting_of(rank.number(), 3);
  meeting.while_waiting = [&rank, turns = 0]() mutable {
    if (rank.is(1) && ++turns == 60) rank.die();
  };
  return meeting;
}

TEST(Sockets, ARankThatDiesWhileOthersAreAwaitedIsNamed) {
  const auto body = [](const Rank& rank) {
    const detail::Meeting meeting = meeting_that_kills_rank_1(rank);
    rank.meet();
    EXPECT_TRUE(raises([&] { meet_over_sockets(meeting); }, {ErrorCode::peer_lost, 1}));
    EXPECT_TRUE(rank.follows_death_promptly());
  };
  run_ranks(Hosting::processes, 2, body, with_death_of(1));
}

TEST(Sockets, ADeathReachesARankThatNeverMetTheDead) {
  const auto body = [](const Rank& rank) {
    const detail::Meeting meeting = meeting_that_kills_rank_1(rank);
    rank.meet();
    if (rank.is(2)) {
      wait_until([&] { return rank.follows_death_promptly(); });
      sleep_ms(30);
    }
    EXPECT_TRUE(raises([&] { meet_over_sockets(meeting); }, {ErrorCode::peer_lost, 1}));
  };
  run_ranks(Hosting::processes, 3, body, with_death_of(1));
}

TEST(Sockets, ARankThatGivesUpBeforeItIsAnsweredIsNotTakenForDead) {
  run_ranks(Hosting::processes, 2, [](const Rank& rank) {
    detail::Meeting meeting = meeting_of(rank.number(), 3);
    if (rank.is(0)) {
      // Listens, but accepts nobody until rank 1 has come and gone.
      meeting.while_waiting = [&] {
        rank.meet();
        rank.meet();
      };
    } else {
      meeting.timeout = kBriefly;
      rank.meet();
    }
    EXPECT_TRUE(raises([&] { meet_over_sockets(meeting); }, {ErrorCode::timeout}));
  });
}

/// Connects once the name exists, whoever owns it, and sends `bytes`.
UniqueFd call(const std::string& name, const std::string& bytes) {
  sockaddr_un address = {.sun_family = AF_UNIX, .sun_path = {}};
  const auto length = offsetof(sockaddr_un, sun_path) + 1 + name.copy(&address.sun_path[1], 100);
  UniqueFd socket(::socket(AF_UNIX, SOCK_STREAM, 0));
  wait_until(
      [&] { return ::connect(socket.get(), reinterpret_cast<sockaddr*>(&address), length) == 0; });
  ::send(socket.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
  return socket;
}

/// Whether the other end hangs up without having sent a byte, which a descriptor would need.
bool is_dropped_unanswered(const UniqueFd& socket) {
  pollfd event{socket.get(), POLLIN, 0};
  char byte = 0;
  return ::poll(&event, 1, 10'000) == 1 && ::recv(socket.get(), &byte, 1, 0) <= 0;
}

std::string handshake(const std::string& key, int rank) {
  const std::string message = detail::encode(key, std::string(SYMMEM_VERSION), rank, 2,
                                             detail::world_size_terms(2), std::string());
  return detail::encode(detail::FrameKind::handshake, std::uint64_t{0}, message);
}

/// `visit` gets the name of rank 0's socket, and the meeting's key. Rank 1 comes after it.
void meet_after(const std::function<void(const std::string&, const std::string&)>& visit) {
  const Shared<std::atomic<bool>> has_visited;
  run_ranks(Hosting::processes, 3, [&](const Rank& rank) {
    const detail::Meeting meeting = meeting_of(rank.number(), 2);
    if (rank.is(2)) {
      visit(detail::socket_name(meeting.key, 0), meeting.key);
      *has_visited = true;
    } else {
      if (rank.is(1)) wait_until([&] { return has_visited->load(); });
      EXPECT_NE(meet_over_sockets(meeting), nullptr);
    }
    rank.meet();
  });
}

TEST(Sockets, OtherJobsAndRubbishGetNoAnswer) {
  meet_after([](const std::string& name, const std::string& key) {
    const auto frame = [](detail::FrameKind kind, const std::string& message) {
      return detail::encode(kind, std::uint64_t{0}, message);
    };
    for (const std::string& bytes :
         {handshake("another job", 1), handshake(key, -1), handshake(key, 1000),
          frame(detail::FrameKind::handshake, "cut"), frame(detail::FrameKind::data, key),
          std::string(100, '\xff'), std::string(100, '\0')}) {
      EXPECT_TRUE(is_dropped_unanswered(call(name, bytes))) << ::testing::PrintToString(bytes);
    }
  });
}

TEST(Sockets, SilentConnectionsDoNotKeepRanksOut) {
  std::vector<UniqueFd> silent;
  meet_after([&](const std::string& name, const std::string&) {
    for (int count = 0; count < 100; ++count) silent.push_back(call(name, "x"));
    EXPECT_TRUE(is_dropped_unanswered(silent.front()));
  });
}

TEST(Sockets, AnotherUserGetsNoAnswerEvenWithTheKey) {
  meet_after([](const std::string& name, const std::string& key) {
    if (!become_nobody()) GTEST_SKIP() << "only root can act as a second user";
    EXPECT_TRUE(is_dropped_unanswered(call(name, handshake(key, 1))));
    EXPECT_FALSE(detail::connect_to(name)) << "a caller checks the listener's user too";
  });
}

}  // namespace
}  // namespace symmem::testing
