#include "simulator/memory.hpp"

#include <cstring>
#include <limits>

namespace symmem::sim {

void Memory::reset(bool on_gpu, int stale_percent) {
  on_gpu_ = on_gpu;
  stale_percent_ = stale_percent;
  threads_ = {};
  for (int thread = 0; thread < kMostThreads; ++thread) advance(thread);
  abandoned_at_ = {};
  has_any_failed_ = false;
  for (const std::uint32_t line : touched_) line_numbers_[line] = 0;
  touched_.clear();
  // References to cells must outlive the touching of other lines.
  lines_.reserve(line_numbers_.size() + 1);
  lines_.resize(1);
  stores_.resize(1);
  sightings_.resize(1);
  views_.resize(1);
}

Memory::Stamp Memory::now(Name name) {
  const int thread = scheduler.current();
  return {self().view.writes.generations[thread], static_cast<std::uint8_t>(thread), name};
}

void Memory::advance(int thread) {
  View& view = threads_[thread].view;
  if (view.writes.generations[thread] == std::numeric_limits<std::int16_t>::max()) {
    scheduler.fail("livelock: rank %d is out of generations", scheduler.rank_of(thread));
  }
  view.reads.generations[thread] = ++view.writes.generations[thread];
}

void Memory::fail(const char* fault, std::size_t position, Stamp other) {
  const std::size_t offset = position % kRankBytes;
  const bool in_lane = offset >= kLaneAt;
  scheduler.fail(
      "%s: thread %d (rank %d) is not ordered after thread %d (rank %d) at byte %zu of "
      "rank %zu's %s",
      fault, scheduler.current(), scheduler.rank_of(scheduler.current()), other.thread,
      scheduler.rank_of(other.thread), in_lane ? offset - kLaneAt : offset, position / kRankBytes,
      in_lane ? "lane" : "memory");
}

// Plain accesses.

Memory::Cell& Memory::cell_at(std::size_t position) {
  const std::size_t line = position / kLineBytes;
  if (line >= line_numbers_.size()) scheduler.fail("an access outside the ranks' memory");
  if (line_numbers_[line] == 0) {
    line_numbers_[line] = static_cast<std::uint32_t>(lines_.size());
    lines_.emplace_back();
    touched_.push_back(static_cast<std::uint32_t>(line));
    std::memset(arena + line * kLineBytes, 0, kLineBytes);
  }
  return lines_[line_numbers_[line]][position % kLineBytes / kCellBytes];
}

template <class Visit>
void Memory::for_each_cell(const void* at, std::size_t bytes, Visit visit) {
  const std::size_t end = position_of(at) + bytes;
  for (std::size_t position = position_of(at) / kCellBytes * kCellBytes; position < end;) {
    const std::size_t stop = std::min(end, (position / kLineBytes + 1) * kLineBytes);
    for (Cell* cell = &cell_at(position); position < stop; position += kCellBytes) {
      visit(*cell++, position);
    }
  }
}

bool Memory::is_abandoned(const void* at) const {
  const std::size_t offset = position_of(at) % kRankBytes;
  return has_any_failed_ && offset >= kOperandsAt && offset < kLaneAt &&
         abandoned_at_.at(owner_of(at)).generation != 0;
}

void Memory::abandon_operands(int rank) {
  advance(scheduler.current());
  abandoned_at_[rank] = now();
  before_abandoning_[rank] = self().fenced;
  has_any_failed_ = true;
}

void Memory::note_read(const void* at, std::size_t bytes, Name name) {
  Thread& thread = self();
  if (is_abandoned(at)) {
    // Reading what the caller wrote since is like a relaxed load. A GPU's sync() will wait for it.
    const Stamp since = abandoned_at_[owner_of(at)];
    bool sees_new_data = false;
    for_each_cell(at, bytes, [&](const Cell& cell, std::size_t) {
      sees_new_data |=
          cell.write.thread == since.thread && cell.write.generation >= since.generation;
    });
    if (sees_new_data)
      (on_gpu_ ? thread.view : thread.pending).join(before_abandoning_[owner_of(at)]);
    return;
  }
  const Stamp stamp = now(name);
  const int rank = scheduler.rank_of(stamp.thread);
  for_each_cell(at, bytes, [&](Cell& cell, std::size_t position) {
    if (!cell.write.is_before(thread.view.writes)) fail("stale read", position, cell.write);
    if (cell.write.name != name && !cell.write.is_before(thread.aliased)) {
      fail("read without an alias fence", position, cell.write);
    }
    cell.reads[rank] = stamp;
  });
}

void Memory::note_write(const void* at, std::size_t bytes, Name name) {
  Thread& thread = self();
  const Stamp stamp = now(name);
  const bool is_checked = !is_abandoned(at);
  thread.owes_alias_fence |= name == Name::multicast;
  for_each_cell(at, bytes, [&](Cell& cell, std::size_t position) {
    if (is_checked) {
      if (!cell.write.is_before(thread.view.writes)) fail("unordered writes", position, cell.write);
      if (cell.write.name != name && !cell.write.is_before(thread.aliased)) {
        fail("write without an alias fence", position, cell.write);
      }
      for (const Stamp read : cell.reads) {
        if (!read.is_before(thread.view.reads)) fail("overwrite before the read", position, read);
      }
    }
    cell = {stamp, {}, 0, 0};
  });
}

// Atomic accesses.

Memory::Cell& Memory::word_at(const void* at, std::size_t bytes) {
  scheduler.step();
  Cell& word = cell_at(position_of(at));
  if (!word.write.is_before(self().view.writes)) fail("stale read", position_of(at), word.write);
  if (word.newest == 0) {
    word.newest = static_cast<std::uint32_t>(stores_.size());
    Store& first = stores_.emplace_back();
    std::memcpy(&first.value, at, bytes);
  }
  return word;
}

/// Whether this thread can no longer see anything older.
bool Memory::has_seen(const Store& store) {
  if (store.older == 0 || (store.witnesses & threads_from(scheduler.current())) != 0) return true;
  for (std::uint32_t index = store.sightings; index != 0; index = sightings_[index].next) {
    if (sightings_[index].stamp.is_before(self().view.writes)) return true;
  }
  return false;
}

void Memory::witness(Store& store) {
  const Threads thread = threads_from(scheduler.current());
  if (store.older == 0 || (store.witnesses & thread) != 0) return;
  store.witnesses |= thread;
  sightings_.push_back({now(), store.sightings});
  store.sightings = static_cast<std::uint32_t>(sightings_.size() - 1);
}

void Memory::observe(Store& store, Order order) {
  witness(store);
  if (store.view == 0) return;
  Thread& thread = self();
  const View& released = views_[store.view];
  (order == Order::acquire ? thread.view : thread.pending).join(released);
  // A GPU does not issue a store before the loads that decide whether it happens.
  if (on_gpu_) thread.view.reads.join(released.reads);
}

std::uint32_t Memory::keep(const View& view) {
  views_.push_back(view);
  return static_cast<std::uint32_t>(views_.size() - 1);
}

std::uint32_t Memory::released_view(Order order) {
  Thread& thread = self();
  if (order == Order::release) return keep(thread.view);
  if (thread.fenced_copy == 0) thread.fenced_copy = keep(thread.fenced);
  return thread.fenced_copy;
}

void Memory::append(Cell& word, void* at, std::size_t bytes, std::uint64_t value,
                    std::uint32_t view) {
  if (bytes == sizeof(std::uint32_t)) value = static_cast<std::uint32_t>(value);
  stores_.push_back({value, word.newest, view, 0, 0});
  word.newest = static_cast<std::uint32_t>(stores_.size() - 1);
  witness(stores_.back());
  std::memcpy(at, &value, bytes);
  scheduler.wake(word.watchers);
  word.watchers = 0;
}

std::uint64_t Memory::load(const void* at, std::size_t bytes, Order order) {
  Cell& word = word_at(at, bytes);
  const Threads thread = threads_from(scheduler.current());
  word.watchers |= thread;
  Store* store = &stores_[word.newest];
  while (!has_seen(*store) && scheduler.random.below(100) < stale_percent_) {
    store = &stores_[store->older];
    scheduler.wake(thread);  // There is more to see, so a wait must poll again.
  }
  observe(*store, order);
  return store->value;
}

void Memory::store(void* at, std::size_t bytes, std::uint64_t value, Order order) {
  Cell& word = word_at(at, bytes);
  // The earlier store could land on top of this one. A rank that has failed no longer cares.
  const Store& last = stores_[word.newest];
  if (last.value != value && !has_any_failed_ && !has_seen(last)) {
    fail("unordered stores", position_of(at), sightings_[last.sightings].stamp);
  }
  std::uint32_t view = released_view(order);
  // On a GPU a release also covers the thread's later stores to the word.
  const bool carries_on =
      on_gpu_ && order == Order::relaxed && last.releaser == scheduler.current();
  if (carries_on) {
    View both = views_[view];
    both.join(views_[last.view]);
    view = keep(both);
  }
  append(word, at, bytes, value, view);
  if (carries_on || order == Order::release) stores_.back().releaser = scheduler.current();
  if (order == Order::release) advance(scheduler.current());
}

/// It passes on what the store before it released.
void Memory::modify(Cell& word, void* at, std::size_t bytes, std::uint64_t value, Order order) {
  observe(stores_[word.newest], order);
  View view = order == Order::release ? self().view : self().fenced;
  view.join(views_[stores_[word.newest].view]);
  append(word, at, bytes, value, keep(view));
  if (order == Order::release) advance(scheduler.current());
}

std::uint64_t Memory::add(void* at, std::size_t bytes, std::uint64_t value, Order order) {
  Cell& word = word_at(at, bytes);
  const std::uint64_t before = stores_[word.newest].value;
  modify(word, at, bytes, before + value, order);
  return before;
}

bool Memory::replace(std::uint32_t* at, std::uint32_t from, std::uint32_t to, Order order) {
  Cell& word = word_at(at, sizeof(*at));
  if (stores_[word.newest].value == from) {
    modify(word, at, sizeof(*at), to, order);
    return true;
  }
  word.watchers |= threads_from(scheduler.current());
  observe(stores_[word.newest], Order::relaxed);
  return false;
}

// Fences and barriers.

void Memory::fence_acquire() {
  self().view.join(self().pending);
}

void Memory::end_reads() {
  self().fenced.reads = self().view.reads;
  self().fenced_copy = 0;
  advance(scheduler.current());
}

void Memory::fence() {
  fence_acquire();
  self().fenced = self().view;
  self().fenced_copy = 0;
  advance(scheduler.current());
}

void Memory::fence_alias() {
  self().aliased.join(self().view.writes);
  self().owes_alias_fence = false;
  advance(scheduler.current());
}

void Memory::require_alias_fence(const Thread& thread) {
  if (thread.owes_alias_fence)
    scheduler.fail("a multicast write is announced without an alias fence");
}

void Memory::meet(Threads threads) {
  View all{};
  for_each_thread(threads, [&](int member) {
    require_alias_fence(threads_[member]);
    all.join(threads_[member].view);
  });
  for_each_thread(threads, [&](int member) {
    Thread& thread = threads_[member];
    thread.view = all;
    if (on_gpu_) {  // kSyncEndsLoads
      thread.fenced.reads = all.reads;
      thread.fenced_copy = 0;
    }
    advance(member);
  });
}

void Memory::fork(Threads others) {
  for_each_thread(others, [&](int other) {
    threads_[other] = self();
    advance(other);
  });
  advance(scheduler.current());
}

void Memory::join(Threads others) {
  require_alias_fence(self());
  for_each_thread(others, [&](int other) {
    require_alias_fence(threads_[other]);
    self().view.join(threads_[other].view);
    self().pending.join(threads_[other].pending);
    self().aliased.join(threads_[other].aliased);
  });
}

void Memory::hear_from(int thread) {
  self().view.join(threads_[thread].view);
}

}  // namespace symmem::sim
