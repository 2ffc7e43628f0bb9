#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

#include <symmem/experts.hpp>

#include "operations/all_to_all_v/tables.hpp"
#include "protocol/count_error.hpp"

// What the host hands to the protocols of an expert exchange. They push all that they send into the
// receivers' workspaces:
//
//   Progress of each block | Notes | what a dispatch brings | what a combine brings
//
// Token t belongs to team `t % teams` on every rank. A team is one block, or with few tokens
// several, each of which takes a slice of the rows and keeps a routing of its own. So a block hears
// only from its counterparts.
namespace symmem::detail::moe {

/// The most choices of a token, and the most ranks.
inline constexpr int kMostParts = kBulkThreads;

/// What the exchange did last on this rank.
enum class Stage : std::uint8_t { unused, dispatch_sent, dispatched, combine_sent, combined };

/// Each block has a copy, so that none can read what another has just advanced.
struct BlockProgress {
  static constexpr int kStageBits = 3;
  /// The exchange's epoch, which counts its sends, above the Stage.
  std::uint64_t position;
  /// ExpertWork::digest of the last send.
  std::uint64_t digest;
};

/// What a block has just sent to its counterparts.
enum class Topic : std::uint8_t { tokens, requests, results };
inline constexpr int kTopics = 3;

struct alignas(kLinePair) Note {
  /// Twice the epoch, plus one if there is an error. It announces the rest, and the data.
  std::uint64_t flag;
  /// Of the sender's ExpertWork.
  std::int64_t tokens;
  std::int64_t room;
  CountError error;
};

enum class Order : std::uint8_t { by_rank, by_expert, packed };

/// Divides numbers below 2^31 with one multiplication, where a GPU would take dozens of steps.
struct Divisor {
  static Divisor of(std::size_t value) {
    const auto shift = static_cast<std::uint32_t>(31 + std::bit_width(value - 1));
    return {static_cast<int>(value),
            static_cast<std::uint32_t>(((std::uint64_t{1} << shift) + value - 1) / value), shift};
  }

  [[nodiscard]] SYMMEM_INLINE int divide(int number) const {
    return static_cast<int>(std::uint64_t{static_cast<std::uint32_t>(number)} * multiplier >>
                            shift);
  }
  [[nodiscard]] SYMMEM_INLINE int remainder(int number) const {
    return number - divide(number) * value;
  }

  int value;
  std::uint32_t multiplier;
  std::uint32_t shift;
};

/// One matrix of a call.
struct Cargo {
  const std::byte* input;
  /// Null if the rows stay where they arrive.
  std::byte* output;
  /// Where in a workspace they arrive.
  std::size_t at;
  std::uint32_t row_bytes;
  /// Whether the rows are whole, aligned vectors.
  bool is_aligned;
};

/// Some bytes of every row.
struct Slice {
  std::uint32_t begin;
  std::uint32_t end;
  bool is_aligned;
};

template <class Byte>
SYMMEM_INLINE Byte* row_at(Byte* first, int row, const Cargo& cargo) {
  return first + std::uint64_t{static_cast<std::uint32_t>(row)} * cargo.row_bytes;
}

SYMMEM_INLINE const std::byte* row_in(const Cargo& cargo, int row) {
  return row_at(cargo.input, row, cargo);
}

struct ExpertWork {
  std::byte* workspace;
  /// Across hosts, what is sent waits here for the network: as in a workspace, but by receiver.
  std::byte* outbox;
  /// Each rank's first expert, and then the total; null if all ranks have as many.
  const std::int32_t* first_experts;
  /// Of all that the ranks, and the two halves of a call, must agree on.
  std::uint64_t digest;
  /// In the whole group, where the Call has those of this host.
  int rank;
  Divisor ranks;
  Divisor teams;
  Divisor top_k;
  int experts;
  /// If all ranks have as many.
  Divisor experts_each;
  int tokens;
  int capacity;
  int most_blocks;
  Divisor major_align;
  /// A team has two to this power blocks.
  std::uint8_t slice_bits;
  std::uint8_t cargo_count;
  Order order;
  Phase phase;
  bool has_wide_ids;
  /// Whether this rank's rows for itself are read from the input when they are needed.
  bool keeps_own_rows;

  // The caller's arrays. Those that a call lacks, or that lie in the workspace, are null.
  const std::byte* expert_ids;
  const float* weights;
  std::int32_t* routes;
  float* routed_weights;

  // Offsets in a workspace, of arrays with a part for each sender.
  std::size_t routes_at;
  std::size_t weights_at;
  Cargo cargo[kMostPayloads];
  /// For each entry, how many of the sender's earlier ones name the same expert.
  std::size_t places_at;
  std::size_t counts_at;

  union {
    std::int32_t* counts;
    std::int64_t* table;
  };
  std::int64_t* positions;
  /// The rows of the experts' matrix; in a dispatch by expert, those of each expert.
  std::int64_t room;
};

inline constexpr std::uint32_t kVector = 16;

/// Of `term(i)` for i below `count`. In batches, so that a GPU waits once for many loads.
template <class Term>
SYMMEM_INLINE auto sum_in_batches(int count, Term term) {
  constexpr int kBatch = 4;
  decltype(term(0)) total = 0;
  SYMMEM_NO_UNROLL
  for (int first = 0; first < count; first += kBatch) {
    decltype(term(0)) terms[kBatch];
    SYMMEM_UNROLL
    for (int i = 0; i < kBatch; ++i) terms[i] = term(first + i < count ? first + i : first);
    SYMMEM_UNROLL
    for (int i = 0; i < kBatch; ++i) total += first + i < count ? terms[i] : 0;
  }
  return total;
}

SYMMEM_INLINE std::size_t notes_at(int most_blocks) {
  return (most_blocks * sizeof(BlockProgress) + kLinePair - 1) / kLinePair * kLinePair;
}

SYMMEM_INLINE std::size_t notes_of(const ExpertWork& work, Topic topic) {
  return notes_at(work.most_blocks) +
         static_cast<std::uint32_t>(static_cast<int>(topic) * work.ranks.value * work.most_blocks) *
             sizeof(Note);
}

}  // namespace symmem::detail::moe
