#pragma once

#include <condition_variable>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "bootstrap/meeting.hpp"
#include "bootstrap/transport.hpp"

namespace symmem::detail {

/// Where threads of one process meet, any number of times.
class ThreadHub {
 public:
  explicit ThreadHub(int size) noexcept : size_(size) {}

  /// The size of the teams that form here; their subteams meet here too.
  [[nodiscard]] int size() const noexcept { return size_; }

  /// Waits for all of the meeting's ranks, and connects them in memory.
  std::unique_ptr<Transport> meet(const Meeting& meeting);

 private:
  struct Room;

  std::shared_ptr<Room> enter(const Meeting& meeting);
  /// Frees the key for the next meeting, and wakes those in the room.
  void close(const std::string& key, const Room& room);

  int size_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<std::string, std::shared_ptr<Room>> rooms_;
};

}  // namespace symmem::detail
