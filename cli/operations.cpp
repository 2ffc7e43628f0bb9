#include "operations.hpp"

#include "support/ascii.hpp"
#include "support/errors.hpp"

namespace symmem::cli {
namespace {

constexpr Operation kOperations[] = {
    {
        .name = "all_reduce",
        .call = [](const Group& group, const Operands& with) -> std::optional<Algorithm> {
          return all_reduce(group, with.input, with.output, with.reduce_op, with.options);
        },
        .bus_factor = [](int ranks) { return 2.0 * (ranks - 1) / ranks; },
        .origin = [](int /*rank*/, int /*part*/) { return Origin{.rank = std::nullopt}; },
    },
    {
        .name = "barrier",
        .call = [](const Group& group, const Operands& with) -> std::optional<Algorithm> {
          barrier(group, with.options);
          return std::nullopt;
        },
        .bus_factor = [](int /*ranks*/) { return 0.0; },
    },
};

std::string fold(std::string_view name) {
  std::string key = detail::to_lower(detail::trim(name));
  std::erase_if(key, [](char letter) { return letter == '_' || letter == '-' || letter == ' '; });
  return key;
}

}  // namespace

const Operation& find_operation(std::string_view name) {
  if (name.empty()) detail::reject("bench needs an operation; choose from ", operation_names());
  for (const Operation& operation : kOperations) {
    if (fold(operation.name) == fold(name)) return operation;
  }
  detail::reject("'", name, "' is not an operation; choose from ", operation_names());
}

std::string operation_names() {
  std::string names;
  for (const Operation& operation : kOperations) {
    if (!names.empty()) names += ", ";
    names += operation.name;
  }
  return names;
}

}  // namespace symmem::cli
