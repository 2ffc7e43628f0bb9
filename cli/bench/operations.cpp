#include "cli/bench/operations.hpp"

#include <algorithm>
#include <iterator>

#include "support/ascii.hpp"
#include "support/errors.hpp"

namespace symmem::cli {

const Operations& all_operations() {
  static const Operations all = [] {
    Operations rows;
#define SYMMEM_FAMILY(family, ...) benchmarks_of_##family,
    for (const auto family : {SYMMEM_OPERATIONS(SYMMEM_FAMILY)}) {
      if (family != nullptr) std::ranges::copy(family(), std::back_inserter(rows));
    }
#undef SYMMEM_FAMILY
    return rows;
  }();
  return all;
}

const Operation& find_operation(std::string_view name) {
  if (name.empty()) detail::reject("bench needs an operation; choose from ", operation_names());
  for (const Operation& operation : all_operations()) {
    if (detail::fold_name(operation.name) == detail::fold_name(name)) return operation;
  }
  detail::reject("'", name, "' is not an operation; choose from ", operation_names());
}

std::string operation_names() {
  std::string names;
  for (const Operation& operation : all_operations()) {
    if (!names.empty()) names += ", ";
    names += operation.name;
  }
  return names;
}

}  // namespace symmem::cli
