#include "support/system.hpp"

#include <fstream>
#include <iomanip>
#include <random>
#include <sstream>

#include "support/errors.hpp"

namespace symmem::detail {

std::string random_id() {
  std::random_device source;
  std::string id;
  for (int word = 0; word < 4; ++word) {
    id += concat(std::hex, std::setfill('0'), std::setw(8), source());
  }
  return id;
}

std::optional<Process> find_process(pid_t id) {
  std::ifstream file(concat("/proc/", id, "/stat"));
  std::string text;
  if (!std::getline(file, text, '\0')) return std::nullopt;

  // As numbered in proc(5). Field 2, the command in parentheses, may hold any character.
  constexpr int kParentField = 4;
  constexpr int kStartTimeField = 22;
  std::istringstream fields(text.substr(text.rfind(')') + 1));
  Process process{.id = id};
  char state = 0;
  fields >> state >> process.parent;
  process.is_zombie = state == 'Z';
  std::string skipped;
  for (int field = kParentField + 1; field < kStartTimeField; ++field) fields >> skipped;
  if (!(fields >> process.start_time)) return std::nullopt;
  return process;
}

}  // namespace symmem::detail
