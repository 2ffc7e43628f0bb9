#include "bootstrap/launch/nesting.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <map>
#include <optional>
#include <string>
#include <utility>

#include "bootstrap/launch/ancestry.hpp"
#include "support/ascii.hpp"
#include "support/errors.hpp"
#include "support/text.hpp"

namespace symmem::detail {
namespace {

using Claims = std::vector<Claim>;
using Source = Claim::Source;

std::string value_of(const char* name) {
  return std::string(trim(name != nullptr ? environment(name).value_or("") : ""));
}

bool is_alone(const Claim& claim) {
  return value_of(claim.size_name) == "1";
}

/// Such a launcher starts any command, on any host, and hands on its own environment.
bool is_general(const Claim& claim) {
  return claim.source == Source::mpi || claim.source == Source::slurm;
}

bool may_be_set_by_hand(const Claim& claim) {
  return claim.source == Source::symmem || claim.source == Source::script;
}

bool have_one_size(const Claim& one, const Claim& other) {
  return one.size_name == nullptr || other.size_name == nullptr ||
         value_of(one.size_name) == value_of(other.size_name);
}

bool agree(const Claim& one, const Claim& other) {
  return value_of(one.rank_name) == value_of(other.rank_name) && have_one_size(one, other);
}

std::optional<Launch> try_to_read(const Claim& claim) {
  try {
    return claim.read();
  } catch (const Error&) {
    return std::nullopt;
  }
}

bool is_among(const Claim& claim, const std::map<std::string, std::string>& variables) {
  return std::ranges::all_of(
      std::array{claim.rank_name, claim.size_name, claim.job_name}, [&](const char* name) {
        if (name == nullptr) return true;
        const auto found = variables.find(name);
        return trim(found != variables.end() ? found->second : "") == value_of(name);
      });
}

/// A claim that a process was started with lies outside those that it was started without.
Claims drop_outer(Claims claims, const std::vector<Process>& lineage) {
  for (const Process& process : lineage) {
    const auto variables = initial_environment(process.id);
    const auto had = [&](const Claim& claim) { return is_among(claim, variables); };
    if (!std::ranges::all_of(claims, had)) std::erase_if(claims, had);
  }
  return claims;
}

bool came_with_slurm_task(const Claim& claim, const std::vector<Process>& lineage) {
  return std::ranges::any_of(lineage, [&](const Process& process) {
    return concat(process.id) == value_of("SLURM_TASK_PID") &&
           is_among(claim, initial_environment(process.id));
  });
}

/// For two claims that no process shows apart.
bool gives_way(const Claim& claim, const Claim& other, const std::vector<Process>& lineage) {
  if (is_alone(other)) return false;
  // As in `RANK=1 WORLD_SIZE=2 srun -n 1`, which only places a process.
  if (is_general(claim) && is_alone(claim)) return true;
  // A container hides the launcher that the task has run.
  if (claim.source == Source::slurm && !may_be_set_by_hand(other)) {
    return !came_with_slurm_task(other, lineage);
  }
  return claim.source == Source::script && other.source == Source::symmem;
}

/// A script's WORLD_SIZE=1 is often a mere default, and variables set by hand may mean to join what
/// a general launcher starts one by one.
bool would_run_alone_in_doubt(const Claim& chosen, const Claim& other) {
  if (!is_alone(chosen) || is_alone(other)) return false;
  return chosen.source == Source::script || (is_general(chosen) && may_be_set_by_hand(other));
}

[[noreturn]] void raise_conflict_of(const Claim& one, const Claim& other) {
  const auto describe = [](const Claim& claim) {
    std::string text = concat(claim.rank_name, '=', value_of(claim.rank_name));
    if (claim.size_name == nullptr) return text;
    return concat(text, ' ', claim.size_name, '=', value_of(claim.size_name));
  };
  const bool some_may_agree = is_general(one) != is_general(other) && have_one_size(one, other);
  throw LaunchConflict(
      concat("the environment has both ", describe(one), " and ", describe(other),
             ", and nothing shows which is this process's place; unset the variables that are not"),
      some_may_agree ? try_to_read(is_general(one) ? one : other) : std::nullopt);
}

}  // namespace

Launch choose_innermost(const Claims& claims) {
  if (claims.size() == 1) return claims.front().read();
  const std::vector<Process> lineage = find_lineage(::getpid());
  const Claims tied = drop_outer(claims, lineage);
  Claims inner = tied;
  std::erase_if(inner, [&](const Claim& claim) {
    return std::ranges::any_of(tied, [&](const Claim& other) {
      return other.read != claim.read && gives_way(claim, other, lineage);
    });
  });
  const Claim& chosen = inner.front();
  for (const Claim& other : inner) {
    if (!agree(chosen, other)) raise_conflict_of(chosen, other);
  }
  for (const Claim& other : claims) {
    if (would_run_alone_in_doubt(chosen, other)) raise_conflict_of(chosen, other);
  }

  // Wrappers and enroot copy a general launcher's numbers. The original tells jobs apart better,
  // and can join hosts.
  for (const Claim& original : claims) {
    if (!may_be_set_by_hand(chosen) || !is_general(original) || !agree(chosen, original)) continue;
    std::optional<Launch> launch = try_to_read(original);
    if (!launch) continue;
    if (inner.size() == 1 && launch->several_hosts.empty() && try_to_read(chosen)) break;
    if (chosen.source == Source::script) {
      launch->local_rank = number_in("LOCAL_RANK", 0).value_or(launch->local_rank);
    }
    return std::move(*launch);
  }
  return chosen.read();
}

}  // namespace symmem::detail
