#pragma once

#include "cli/ranks.hpp"
#include "cli/reports.hpp"
#include "cli/requests.hpp"

// Each prints one JSON object on one line of stdout. Scripts rely on the keys.
namespace symmem::cli {

void print_json(const Inventory& inventory);
void print_json(const Placement& placement, const CheckReport& report);
void print_json(const Placement& placement, const BenchRequest& request,
                const Measurement& measurement);

}  // namespace symmem::cli
