#include "bootstrap/launch/launcher.hpp"

#include <cstdint>
#include <initializer_list>
#include <limits>
#include <utility>
#include <vector>

#include "bootstrap/launch/ancestry.hpp"
#include "bootstrap/launch/nesting.hpp"
#include "support/errors.hpp"
#include "support/text.hpp"

namespace symmem::detail {
namespace {

constexpr int kMaxCount = std::numeric_limits<int>::max();

bool is_set(const char* name) {
  return environment(name).has_value();
}

/// Reads one launcher's variables into a Launch.
class LaunchReader {
 public:
  LaunchReader(const char* launcher, const char* rank_name, const char* size_name) {
    launch_.launcher = launcher;
    launch_.size = static_cast<int>(parse_integer(require(size_name), size_name, 1, kMaxCount));
    launch_.rank =
        static_cast<int>(parse_integer(require(rank_name), rank_name, 0, launch_.size - 1));
    launch_.local_rank = launch_.rank;
  }

  [[nodiscard]] int size() const { return launch_.size; }

  [[nodiscard]] std::string require(const char* name) const {
    std::optional<std::string> value = environment(name);
    if (!value) {
      reject("some of the variables of ", launch_.launcher, " are set, but ", name,
             " is not; set it too, or unset the others to run as one rank");
    }
    return std::move(*value);
  }

  void read_local_rank(const char* name) {
    launch_.local_rank = number_in(name, 0).value_or(launch_.rank);
  }

  void read_local_size(const char* name) {
    const int ranks = number_in(name, 1).value_or(launch_.size);
    if (ranks < launch_.size) launch_.several_hosts = concat(name, '=', ranks);
  }

  void read_host_count(const char* name) {
    const int hosts = number_in(name, 1).value_or(1);
    if (hosts > 1) launch_.several_hosts = concat(name, '=', hosts);
  }

  Launch finish(std::initializer_list<std::string> job_parts) {
    launch_.job = launch_.launcher;
    for (const std::string& part : job_parts) launch_.job += ':' + part;
    return std::move(launch_);
  }

