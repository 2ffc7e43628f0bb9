#include "bootstrap/teams.hpp"

#include <array>
#include <cstdlib>

namespace symmem::testing {

std::string TeamTest::name_of(const ::testing::TestParamInfo<Way>& info) {
  return std::array{"sockets", "store", "threads"}[static_cast<std::size_t>(info.param)];
}

void TeamTest::start(int size, const std::function<void(const Rank&)>& body,
                     const ProcessOptions& options) {
  hub_ = Team::make_hub(size);
  run_ranks(GetParam() == Way::threads ? Hosting::threads : Hosting::processes, size, body,
            options);
}

void TeamTest::run(int size, const std::function<void(const Rank&, Team&)>& body,
                   const ProcessOptions& options) {
  const auto join_and_run = [&](const Rank& rank) {
    const auto team = join(rank);
    body(rank, *team);
    rank.meet();
  };
  start(size, join_and_run, options);
}

std::unique_ptr<Team> TeamTest::join_as(int rank, int size, const detail::JoinOptions& options) {
  if (GetParam() == Way::threads) return Team::from_threads(hub_, rank, options);
  if (GetParam() == Way::store) return Team::from_store(store_, rank, size, options);
  ::setenv("SYMMEM_RANK", std::to_string(rank).c_str(), 1);
  ::setenv("SYMMEM_WORLD_SIZE", std::to_string(size).c_str(), 1);
  return Team::from_environment(options);
}

void gather(Team& team, const std::string& text, const detail::StepOptions& options) {
  team.run_step("gather", options, [&](Step& step) { step.gather({text}); });
}

void expect_working(Team& team, const std::string& label) {
  team.run_step("vote", {kPatience}, [&](Step& step) {
    const auto messages = step.gather({label + std::to_string(team.rank())});
    ASSERT_EQ(std::ssize(messages), team.size());
    for (int rank = 0; rank < team.size(); ++rank) {
      EXPECT_EQ(messages[rank].bytes, label + std::to_string(rank));
    }
  });
}

}  // namespace symmem::testing
