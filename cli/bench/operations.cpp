#include "cli/bench/operations.hpp"

#include "support/ascii.hpp"
#include "support/errors.hpp"

namespace symmem::cli {
namespace {

using Ran = std::optional<Algorithm>;

double whole(int /*ranks*/) {
  return 1;
}
double all_but_own_part(int ranks) {
  return (ranks - 1.0) / ranks;
}

Origin reduction(int /*rank*/, int /*ranks*/, int /*part*/) {
  return {.rank = std::nullopt};
}
Origin rank_of_the_part(int /*rank*/, int /*ranks*/, int part) {
  return {.rank = part};
}

int previous_of(int rank, int ranks) {
  return (rank + ranks - 1) % ranks;
}

constexpr Operation kOperations[] = {
    {
        .name = "all_reduce",
        .call = [](const Group& group, const Operands& with) -> Ran {
          return all_reduce(group, with.input, with.output, with.reduce_op, with.options);
        },
        .bus_factor = [](int ranks) { return 2 * all_but_own_part(ranks); },
        .origin = reduction,
    },
    {
        .name = "all_gather",
        .call = [](const Group& group, const Operands& with) -> Ran {
          return all_gather(group, with.input, with.output, with.options);
        },
        .bus_factor = all_but_own_part,
        .output = Parts::one_per_rank,
        .origin = rank_of_the_part,
    },
    {
        .name = "reduce_scatter",
        .call = [](const Group& group, const Operands& with) -> Ran {
          return reduce_scatter(group, with.input, with.output, with.reduce_op, with.options);
        },
        .bus_factor = all_but_own_part,
        .input = Parts::one_per_rank,
        .origin =
            [](int rank, int, int) {
              return Origin{std::nullopt, rank};
            },
    },
    {
        .name = "broadcast",
        .call = [](const Group& group, const Operands& with) -> Ran {
          return broadcast(group, with.output, kRootRank, with.options);
        },
        .bus_factor = whole,
        .root = Root::sends,
        .origin = [](int, int, int) { return Origin{kRootRank}; },
    },
    {
        .name = "reduce",
        .call = [](const Group& group, const Operands& with) -> Ran {
          return reduce(group, with.input, with.output, kRootRank, with.reduce_op, with.options);
        },
        .bus_factor = whole,
        .root = Root::receives,
        .origin = reduction,
    },
    {
        .name = "gather",
        .call = [](const Group& group, const Operands& with) -> Ran {
          return gather(group, with.input, with.output, kRootRank, with.options);
        },
        .bus_factor = all_but_own_part,
        .output = Parts::one_per_rank,
        .root = Root::receives,
        .origin = rank_of_the_part,
    },
    {
        .name = "scatter",
        .call = [](const Group& group, const Operands& with) -> Ran {
          return scatter(group, with.input, with.output, kRootRank, with.options);
        },
        .bus_factor = all_but_own_part,
        .input = Parts::one_per_rank,
        .root = Root::sends,
        .origin =
            [](int rank, int, int) {
              return Origin{kRootRank, rank};
            },
    },
    {
        .name = "all_to_all",
        .call = [](const Group& group, const Operands& with) -> Ran {
          return all_to_all(group, with.input, with.output, with.options);
        },
        .bus_factor = all_but_own_part,
        .input = Parts::one_per_rank,
        .output = Parts::one_per_rank,
        .origin =
            [](int rank, int, int part) {
              return Origin{part, rank};
            },
    },
    {
        .name = "send_receive",
        .call = [](const Group& group, const Operands& with) -> Ran {
          send_receive(group, with.input, (group.rank() + 1) % group.size(), with.output,
                       previous_of(group.rank(), group.size()), with.options);
          return std::nullopt;
        },
        .bus_factor = whole,
        .origin = [](int rank, int ranks, int) { return Origin{previous_of(rank, ranks)}; },
    },
    {
        .name = "barrier",
        .call = [](const Group& group, const Operands& with) -> Ran {
          return barrier(group, with.options);
        },
        .bus_factor = [](int /*ranks*/) { return 0.0; },
    },
};

}  // namespace

const Operation& find_operation(std::string_view name) {
  if (name.empty()) detail::reject("bench needs an operation; choose from ", operation_names());
  for (const Operation& operation : kOperations) {
    if (detail::fold_name(operation.name) == detail::fold_name(name)) return operation;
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
