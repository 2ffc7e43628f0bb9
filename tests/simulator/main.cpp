#include <cstdint>
#include <iostream>
#include <limits>

#include <symmem/error.hpp>

#include "exec/program.hpp"
#include "simulator/job.hpp"
#include "simulator/planted.hpp"
#include "support/text.hpp"

namespace symmem::sim {
namespace {

enum ExitStatus : std::uint8_t { passed, schedule_failed, bad_usage, not_covered };

/// So many schedules are sure to run every protocol.
constexpr std::uint64_t kEnoughToCover = 1000;

ExitStatus check_coverage(const Tally& tally) {
  for (const detail::Module& family : detail::all_modules()) {
    for (const detail::Protocol* protocol : family.protocols) {
      // These meet no peer.
      const bool is_local = protocol->name == "fold_arrays" || protocol->name == "convert_array" ||
                            protocol->name == "norm_of_sums";
      if (is_local || tally.launches.at(protocol->index) != 0) continue;
      std::cout << protocol->name << " never ran; give it a step in tests/simulator/families\n";
      return not_covered;
    }
  }
  return passed;
}

ExitStatus simulate(std::uint64_t first, std::uint64_t count) {
  Tally tally;
  for (std::uint64_t seed = first; seed < first + count; ++seed) {
    if (const std::optional<std::string> fault = run_schedule(seed, tally)) {
      std::cout << "seed " << seed << ": " << *fault << "\nreplay it with: simulator " << seed
                << " 1";
      if (planted_fault >= 0) std::cout << ' ' << planted_fault;
      std::cout << '\n';
      return schedule_failed;
    }
  }
  std::cout << count << " schedules passed: " << tally.on_gpu << " on the GPU's machine, "
            << tally.near_wrap << " near a wrap, " << tally.kills << " with a rank killed; "
            << tally.exact_operations << " operations exact, " << tally.failed_operations
            << " failed with a cause\n";
  if (planted_fault >= 0 && !has_reached_fault) return not_covered;
  return count < kEnoughToCover ? passed : check_coverage(tally);
}

}  // namespace
}  // namespace symmem::sim

int main(int count, char** arguments) {
  using namespace symmem;
  if (count != 3 && count != 4) {
    std::cerr << "usage: simulator FIRST_SEED SCHEDULES [PLANTED_FAULT]\n";
    return sim::bad_usage;
  }
  const auto number = [&](int index, const char* name, std::int64_t least) {
    return detail::parse_integer(arguments[index], name, least, std::numeric_limits<int>::max());
  };
  try {
    if (count == 4) sim::planted_fault = static_cast<int>(number(3, "PLANTED_FAULT", 0));
    return sim::simulate(number(1, "FIRST_SEED", 0), number(2, "SCHEDULES", 1));
  } catch (const Error& error) {
    std::cerr << "simulator: " << error.what() << '\n';
    return sim::bad_usage;
  }
}
