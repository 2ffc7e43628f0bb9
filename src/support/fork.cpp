#include "support/fork.hpp"

#include <pthread.h>

namespace symmem::detail {

constinit std::atomic<std::uint32_t> fork_depth = 0;

namespace {

[[gnu::constructor]] void count_forks() {
  ::pthread_atfork(nullptr, nullptr, [] { ++fork_depth; });
}

}  // namespace
}  // namespace symmem::detail
