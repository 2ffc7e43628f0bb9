#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstring>
#include <deque>
#include <mutex>
#include <set>
#include <thread>
#include <utility>
#include <vector>

#include "fakes/meeting.hpp"

namespace symmem::fake {

/// A short buffer from each rank of a meeting to each other. Like NCCL's, a transfer has no
/// deadline, and a small send completes without its receive.
class Wires {
 public:
  struct Transfer {
    bool is_send;
    int peer;
    std::byte* data;
    std::size_t bytes;
    std::size_t done = 0;
  };

  /// Collective.
  explicit Wires(Meeting& meeting) : rank_(meeting.rank) {
    const std::size_t bytes = sizeof(Wire) * meeting.size;
    const UniqueFd file = make_file(bytes);
    for (const FileName name : meeting.all_gather(FileName::of(file))) {
      inboxes_.emplace_back(name.open(), 0, bytes);
    }
    meeting.barrier();
  }

  /// Makes progress on all at once, and on those that share a wire in order.
  void complete(std::vector<Transfer> transfers) {
    const std::scoped_lock lock(running_);
    while (!transfers.empty() && !is_cut_) {
      std::set<std::pair<bool, int>> busy;
      bool has_moved = false;
      for (Transfer& transfer : transfers) {
        if (busy.emplace(transfer.is_send, transfer.peer).second) has_moved |= advance(transfer);
      }
      std::erase_if(transfers, [](const Transfer& one) { return one.done == one.bytes; });
      if (!has_moved) std::this_thread::sleep_for(std::chrono::microseconds(50));
    }
  }

  /// No transfer touches memory once this has returned.
  void cut() {
    is_cut_ = true;
    const std::scoped_lock lock(running_);
  }

  /// An abort loses the sends that no receive has taken yet.
  void drop_unsent() {
    cut();
    for (const FileView& inbox : inboxes_) inbox.as<Wire>()[rank_].total = 0;
  }

 private:
  static constexpr std::size_t kCapacity = 256 << 10;

  struct Wire {
    /// The size of the transfer that `data` is a part of; 0 if it is free.
    std::atomic<std::size_t> total;
    std::byte data[kCapacity];
  };

  bool advance(Transfer& transfer) const {
    Wire& wire = transfer.is_send ? inboxes_[transfer.peer].as<Wire>()[rank_]
                                  : inboxes_[rank_].as<Wire>()[transfer.peer];
    if ((wire.total == 0) != transfer.is_send) return false;
    // A send and a receive of different sizes hang.
    if (!transfer.is_send && wire.total != transfer.bytes) return false;
    const std::size_t bytes = std::min(kCapacity, transfer.bytes - transfer.done);
    if (transfer.is_send) {
      std::memcpy(wire.data, transfer.data + transfer.done, bytes);
    } else {
      std::memcpy(transfer.data + transfer.done, wire.data, bytes);
    }
    wire.total = transfer.is_send ? transfer.bytes : 0;
    transfer.done += bytes;
    return true;
  }

  int rank_;
  std::deque<FileView> inboxes_;
  std::mutex running_;
  std::atomic<bool> is_cut_ = false;
};

}  // namespace symmem::fake
