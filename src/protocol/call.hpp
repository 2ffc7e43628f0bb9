#pragma once

#include <cstddef>
#include <cstdint>

#include <symmem/device/watch.hpp>
#include <symmem/types.hpp>

#include "protocol/lane.hpp"
#include "protocol/protocol_list.hpp"
#include "protocol/signature.hpp"

// What the host hands to a protocol.
namespace symmem::detail {

inline constexpr int kEveryRank = -1;

/// Senders give each receiver a block of Call::bytes. A receiver reduces its blocks, or lays them
/// side by side.
struct Route {
  /// From one receiver's block to the next in the input; 0 if all get the same.
  std::size_t input_step;
  /// From one sender's block to the next in the output.
  std::size_t output_step;
  /// A rank, or kEveryRank.
  int sender;
  int receiver;
  bool receives;
  /// Whether all receivers get the same block.
  bool is_shared;
  /// Whether results replace input that peers read.
  bool overwrites_input;
  /// A block's rows. A contiguous block is one row.
  std::size_t row_bytes;
  std::size_t input_pitch;
  std::size_t output_pitch;
};

/// Chunks of whole rows, whose sizes only the device knows: `chunks` to and from each rank.
struct Splits {
  enum class Source : std::uint8_t {
    packed,      ///< `sizes`, by peer.
    table,       ///< `sizes` then first rows, by expert.
    bounds,      ///< Remote holds where each chunk ends, in the input and in the output.
    expert_ids,  ///< `sizes` is counted from Tokens.
  };

  const std::int64_t* sizes;
  /// Gets the output's sizes and first rows; may be null.
  std::int64_t* result;
  std::size_t row_bytes;
  std::int64_t input_rows;
  std::int64_t output_rows;
  /// If not 0 the output is laid out by expert, each aligned to this.
  std::int64_t major_align;
  int chunks;
  Source source;
  bool must_fill_output;
};

/// A routing of tokens, each with `top_k` entries. An entry's position is its row among all, sorted
/// by expert.
struct Tokens {
  Splits splits;
  /// Expert indices, or weights.
  const std::byte* per_entry;
  std::int64_t* positions;
  std::int64_t entries;
  int top_k;
  bool has_wide_ids;
};

/// See RmsNorm. An absent operand is null.
struct Norm {
  const std::byte* weight;
  const std::byte* residual;
  std::byte* residual_output;
  std::byte* fp8_output;
  const float* scale;
  std::size_t rows;
  std::uint32_t columns;
  float epsilon;
  float weight_offset;
  bool has_float_weight;
  bool overwrites_input;
  /// Whether rows are whole, aligned octets, no more than a block has threads.
  bool is_simple;
  /// 1 / columns.
  float per_column;
};

/// A message to one rank and one from another; the rank is -1 for a side that is absent. The Call's
/// signature and bytes are those of the one that is sent.
struct Messages {
  int to;
  int from;
  std::size_t receive_bytes;
  Signature expected;
};

/// What convert_array makes of each element.
struct Conversion {
  DataType type;
  std::int64_t divisor;
};

/// One collective on one rank, checked and planned by the host.
struct Call {
  std::byte* lane;
  const std::byte* input;
  std::byte* output;
  std::size_t bytes;
  /// What one block of one rank works on at a time.
  std::size_t piece_bytes;
  /// The lanes' multicast address, if the call is to use it.
  std::byte* multicast_lane;
  int rank;
  int world_size;
  /// How many blocks share the work of one block of the protocol's full size; a power of two.
  int parts;
  Protocol protocol;
  Operation operation;
  DataType type;
  ReduceOp op;
  Algorithm algorithm;
  /// Whether to try BriefExchange. The executor decides.
  bool is_brief;
  LaneLayout layout;
  device::Watch watch;
  Signature signature;
  union {
    Route route;
    Tokens tokens;
    Norm norm;
    Messages messages;
    Conversion conversion;
  };
};

/// One address for every rank.
struct Peers {
  std::byte* const* bases;
  std::size_t offset;

  SYMMEM_INLINE std::byte* operator[](int rank) const { return bases[rank] + offset; }
};

/// A Call's tables. Unless a protocol says otherwise, `inputs` and `outputs` are where symmetric
/// operands lie on each rank.
struct Remote {
  Peers lanes;
  Peers inputs;
  Peers outputs;
};

/// Whether written data is read again soon, or may bypass the cache.
enum class Reuse : std::uint8_t { soon, later };

/// A few words that one thread holds.
template <int kCount>
struct Words {
  std::uint64_t values[kCount];
};

}  // namespace symmem::detail