 private:
  Launch launch_;
};

Launch read_symmem_run() {
  LaunchReader reader(kOwnLauncher, "SYMMEM_RANK", "SYMMEM_WORLD_SIZE");
  return reader.finish({reader.require("SYMMEM_JOB")});
}

Launch read_torchrun() {
  LaunchReader reader("torchrun", "RANK", "WORLD_SIZE");
  reader.read_local_rank("LOCAL_RANK");
  reader.read_local_size("LOCAL_WORLD_SIZE");
  if (reader.size() == 1) return reader.finish({});  // Often set by hand, with no address.
  // Not TORCHELASTIC_RUN_ID, which is "none" for every job that does not choose one.
  return reader.finish({reader.require("MASTER_ADDR"), reader.require("MASTER_PORT"),
                        environment("TORCHELASTIC_RESTART_COUNT").value_or("0")});
}

Launch read_open_mpi() {
  LaunchReader reader("Open MPI", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE");
  reader.read_local_rank("OMPI_COMM_WORLD_LOCAL_RANK");
  reader.read_local_size("OMPI_COMM_WORLD_LOCAL_SIZE");
  // In version 4 only 16 bits of the namespace tell jobs apart, but each job has a random key.
  return reader.finish({reader.require("PMIX_NAMESPACE"),
                        environment("OMPI_MCA_orte_precondition_transports").value_or("")});
}

Launch read_pmi() {
  LaunchReader reader("PMI", "PMI_RANK", "PMI_SIZE");
  if (is_set("MPI_LOCALNRANKS")) {  // Hydra.
    reader.read_local_rank("MPI_LOCALRANKID");
    reader.read_local_size("MPI_LOCALNRANKS");
    return reader.finish({environment("PMI_JOBID").value_or(""), identify_pmi_job()});
  }
  // Such as srun --mpi=pmi2.
  reader.read_local_rank("SLURM_LOCALID");
  reader.read_host_count("SLURM_STEP_NUM_NODES");
  const std::optional<std::string> job = environment("PMI_JOBID");
  return reader.finish({job ? *job : identify_pmi_job()});
}

/// Only a talk with Hydra gives the size, and Hydra takes that for the start of MPI.
Launch read_pmi_port() {
  reject("PMI_PORT and PMI_ID are set, but do not give the number of ranks; start mpiexec without ",
         "-pmi-port, or set SYMMEM_RANK, SYMMEM_WORLD_SIZE and SYMMEM_JOB for each rank");
}

/// A batch script and salloc's shell also have a rank and a task count, but are single processes.
bool is_in_slurm_step() {
  // Slurm numbers such pseudo-steps down from 2^32, and may print the number as a signed one.
  constexpr std::int64_t kFirstPseudoStep = 0xfffffff0;
  const std::optional<std::string> text = environment("SLURM_STEP_ID");
  if (!text) return is_set("SLURM_STEP_NUM_TASKS");
  const std::int64_t step = parse_integer(*text, "SLURM_STEP_ID", std::numeric_limits<int>::min(),
                                          std::numeric_limits<std::uint32_t>::max());
  return step >= 0 && step < kFirstPseudoStep;
}

Launch read_slurm() {
  LaunchReader reader("Slurm", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS");
  reader.read_local_rank("SLURM_LOCALID");
  reader.read_host_count("SLURM_STEP_NUM_NODES");
  return reader.finish({reader.require("SLURM_JOB_ID"), reader.require("SLURM_STEP_ID"),
                        environment("SLURM_RESTART_COUNT").value_or("0")});
}

std::vector<Claim> find_claims() {
  using enum Claim::Source;
  std::vector<Claim> claims;
  if (is_set("SYMMEM_RANK") || is_set("SYMMEM_WORLD_SIZE") || is_set("SYMMEM_JOB")) {
    claims.push_back({symmem, "SYMMEM_RANK", "SYMMEM_WORLD_SIZE", "SYMMEM_JOB", read_symmem_run});
  }
  if (is_set("RANK") && is_set("WORLD_SIZE")) {
    constexpr const char* kMark = "TORCHELASTIC_RUN_ID";
    claims.push_back(
        {is_set(kMark) ? torchrun : script, "RANK", "WORLD_SIZE", kMark, read_torchrun});
  }
  if (is_set("OMPI_COMM_WORLD_RANK") || is_set("OMPI_COMM_WORLD_SIZE")) {
    claims.push_back(
        {mpi, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "PMIX_NAMESPACE", read_open_mpi});
  }
  if (is_set("PMI_RANK") || is_set("PMI_SIZE")) {
    claims.push_back({mpi, "PMI_RANK", "PMI_SIZE", "PMI_FD", read_pmi});
  }
  if (is_in_slurm_step()) {
    claims.push_back({slurm, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_ID", read_slurm});
  }
  if (is_set("PMI_PORT") && is_set("PMI_ID")) {
    claims.push_back({mpi, "PMI_ID", nullptr, "PMI_PORT", read_pmi_port});
  }
  return claims;
}

}  // namespace

std::optional<Launch> detect_launcher() {
  if (const std::vector<Claim> claims = find_claims(); !claims.empty()) {
    return choose_innermost(claims);
  }
  // Scripts for the other launchers often export one of the two; only without any is that a fault.
  if (is_set("RANK") || is_set("WORLD_SIZE")) return read_torchrun();
  // Open MPI sets it too in a process that starts MPI alone.
  if (is_set("PMIX_RANK") && environment("OMPI_MCA_ess") != "singleton") {
    reject("PMIX_RANK is set, but PMIx does not give the number of ranks; set SYMMEM_RANK, ",
           "SYMMEM_WORLD_SIZE and SYMMEM_JOB for each rank, or unset it to run as one rank");
  }
  return std::nullopt;
}

int launcher_local_rank() {
  return detect_launcher().value_or(Launch{}).local_rank;
}

}  // namespace symmem::detail
