#pragma once

#include <string>

namespace symmem::detail {

/// Identifies a job whose PMI launcher gives it no id, as MPICH's Hydra does: by the process id and
/// start time of the launcher, which is an ancestor of every rank but not always its parent.
std::string identify_pmi_job();

}  // namespace symmem::detail
