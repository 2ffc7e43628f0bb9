#pragma once

#include <algorithm>
#include <cstddef>
#include <exception>
#include <functional>
#include <initializer_list>
#include <iostream>
#include <map>
#include <sstream>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <symmem/error.hpp>

#include "cli/status.hpp"
#include "support/errors.hpp"
#include "support/text.hpp"

// What the small benchmark programs share: flags that each take a value, and the command's
// statuses.
namespace symmem::bench {

struct Flags {
  std::vector<std::string> arguments = {};
  std::map<std::string, std::string> values = {};

  [[nodiscard]] std::string get(const std::string& name, const std::string& fallback) const {
    return values.contains(name) ? values.at(name) : fallback;
  }

  /// A value's items, which commas separate.
  [[nodiscard]] std::vector<std::string> list(const std::string& name,
                                              const std::string& fallback) const {
    std::vector<std::string> items;
    std::istringstream text(get(name, fallback) + ',');
    for (std::string item; std::getline(text, item, ',');) items.push_back(item);
    return items;
  }

  [[nodiscard]] std::vector<int> counts(const std::string& name, const std::string& fallback,
                                        int most) const {
    std::vector<int> numbers;
    for (const std::string& item : list(name, fallback)) {
      numbers.push_back(static_cast<int>(detail::parse_integer(item, name, 1, most)));
    }
    return numbers;
  }
};

inline int run_program(std::vector<std::string> arguments,
                       std::initializer_list<std::string_view> names, std::string_view usage,
                       const std::function<int(const Flags&)>& body) {
  try {
    Flags flags = {.arguments = std::move(arguments)};
    for (std::size_t at = 0; at < flags.arguments.size(); at += 2) {
      const std::string& name = flags.arguments[at];
      if (name == "--help") {
        std::cout << "Usage: " << usage << '\n';
        return cli::kSuccess;
      }
      if (std::ranges::count(names, name) == 0 || at + 1 == flags.arguments.size()) {
        detail::reject("'", name, "' is not a flag with a value; use ", usage);
      }
      flags.values[name] = flags.arguments[at + 1];
    }
    return body(flags);
  } catch (const Error& error) {
    cli::say(error.what());
    return error.code() == ErrorCode::invalid_argument ? cli::kMisuse : cli::kFailure;
  } catch (const std::exception& error) {
    cli::say(error.what());
    return cli::kFailure;
  }
}

}  // namespace symmem::bench
