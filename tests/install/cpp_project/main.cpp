// A user's program, which sees only the installed headers and library.

#include <cstdio>

#include <symmem/device.hpp>
#include <symmem/symmem.hpp>

int main() {
  const auto group = symmem::Group::from_environment();
  const auto buffer = group.allocate<int>(1);
  const auto window = group.rendezvous(buffer);
  buffer[0] = group.rank() + 1;
  symmem::all_reduce(group, buffer, buffer);

  const int expected = group.size() * (group.size() + 1) / 2;
  if (buffer[0] != expected) {
    std::fprintf(stderr, "the sum is %d, not %d\n", buffer[0], expected);
    return 1;
  }

  // Catching by type works only if the library exports its exception.
  try {
    static_cast<void>(buffer.slice(1, 1));
  } catch (const symmem::Error&) {
    return 0;
  }
  std::fputs("a slice past the buffer's end was accepted\n", stderr);
  return 1;
}
