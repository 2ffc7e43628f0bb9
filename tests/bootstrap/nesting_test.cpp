// Launchers within launchers, as real trees of processes.

#include <gtest/gtest.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <sstream>
#include <string>
#include <vector>

#include "harness/system.hpp"
#include "support/errors.hpp"

namespace symmem::testing {
namespace {

using detail::concat;
using Lines = std::vector<std::string>;

/// Stands in for a launcher. Given `N VARIABLE... -- COMMAND`, it starts N processes, in whose
/// variables @ becomes the rank and % the process id.
constexpr const char* kLaunch = R"(
count=$1; shift; variables=
while [ "$1" != -- ]; do variables="$variables $1"; shift; done; shift
for rank in $(seq 0 $((count - 1))); do
  sh -c 'exec env $(echo "$0" | sed "s/@/$1/g; s/%/$$/g") sh -c "shift; exec \"\$@\"" sh "$@"' \
    "$variables" $rank "$@" &
done
wait)";

std::string launch(int count, const std::string& variables) {
  return concat(R"(sh -c "$LAUNCH" sh )", count, ' ', variables, " -- ");
}

std::string script_variables(const std::string& rank, int size) {
  return concat("RANK=", rank, " WORLD_SIZE=", size,
                " MASTER_ADDR=localhost MASTER_PORT=", ::getpid(), ' ');
}

std::string slurm_variables(int size) {
  return concat("SLURM_PROCID=@ SLURM_STEP_NUM_TASKS=", size, " SLURM_STEP_ID=0 SLURM_TASK_PID=% ",
                "SLURM_JOB_ID=", ::getpid(), ' ');
}

std::string torchrun(int size) {
  return launch(size, script_variables("@", size) + "TORCHELASTIC_RUN_ID=none");
}

std::string symmem_run(int size) {
  return launch(size, concat("SYMMEM_RANK=@ SYMMEM_WORLD_SIZE=", size, " SYMMEM_JOB=", ::getpid()));
}

/// Its daemon is the tasks' parent, and has nothing of the environment that srun hands on.
std::string srun(int size, const std::string& handed_on = "") {
  return launch(size, slurm_variables(size) + handed_on);
}

/// What the ranks print, sorted: "RANK/SIZE", or the refusal.
Lines places_under(const std::string& launchers) {
  ::setenv("LAUNCH", kLaunch, 1);
  const std::string command =
      concat("timeout 50 env ", launchers, "'" SYMMEM_LAUNCHED_RANK "' </dev/null");
  std::FILE* output = ::popen(command.c_str(), "r");
  Lines lines;
  for (std::array<char, 1024> line{}; std::fgets(line.data(), line.size(), output) != nullptr;) {
    int rank = 0;
    int size = 0;
    const bool has_place = static_cast<bool>(std::istringstream(line.data()) >> rank >> size);
    lines.push_back(has_place ? concat(rank, '/', size) : line.data());
  }
  EXPECT_EQ(::pclose(output), 0) << command;
  std::ranges::sort(lines);
  return lines;
}

void expect_refusals(const std::string& launchers, int count, const std::string& mention) {
  const Lines lines = places_under(launchers);
  EXPECT_EQ(std::ssize(lines), count);
  for (const std::string& line : lines) {
    EXPECT_TRUE(line.starts_with("refused") && line.find(mention) != std::string::npos) << line;
  }
}

const Lines kPair = {"0/2", "1/2"};

class Nesting : public ::testing::Test {
  void SetUp() override {
    if (is_emulated()) GTEST_SKIP() << "a shell cannot start an emulated program";
  }
};

TEST_F(Nesting, TheInnermostLauncherWins) {
  EXPECT_EQ(places_under(srun(1) + torchrun(2)), kPair);
  EXPECT_EQ(places_under(srun(1) + symmem_run(2)), kPair);
  EXPECT_EQ(places_under(symmem_run(1) + torchrun(2)), kPair);
  EXPECT_EQ(places_under(torchrun(1) + symmem_run(2)), kPair);
  EXPECT_EQ(places_under(srun(2) + torchrun(1)), Lines(2, "0/1"));
  EXPECT_EQ(places_under(srun(2) + symmem_run(1)), Lines(2, "0/1"));
}

TEST_F(Nesting, WhatSrunHandsOnIsRefused) {
  for (const std::string& variables :
       {script_variables("0", 1), script_variables("1", 4) + "TORCHELASTIC_RUN_ID=none",
        std::string("SYMMEM_RANK=0 SYMMEM_WORLD_SIZE=1 SYMMEM_JOB=a")}) {
    expect_refusals(srun(2, variables), 2, "SLURM_STEP_NUM_TASKS=2");
  }
}

TEST_F(Nesting, AScriptsDefaultDoesNotSplitAJob) {
  expect_refusals(srun(2) + launch(1, script_variables("0", 1)), 2, "RANK=0 WORLD_SIZE=1");
}

TEST_F(Nesting, ACopyOfSlurmsNumbersNeedsNoAddress) {
  EXPECT_EQ(places_under(srun(2, "RANK=@ WORLD_SIZE=2")), kPair);
  EXPECT_EQ(places_under(srun(2) + R"(sh -c 'RANK=$SLURM_PROCID WORLD_SIZE=2 "$0"; true' )"),
            kPair);
}

void expect_to_nest(const std::string& program, const std::string& flags) {
  if (std::system(("command -v " + program + " > /dev/null").c_str()) != 0) {
    GTEST_SKIP() << program << " is not installed";
  }
  const auto mpirun = [&](int size) { return concat(program, ' ', flags, " -n ", size, ' '); };
  EXPECT_EQ(places_under(script_variables("0", 1) + mpirun(2)), kPair);
  EXPECT_EQ(places_under(script_variables("0", 2) + mpirun(2)), kPair);
  EXPECT_EQ(places_under(symmem_run(1) + mpirun(2)), kPair);
  EXPECT_EQ(places_under(mpirun(1) + torchrun(2)), kPair);
  EXPECT_EQ(places_under(mpirun(1) + symmem_run(2)), kPair);
  expect_refusals(mpirun(2) + "env RANK=0 WORLD_SIZE=1 ", 2, "RANK=0 WORLD_SIZE=1");
  expect_refusals(script_variables("1", 2) + mpirun(1), 1, "RANK=1 WORLD_SIZE=2");
}

TEST_F(Nesting, WorksWithOpenMpi) {
  expect_to_nest("mpirun.openmpi",
                 "--allow-run-as-root --oversubscribe --mca oob_tcp_if_include lo");
}

TEST_F(Nesting, WorksWithMpich) {
  const std::string flags = "-launcher fork -iface lo";
  expect_to_nest("mpirun.mpich", flags);
  if (!IsSkipped()) expect_refusals("mpirun.mpich " + flags + " -pmi-port -n 2 ", 2, "-pmi-port");
}

}  // namespace
}  // namespace symmem::testing
