#pragma once

#include "cli/requests.hpp"

// Each returns the exit status, or throws.
namespace symmem::cli {

int execute(const InfoRequest& request);
int execute(const CheckRequest& request);
int execute(const BenchRequest& request);
int execute(const TuneRequest& request);
int execute(const ReportRequest& request);

}  // namespace symmem::cli
