#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "bootstrap/team.hpp"
#include "harness/raises.hpp"
#include "harness/ranks.hpp"
#include "harness/shared_store.hpp"

namespace symmem::testing {

using detail::Message;
using detail::Step;
using detail::Team;

/// Long enough that only a fault reaches it.
inline constexpr std::chrono::seconds kPatience{20};
/// For a wait that is meant to expire.
inline constexpr std::chrono::milliseconds kBriefly{200};

enum class Way : std::uint8_t { sockets, store, threads };

/// A test that runs for each way of forming a team.
class TeamTest : public ::testing::TestWithParam<Way> {
 public:
  static std::string name_of(const ::testing::TestParamInfo<Way>& info);

 protected:
  /// Starts the ranks, which may then call join().
  void start(int size, const std::function<void(const Rank&)>& body,
             const ProcessOptions& options = {});
  /// Starts the ranks and forms their team.
  void run(int size, const std::function<void(const Rank&, Team&)>& body,
           const ProcessOptions& options = {});

  /// Threads cannot choose the size.
  std::unique_ptr<Team> join_as(int rank, int size, const detail::JoinOptions& options);
  std::unique_ptr<Team> join(const Rank& rank, const detail::JoinOptions& options = {kPatience}) {
    return join_as(rank.number(), rank.size(), options);
  }

 private:
  SharedStore store_;
  std::shared_ptr<detail::ThreadHub> hub_;
};

/// A step that gathers `text` from every rank.
void gather(Team& team, const std::string& text = {},
            const detail::StepOptions& options = {kPatience});

/// Checks that a step brings each rank's `label` and number.
void expect_working(Team& team, const std::string& label = {});

}  // namespace symmem::testing
