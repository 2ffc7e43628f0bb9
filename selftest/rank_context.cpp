#include "selftest/rank_context.hpp"

#include <algorithm>

namespace symmem::selftest {

std::vector<int> team_of(const Group& group) {
  std::vector<int> team;
  for (int rank = 0; rank < group.size(); ++rank) {
    if (group.hosts()[rank] == group.hosts()[group.rank()]) team.push_back(rank);
  }
  return team;
}

int neighbour(const Group& group, int distance) {
  const std::vector<int> team = team_of(group);
  const std::ptrdiff_t place = std::ranges::find(team, group.rank()) - team.begin();
  return team[(place + distance % std::ssize(team) + std::ssize(team)) % std::ssize(team)];
}

RankContext::RankContext(const Group& group)
    : group_(group),
      runtime_(detail::Runtime::of(group.device())),
      token_pool_(PoolOptions{.device = group.device(), .backend = group.backend()}),
      stream_(runtime_.make_stream()) {}

RankContext::~RankContext() {
  try {
    runtime_.synchronize(stream());
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a GPU that has failed runs nothing.
  }
}

std::span<std::byte> RankContext::allocate(std::size_t bytes) {
  return {allocations_.emplace_back(runtime_.allocate(bytes)).get(), bytes};
}

void RankContext::copy_now(const void* source, void* destination, std::size_t bytes) const {
  // A pageable copy holds staging memory that other threads need; it must not wait for a kernel.
  runtime_.synchronize(stream());
  runtime_.copy(source, destination, bytes, stream());
  runtime_.synchronize(stream());
}

std::vector<std::byte> RankContext::download(const void* source, std::size_t bytes) const {
  std::vector<std::byte> result(bytes);
  copy_now(source, result.data(), bytes);
  return result;
}

void RankContext::meet_on_host() {
  // Only a buffer's first rendezvous is collective, so each meeting takes a new one.
  tokens_.push_back(token_pool_.allocate<std::byte>(1));
  group_.rendezvous(tokens_.back(), options());
}

Graph RankContext::capture(const std::function<void()>& enqueue) {
  return graphs_.emplace_back(runtime_.capture(stream(), enqueue));
}

}  // namespace symmem::selftest
