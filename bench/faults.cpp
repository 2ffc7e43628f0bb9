// symmem's ranks for compare_faults.py. Usage: bench_faults FAULT

#include "faults.hpp"

#include <symmem/symmem.hpp>

int main(int argc, char** argv) {
  const auto group = symmem::Group::from_environment();
  symmem::bench::play_fault(argc > 1 ? argv[1] : "none", group.rank(), group.size(),
                            [&](auto& values) { symmem::all_reduce(group, values, values); });
}
