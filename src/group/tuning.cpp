#include "group/tuning.hpp"

#include <algorithm>
#include <cstdint>
#include <ios>

#include "bootstrap/agreement.hpp"
#include "group/failure/fault_text.hpp"
#include "support/digest.hpp"
#include "support/text.hpp"
#include "support/wire.hpp"

namespace symmem::detail {
namespace {

/// The same for tables that differ only in their paths, comments, spellings or order.
std::string summary_of(const TuningTable& table) {
  const std::size_t count = table.rows().size();
  if (count == 0) return "no rows";
  std::uint64_t digest = 1;
  for (const TuningTable::Row& row : table.rows()) {
    digest = digest_of(digest, row.site, row.ranks);
    for (const TuningColumn& column : kTuningColumns) {
      digest = digest_of(digest, row.thresholds.*column.threshold);
    }
  }
  return concat(count, count == 1 ? " row" : " rows", " with checksum ", std::hex, digest);
}

}  // namespace

Thresholds Tuning::thresholds_for(Site site, const Geometry& geometry) const {
  const int ranks = geometry.world_size;
  const Thresholds* tuned = table.find(site, ranks);
  // Release 0.1 wrote its rows for PCIe as that kind.
  if (tuned == nullptr && site == Site::pcie) tuned = table.find(Site::separate_gpus, ranks);
  if (tuned != nullptr) return *tuned;
  return geometry.has_too_few_cores ? on_too_few_cores(ranks) : built_in_thresholds(site, ranks);
}

Tuning agree_on_tuning(Step& step) {
  Tuning tuning;
  if (const std::optional<std::string> path = environment(kTuningVariable)) {
    tuning = {*path, naming_errors(kTuningVariable, [&] { return TuningTable::read(*path); })};
  }
  require_agreement(
      step, "the tuning table", summary_of(tuning.table),
      concat("let ", kTuningVariable, " name the same table on every rank, or on none"));
  return tuning;
}

Site site_of(Device device, const GpuLinks& links) {
  if (!device.is_cuda()) return Site::host;
  const auto count = [&](LinkKind kind) {
    return std::ranges::count(links.all(), kind, &GpuLink::kind);
  };
  // Each rank has such a link to itself.
  if (count(LinkKind::same_gpu) > links.size()) return Site::shared_gpu;
  return count(LinkKind::pcie) != 0 ? Site::pcie : Site::separate_gpus;
}

}  // namespace symmem::detail
