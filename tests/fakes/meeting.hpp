#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <cstring>
#include <list>
#include <mutex>
#include <thread>
#include <vector>

#include <symmem/device/config.hpp>

#include "fakes/shared_file.hpp"

namespace symmem::fake {

struct Aborted {};

/// A vendor's bootstrap. Like the real ones it has no deadline, and does not notice a death.
class Meeting {
 public:
  /// What goes into a unique id.
  static FileName announce() {
    const std::lock_guard lock(singleton<Announced>().mutex);
    return FileName::of(singleton<Announced>().files.emplace_back(make_file(sizeof(Seats))));
  }

  Meeting(FileName name, int own_rank, int ranks)
      : rank(own_rank), size(ranks), view_(name.open(), 0, sizeof(Seats)) {}

  /// Throws Aborted once `is_aborted` is set.
  template <class T>
  std::vector<T> all_gather(const T& value) {
    static_assert(sizeof(T) <= sizeof(Seat::values[0]));
    Seats& seats = *view_.as<Seats>();
    const int round = ++rounds_;
    std::memcpy(seats.at(rank).values[round % 2], &value, sizeof(T));
    seats.at(rank).round = round;
    std::vector<T> values(size);
    for (int peer = 0; peer < size; ++peer) {
      while (seats.at(peer).round < round) {
        if (is_aborted) throw Aborted{};
        std::this_thread::sleep_for(std::chrono::microseconds(200));
      }
      std::memcpy(&values[peer], seats.at(peer).values[round % 2], sizeof(T));
    }
    return values;
  }

  void barrier() { all_gather(0); }

  const int rank;
  const int size;
  std::atomic<bool> is_aborted = false;

 private:
  struct Seat {
    std::atomic<int> round;
    char values[2][64];
  };
  using Seats = std::array<Seat, kMaxRanks>;
  struct Announced {
    std::mutex mutex;
    std::list<UniqueFd> files;
  };

  FileView view_;
  int rounds_ = 0;
};

}  // namespace symmem::fake
