// Forms a group.
//   symmem run -n 2 -- example_hello

#include <cstdio>
#include <exception>

#include <symmem/symmem.hpp>

int main() try {
  const auto group = symmem::Group::from_environment();
  std::printf("hello from rank %d of %d\n", group.rank(), group.size());
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
