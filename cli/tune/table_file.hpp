#pragma once

#include <string>

#include "exec/thresholds.hpp"

namespace symmem::cli {

/// Throws invalid_argument if save_row() would refuse the path: for anything there but an empty
/// file or a table that this release reads, and for a place that cannot be written.
void check_can_save(const std::string& path);

/// Creates the table, or replaces or adds one row. Readers see the old file or the new, and
/// commands that save at the same time keep each other's rows.
void save_row(const std::string& path, detail::Site site, int ranks,
              const detail::Thresholds& thresholds);

}  // namespace symmem::cli
