#include "bootstrap/launch/launcher.hpp"

#include <gtest/gtest.h>
#include <unistd.h>

#include <array>
#include <cstdio>
#include <cstdlib>
#include <set>
#include <sstream>
#include <string>
#include <vector>

#include "bootstrap/teams.hpp"
#include "harness/system.hpp"
#include "support/errors.hpp"

namespace symmem::testing {
namespace {

using detail::concat;
using detail::Launch;

const std::string kSymmemRun = " SYMMEM_RANK=1 SYMMEM_WORLD_SIZE=2 SYMMEM_JOB=a ";
const std::string kTorchrun = " RANK=2 WORLD_SIZE=3 MASTER_ADDR=localhost MASTER_PORT=29500 ";
const std::string kOpenMpi = " OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 PMIX_NAMESPACE=7 ";
const std::string kPmi = " PMI_RANK=4 PMI_SIZE=5 PMI_JOBID=8 ";
const std::string kSlurm = " SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=6 SLURM_JOB_ID=9 SLURM_STEP_ID=0 ";

/// Makes "A=1 B=2" the whole environment. A later value replaces an earlier one.
void set_environment(const std::string& variables) {
  ::clearenv();
  std::istringstream words(variables);
  for (std::string word; words >> word;) {
    const std::size_t equals = word.find('=');
    ::setenv(word.substr(0, equals).c_str(), word.substr(equals + 1).c_str(), 1);
  }
}

Launch detect(const std::string& variables) {
  set_environment(variables);
  return detail::detect_launcher().value_or(Launch{.launcher = "none"});
}

void in_a_child(const std::function<void()>& body) {
  run_processes(1, [&](int) { body(); });
}

TEST(Launcher, EachGivesRankSizeAndLocalRank) {
  const std::vector<std::array<std::string, 2>> rows = {
      {kSymmemRun, "symmem run 1 2 1"},
      {kTorchrun + "LOCAL_RANK=0", "torchrun 2 3 0"},
      {kOpenMpi + "OMPI_COMM_WORLD_LOCAL_RANK=1", "Open MPI 3 4 1"},
      // srun with --mpi=pmi2, and with pmix.
      {kPmi + kSlurm + "PMI_RANK=5 PMI_SIZE=6 SLURM_LOCALID=2", "PMI 5 6 2"},
      {kSlurm + "PMIX_RANK=5 PMIX_NAMESPACE=slurm.pmix.9.0", "Slurm 5 6 5"},
      // What enroot adds, with and without an address.
      {kSlurm + "RANK=5 WORLD_SIZE=6 LOCAL_RANK=1 MASTER_PORT=61009", "Slurm 5 6 1"},
      {kSlurm + kTorchrun + "RANK=5 WORLD_SIZE=6", "Slurm 5 6 5"},
      // An srun for each rank.
      {kSlurm + kTorchrun + "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1", "torchrun 2 3 2"},
      // A container has hidden the processes in between.
      {kSlurm + kOpenMpi, "Open MPI 3 4 3"},
      {kSlurm + kTorchrun + "TORCHELASTIC_RUN_ID=none", "torchrun 2 3 2"},
      {kSymmemRun + kTorchrun, "symmem run 1 2 1"},
      {kSymmemRun + "PMI_PORT=localhost:1 PMI_ID=1", "symmem run 1 2 1"},
      {"PMIX_RANK=0 OMPI_MCA_ess=singleton", "none 0 1 0"},
      {kPmi + "MPI_LOCALNRANKS=5 MPI_LOCALRANKID=3", "PMI 4 5 3"},
      {kSlurm + "SLURM_LOCALID=4", "Slurm 5 6 4"},
      {kSlurm + "WORLD_SIZE=6", "Slurm 5 6 5"},
      {"RANK=0 WORLD_SIZE=1", "torchrun 0 1 0"},
      {"", "none 0 1 0"},
      {"RANK= WORLD_SIZE=", "none 0 1 0"},
      // A batch script, and the shell of salloc.
      {"SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_JOB_ID=9", "none 0 1 0"},
      {kSlurm + "SLURM_STEP_ID=4294967290", "none 0 1 0"},
      {kSlurm + "SLURM_STEP_ID=-6", "none 0 1 0"}};
  in_a_child([&] {
    for (const auto& [variables, place] : rows) {
      const Launch it = detect(variables);
      EXPECT_EQ(concat(it.launcher, ' ', it.rank, ' ', it.size, ' ', it.local_rank), place)
          << variables;
      EXPECT_EQ(detail::launcher_local_rank(), it.local_rank) << variables;
    }
  });
}

TEST(Launcher, JobsAndRestartsDifferButTheirRanksDoNot) {
  const std::vector<std::array<std::string, 3>> rows = {
      {kSymmemRun, "SYMMEM_RANK=0", "SYMMEM_JOB=b"},
      {kTorchrun, "RANK=0", "MASTER_PORT=29501"},
      {kTorchrun, "TORCHELASTIC_RESTART_COUNT=0", "TORCHELASTIC_RESTART_COUNT=1"},
      {kOpenMpi, "OMPI_COMM_WORLD_RANK=0", "PMIX_NAMESPACE=8"},
      {kOpenMpi, "OMPI_COMM_WORLD_LOCAL_RANK=0", "OMPI_MCA_orte_precondition_transports=1-2"},
      {kPmi, "PMI_RANK=0", "PMI_JOBID=9"},
      {kSlurm, "SLURM_PROCID=0", "SLURM_JOB_ID=10"},
      {kSlurm, "SLURM_LOCALID=0", "SLURM_STEP_ID=1"},
      {kSlurm, "SLURM_RESTART_COUNT=0", "SLURM_RESTART_COUNT=1"}};
  in_a_child([&] {
    for (const auto& [base, same_job, other_job] : rows) {
      EXPECT_EQ(detect(base).job, detect(base + same_job).job) << same_job;
      EXPECT_NE(detect(base).job, detect(base + other_job).job) << other_job;
    }
  });
}

TEST(Launcher, BadVariablesAreNamed) {
  const std::vector<std::array<std::string, 2>> rows = {
      {kSymmemRun + "SYMMEM_JOB=", "SYMMEM_JOB"},
      {kSymmemRun + "SYMMEM_RANK=2", "SYMMEM_RANK"},
      {kSymmemRun + "SYMMEM_WORLD_SIZE=0", "SYMMEM_WORLD_SIZE"},
      {kSymmemRun + "SYMMEM_WORLD_SIZE=73", "1 to 72"},
      {kTorchrun + "RANK=-1", "RANK"},
      {kTorchrun + "MASTER_PORT=", "MASTER_PORT"},
      {kTorchrun + "LOCAL_RANK=first", "LOCAL_RANK"},
      {"RANK=0", "WORLD_SIZE"},
      {"OMPI_COMM_WORLD_SIZE=2", "OMPI_COMM_WORLD_RANK"},
      {kPmi + "PMI_SIZE=5x", "PMI_SIZE"},
      {"PMI_PORT=localhost:1 PMI_ID=0 MPI_LOCALNRANKS=1", "-pmi-port"},
      {"PMIX_RANK=0 PMIX_NAMESPACE=7", "PMIX_RANK"},
      {kSlurm + "SLURM_STEP_ID=", "SLURM_STEP_ID"},
      {kSlurm + "RANK=0 WORLD_SIZE=1", "RANK=0 WORLD_SIZE=1 and SLURM_PROCID=5"},
      {kSymmemRun + kOpenMpi, "SYMMEM_WORLD_SIZE=2 and OMPI_COMM_WORLD_RANK=3"},
      {kOpenMpi + kPmi, "OMPI_COMM_WORLD_SIZE=4 and PMI_RANK=4"},
      {kSlurm + "SLURM_STEP_ID=batch", "SLURM_STEP_ID"}};
  in_a_child([&] {
    for (const auto& [variables, mention] : rows) {
      set_environment(variables);
      EXPECT_TRUE(rejects([] { Team::from_environment({kBriefly}); }, {mention})) << variables;
    }
  });
}

TEST(Launcher, AJobOnSeveralHostsIsNotOneTeam) {
  const std::vector<std::array<std::string, 2>> rows = {{kTorchrun, "LOCAL_WORLD_SIZE=2"},
                                                        {kOpenMpi, "OMPI_COMM_WORLD_LOCAL_SIZE=2"},
                                                        {kPmi, "MPI_LOCALNRANKS=2"},
                                                        {kPmi, "SLURM_STEP_NUM_NODES=2"},
                                                        {kSlurm, "SLURM_STEP_NUM_NODES=2"}};
  in_a_child([&] {
    for (const auto& [base, setting] : rows) {
      set_environment(base + setting);
      EXPECT_TRUE(raises([] { Team::from_environment({kBriefly}); },
                         {.code = ErrorCode::unavailable, .mentions = {setting}}));
    }
  });
}

TEST(Launcher, AProcessAloneIsOneRank) {
  in_a_child([] {
    set_environment("");
    const auto team = Team::from_environment({kPatience});
    EXPECT_EQ(team->size(), 1);
    expect_working(*team);
  });
}

TEST(Launcher, RanksMeetUnderTheVariablesOfEach) {
  const std::string job = concat(::getpid());
  const std::vector<std::string> rows = {
      "WORLD_SIZE=3 MASTER_ADDR=localhost MASTER_PORT=" + job + " RANK=",
      "SLURM_STEP_NUM_TASKS=3 SLURM_STEP_ID=0 SLURM_JOB_ID=" + job + " SLURM_PROCID=",
      "PMI_SIZE=3 PMI_RANK="};
  run_processes(3, [&](int rank) {
    for (const std::string& variables : rows) {
      set_environment(concat(variables, rank));
      const auto team = Team::from_environment({kPatience});
      EXPECT_EQ(team->rank(), rank);
      expect_working(*team, variables);
    }
  });
}

/// Checks what three launched ranks print, and returns their job.
std::string job_printed_to(std::FILE* output) {
  std::set<std::string> lines;
  for (std::array<char, 512> line{}; std::fgets(line.data(), line.size(), output) != nullptr;) {
    lines.insert(line.data());
  }
  EXPECT_EQ(::pclose(output), 0);
  std::string job = lines.empty() ? "" : lines.begin()->substr(std::string("0 3 0 ").size());
  EXPECT_EQ(lines, (std::set{"0 3 0 " + job, "1 3 1 " + job, "2 3 2 " + job}));
  return job;
}

/// Runs two jobs at once; in the second a shell stands between the launcher and each rank.
void expect_separate_jobs(const std::string& mpirun, const std::string& flags) {
  if (std::system(("command -v " + mpirun + " > /dev/null").c_str()) != 0) {
    GTEST_SKIP() << mpirun << " is not installed";
  }
  if (is_emulated()) GTEST_SKIP() << mpirun << " cannot start an emulated program";
  const std::string launch = "timeout 40 " + mpirun + ' ' + flags + " -n 3 ";
  const std::string program = " '" SYMMEM_LAUNCHED_RANK "' < /dev/null";
  std::FILE* plain = ::popen((launch + program).c_str(), "r");
  std::FILE* wrapped = ::popen((launch + R"(sh -c '"$0"; exit $?')" + program).c_str(), "r");
  ASSERT_TRUE(plain != nullptr && wrapped != nullptr);
  EXPECT_NE(job_printed_to(plain), job_printed_to(wrapped));
}

TEST(Launcher, OpenMpiStartsRanksThatMeet) {
  expect_separate_jobs("mpirun.openmpi",
                       "--allow-run-as-root --oversubscribe --mca oob_tcp_if_include lo");
}

TEST(Launcher, MpichStartsRanksThatMeet) {
  expect_separate_jobs("mpirun.mpich", "-launcher fork -localhost 127.0.0.1");
}

}  // namespace
}  // namespace symmem::testing
