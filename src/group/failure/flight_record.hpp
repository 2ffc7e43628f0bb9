#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <string>
#include <string_view>

#include "bootstrap/team.hpp"
#include "protocol/lane.hpp"
#include "protocol/signature.hpp"

namespace symmem::detail {

/// What one rank last did on one lane, in memory that its peers can read whatever becomes of it.
///
/// They look only after a timeout, so the line stays in its writer's cache, and a note costs a few
/// plain stores. All accesses are relaxed: notes order nothing, and one that is read while it is
/// being written can only make an error's text less exact.
class alignas(kLinePair) FlightRecord {
 public:
  static FlightRecord& of(const Team& team, int rank, int lane) noexcept;

  void note_collective(const Signature& signature) noexcept {
    set(collectives_, collectives() + 1);
    set(signature_word_, signature.words[0]);
    set(count_, signature.words[1]);
    set(aside_, 0);
  }
  /// A call of two ranks, or a window's barrier. `detail` is a message's bytes, or a channel.
  void note_aside(Operation operation, int peer, std::uint64_t detail) noexcept {
    if (operation == Operation::window_barrier) set(window_barriers_, window_barriers() + 1);
    set(details_[0], detail);
    set(aside_, kIsAside | static_cast<std::uint64_t>(operation) << 8 | (peer & 0xFF));
  }
  void note_step(std::string_view name) noexcept;

  /// The calling thread is the one that makes this lane's calls, or the group's set-up steps.
  void note_thread() noexcept { set(thread_, this_thread()); }
  void note_set_up_thread() noexcept { set(set_up_thread_, this_thread()); }
  [[nodiscard]] std::uint64_t thread() const noexcept { return get(thread_); }
  [[nodiscard]] std::uint64_t set_up_thread() const noexcept { return get(set_up_thread_); }

  [[nodiscard]] std::uint64_t collectives() const noexcept { return get(collectives_); }
  [[nodiscard]] std::uint64_t window_barriers() const noexcept { return get(window_barriers_); }
  /// "collective 7 (all_reduce, 1000 x float32), then rendezvous"; empty if nothing was noted.
  [[nodiscard]] std::string describe() const;

 private:
  using Cell = std::atomic<std::uint64_t>;
  static constexpr std::uint64_t kIsAside = 1 << 16;
  static constexpr std::uint64_t kIsStep = 1 << 17;

  static std::uint64_t this_thread() noexcept {
    return reinterpret_cast<std::uintptr_t>(__builtin_thread_pointer());
  }

  static void set(Cell& cell, std::uint64_t value) noexcept {
    cell.store(value, std::memory_order_relaxed);
  }
  static std::uint64_t get(const Cell& cell) noexcept {
    return cell.load(std::memory_order_relaxed);
  }
  [[nodiscard]] std::string describe_aside() const;

  Cell collectives_;
  Cell signature_word_;
  Cell count_;
  /// The latest other call since that collective, or 0.
  Cell aside_;
  std::array<Cell, 2> details_;
  Cell window_barriers_;
  Cell thread_;
  Cell set_up_thread_;
};

/// What each rank last did. Ranks that did the same are named together.
std::string describe_last_calls(const Team& team, int lanes);

}  // namespace symmem::detail
