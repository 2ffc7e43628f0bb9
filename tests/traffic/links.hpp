#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace symmem::traffic {

/// A port for each GPU, on a switch. Nothing takes time but crossing it, which takes 1. Accesses
/// are those of the block that runs, and one to its own GPU's memory counts for nothing.
class Links {
 public:
  void reset(int ranks);
  /// `answered` is the block's own: the time at which it has the answers to all its loads.
  void switch_to(int rank, int* answered);

  // Plain accesses. A block goes on meanwhile, and their effect is left to it: no correct protocol
  // can tell that its data came before the flag.
  void note_read(const void* at, std::size_t bytes);
  void note_write(const void* at, std::size_t bytes);

  // Of flags and packets. Each comes after the answers to the block's plain loads.
  void load(const void* from, void* to, std::size_t bytes);
  void store(const void* from, void* to, std::size_t bytes);
  /// Waits for an atomic operation's way there and back; the block then does it.
  void note_update(const void* at, std::size_t bytes);

  void await_answers() const;
  /// Says that a block of the same GPU may now be able to go on.
  void note_news() { has_news_ = true; }
  [[nodiscard]] bool take_news();
  /// Lets what is on its way cross. False if nothing was.
  bool pass_time();

  [[nodiscard]] int now() const { return now_; }
  /// The most that has gone into, or out of, one port.
  [[nodiscard]] std::size_t busiest_link_bytes() const;

 private:
  struct Port {
    std::size_t bytes_in = 0;
    std::size_t bytes_out = 0;
  };
  struct Store {
    void* to;
    std::size_t bytes;
    std::array<std::byte, 16> data;
  };
  /// The driver maps memory in these, so each has one owner.
  struct Granule {
    std::uintptr_t number = 0;
    int owner = -1;
  };

  /// The rank whose memory it is.
  int owner_of(const void* at);
  void carry(int from, int to, std::size_t bytes);

  std::vector<Port> ports_;
  std::vector<Store> in_flight_;
  std::array<Granule, 4096> granules_;
  int now_ = 0;
  int last_answer_ = 0;
  bool has_news_ = false;
  int rank_ = 0;
  int* answered_ = nullptr;
};

inline Links links;

}  // namespace symmem::traffic
