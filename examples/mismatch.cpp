// Ranks that disagree about a collective get an error, and carry on in a new group.
//   symmem run -n 2 -- example_mismatch

#include <cstdio>
#include <exception>
#include <vector>

#include <symmem/symmem.hpp>

int main() try {
  auto group = symmem::Group::from_environment();
  std::vector<float> values(4 + group.rank(), 1.0F);  // The bug: the counts differ.
  try {
    symmem::all_reduce(group, values, values);
  } catch (const symmem::Error& error) {
    if (group.rank() == 0) std::puts(error.what());
    group = group.shrink();
  }

  values.resize(4);
  symmem::all_reduce(group, values, values);
  std::printf("rank %d has %g\n", group.rank(), values[0]);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
