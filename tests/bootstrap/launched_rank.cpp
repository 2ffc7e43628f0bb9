// For a real launcher to start. Forms a team, and prints its place in it, or the error.

#include <chrono>
#include <iostream>

#include "bootstrap/launch/launcher.hpp"
#include "bootstrap/team.hpp"
#include "support/errors.hpp"

int main() try {
  using namespace symmem::detail;
  const auto team = Team::from_environment({.timeout = std::chrono::seconds(20)});
  const Launch launch = detect_launcher().value_or(Launch{});
  std::cout << concat(team->rank(), ' ', team->size(), ' ', launch.local_rank, ' ', launch.job,
                      '\n');
} catch (const symmem::Error& error) {
  std::cout << symmem::detail::concat("refused: ", error.what(), '\n');
}
