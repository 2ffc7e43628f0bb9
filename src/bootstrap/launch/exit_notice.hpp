#pragma once

#include <string_view>

#include <symmem/export.hpp>

#include "support/unique_fd.hpp"

// A rank that ends before it has met any other leaves no trace, so only its launcher can tell them.
namespace symmem::detail {

/// For a launcher that sets SYMMEM_JOB to `job`. The news stands while the descriptor is open.
[[nodiscard]] SYMMEM_API UniqueFd announce_end(std::string_view job, int rank);

/// `job` is a Launch's.
[[nodiscard]] bool has_ended(std::string_view job, int rank);

}  // namespace symmem::detail
