#pragma once

#include "cli/requests.hpp"

namespace symmem::cli {

/// Runs `request.part`, which prints lines of JSON, and returns its exit status.
///
///   links   A write each way between all GPUs; then, if all arrived, whether there is multicast.
///   sweep   The link's peak, then each main operation at each size, as `bench` prints them.
///   nccl    The same operations of NCCL.
int measure_part(const ReportRequest& request);

}  // namespace symmem::cli
