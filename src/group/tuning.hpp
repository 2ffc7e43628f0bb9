#pragma once

#include <string>

#include <symmem/types.hpp>

#include "backend/links.hpp"
#include "bootstrap/team.hpp"
#include "exec/executor.hpp"
#include "exec/tuning_table.hpp"

// How the ranks of one host come to the same thresholds. Calls across hosts use none, so hosts need
// not agree.
namespace symmem::detail {

/// What SYMMEM_TUNING named when a group formed; empty if it was unset.
struct Tuning {
  std::string path;
  TuningTable table;

  [[nodiscard]] Thresholds thresholds_for(Site site, const Geometry& geometry) const;
};

/// Collective. Compares whole tables, so that no smaller group can find a row to differ in.
Tuning agree_on_tuning(Step& step);
Site site_of(Device device, const GpuLinks& links);

}  // namespace symmem::detail
