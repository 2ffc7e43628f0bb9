#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "backend/backend.hpp"

namespace symmem::detail {

struct BackendChoice {
  const BackendEntry* entry;
  /// For people.
  std::string reason;
};

/// The backend for `device` that the argument names, else the variables, else the best one here.
/// Throws if a named one is missing or belongs to the other kind of device.
BackendChoice choose_backend(Backend wanted, Device device);

/// Collective. The backends that a group may use, best first: one alone if any rank names it.
std::vector<BackendChoice> agree_on_candidates(Step& step, Backend wanted, Device device);

/// Collective. Runs `set_up` as a step for each candidate in turn, until one works on all ranks.
/// The reason that it is given tells why the earlier ones did not.
void set_up_first_that_works(Team& team, std::string_view name, const StepOptions& options,
                             const std::vector<BackendChoice>& candidates,
                             const std::function<void(Step&, const BackendChoice&)>& set_up);

}  // namespace symmem::detail
