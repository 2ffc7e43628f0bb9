#include "traffic/links.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

#include "bootstrap/yielder.hpp"
#include "fakes/control.hpp"
#include "simulator/plain_accesses.hpp"
#include "support/rounding.hpp"

namespace symmem::traffic {

void Links::reset(int ranks) {
  ports_.assign(ranks, {});
  granules_.fill({});
  now_ = last_answer_ = 0;
}

void Links::switch_to(int rank, int* answered) {
  rank_ = rank;
  answered_ = answered;
}

inline int Links::owner_of(const void* at) {
  const std::uintptr_t number = reinterpret_cast<std::uintptr_t>(at) / (2 * detail::kMiB);
  Granule& granule = granules_[number % granules_.size()];
  if (granule.number != number) [[unlikely]]
    granule = {number, fake::device_holding(at)};
  return granule.owner < 0 ? rank_ : granule.owner;
}

void Links::carry(int from, int to, std::size_t bytes) {
  ports_[from].bytes_out += bytes;
  ports_[to].bytes_in += bytes;
}

void Links::note_read(const void* at, std::size_t bytes) {
  const int owner = owner_of(at);
  if (owner == rank_ || bytes == 0) return;
  carry(owner, rank_, bytes);
  *answered_ = last_answer_ = now_ + 2;
}

void Links::note_write(const void* at, std::size_t bytes) {
  const int owner = owner_of(at);
  if (owner != rank_) carry(rank_, owner, bytes);
}

void Links::await_answers() const {
  for (const int answered = *answered_; now_ < answered;) detail::rest_or_yield(0);
}

void Links::load(const void* from, void* to, std::size_t bytes) {
  await_answers();
  note_read(from, bytes);
  await_answers();
  std::memcpy(to, from, bytes);
}

void Links::store(const void* from, void* to, std::size_t bytes) {
  await_answers();
  note_write(to, bytes);
  if (owner_of(to) == rank_) {
    std::memcpy(to, from, bytes);
    note_news();
  } else {
    std::memcpy(in_flight_.emplace_back(Store{to, bytes, {}}).data.data(), from, bytes);
  }
}

void Links::note_update(const void* at, std::size_t bytes) {
  await_answers();
  note_write(at, bytes);
  note_read(at, bytes);
  await_answers();
  note_news();
}

bool Links::take_news() {
  return std::exchange(has_news_, false);
}

bool Links::pass_time() {
  const bool was_busy = !in_flight_.empty() || now_ < last_answer_;
  for (const Store& store : in_flight_) std::memcpy(store.to, store.data.data(), store.bytes);
  in_flight_.clear();
  ++now_;
  return was_busy;
}

std::size_t Links::busiest_link_bytes() const {
  std::size_t most = 0;
  for (const Port& port : ports_) most = std::max({most, port.bytes_in, port.bytes_out});
  return most;
}

}  // namespace symmem::traffic

[[gnu::flatten]] void symmem::sim::note_plain_read(const void* at, std::size_t bytes) {
  traffic::links.note_read(at, bytes);
}

[[gnu::flatten]] void symmem::sim::note_plain_write(const void* at, std::size_t bytes) {
  traffic::links.note_write(at, bytes);
}
