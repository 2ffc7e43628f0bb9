#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include <symmem/array_ref.hpp>
#include <symmem/buffer.hpp>
#include <symmem/export.hpp>
#include <symmem/group.hpp>
#include <symmem/types.hpp>

// Exchanges for mixtures of experts, whose counts stay in the memory of the group's device.
//
// Matrices have packed rows, and may have different numbers of them on each rank. Splits are int64
// and count rows. A table of splits and offsets holds n sizes, then the n first rows. Rows of the
// output that receive nothing keep their contents. A negative split, or rows that pass the end of
// an input or output, fail the group on every rank before any row is written.
namespace symmem {
namespace detail::moe {
class ExchangeState;
}  // namespace detail::moe

/// `in_splits[r]` rows, packed in rank order, go to rank r. They arrive packed in rank order.
SYMMEM_API Algorithm all_to_all_vdev(const Group& group, const ConstMatrixRef& input,
                                     const MatrixRef& output, ConstArrayRef in_splits,
                                     ArrayRef out_splits_offsets, const Options& options = {});

/// With E experts a rank, `in_splits[r * E + e]` rows go to expert e of rank r. They arrive by
/// expert, then sender, and the table is indexed `e * W + sender`. Each expert's rows are rounded
/// up to a multiple of `major_align`, and an empty expert takes that many, as in PyTorch.
SYMMEM_API Algorithm all_to_all_vdev_2d(const Group& group, const ConstMatrixRef& input,
                                        const MatrixRef& output, ConstArrayRef in_splits,
                                        ArrayRef out_splits_offsets, std::size_t major_align = 1,
                                        const Options& options = {});

/// The inverse of all_to_all_vdev_2d: given its output and table, it restores the packed input.
SYMMEM_API Algorithm all_to_all_vdev_2d_offset(const Group& group, const ConstMatrixRef& input,
                                               const MatrixRef& output,
                                               ConstArrayRef in_splits_offsets,
                                               ArrayRef out_splits_offsets,
                                               const Options& options = {});

/// A token's row, and up to three side arrays.
inline constexpr std::size_t kMostPayloads = 4;

struct ExpertOptions {
  /// On all ranks together. Rank r has the r-th run of them.
  std::size_t experts = 0;
  std::size_t top_k = 0;
  std::size_t hidden = 0;
  /// The most that one rank dispatches in a call.
  std::size_t max_tokens = 0;
  /// The widest type of the rows that the calls will be given.
  DataType type = DataType::bfloat16;
  std::size_t major_align = 1;
  /// The most bytes that a token has in each side array, such as the scales of fp8.
  std::array<std::size_t, kMostPayloads - 1> side_bytes = {};
  /// How many experts each rank has, if not all have as many. The constructor copies it.
  std::span<const std::size_t> experts_by_rank = {};
};

/// A matrix with a row for each token, of any type, and where the rows that arrive go.
struct ExpertPayload {
  ConstMatrixRef input;
  MatrixRef output;
};

enum class ExpertLayout : std::uint8_t {
  /// Row `sender * C + token`, where C is the Routing's capacity.
  by_rank,
  /// This rank's experts share the rows equally. Each one's come first, by sender and token.
  by_expert,
};

/// What dispatch_fixed() tells a rank about the tokens that came, and combine_fixed() reads.
struct Routing {
  ExpertLayout layout = ExpertLayout::by_rank;
  /// int32, W by C by `top_k`, for each sender, token and choice: by rank the expert, by expert its
  /// row, and -1 if it is not on this rank. The capacity C is at most `max_tokens`, and the same on
  /// all ranks.
  ArrayRef routes = {};
  /// float32, laid out as the routes; none if no weights are sent.
  ArrayRef weights = {};
  /// int32, by expert only: the rows of each of this rank's experts.
  ArrayRef counts = {};
};

/// A call may be made in two halves with the same arguments, so that other work, or another
/// collective, runs while the rows travel. No other call of the exchange may come between them.
enum class Phase : std::uint8_t { both, send, receive };

/// Where tokens arrive. An output by rank that starts at one of these needs no copy. Peers write
/// them before the checks end, and again once this rank's next call of the exchange has started.
struct ExpertBuffers {
  std::array<Buffer<std::byte>, kMostPayloads> payloads;
  Buffer<std::int32_t> routes;
  Buffer<float> weights;
};

/// Sends tokens to their experts and brings the results back. A token crosses once to each rank
/// that has any of its experts. `expert_ids` holds `top_k` integers of 32 or 64 bits per token, of
/// which -1, or all ones, is no expert. Copies refer to the same exchange, whose calls must not
/// overlap.
class SYMMEM_API ExpertExchange {
 public:
  /// Collective. Reserves symmetric memory for `max_tokens * (W + max(W, top_k))` rows.
  ExpertExchange(const Group& group, const ExpertOptions& shape, const Options& options = {});

  /// Collective. The same exchange for another shape, if its memory is enough; else a new one with
  /// at least twice as much.
  [[nodiscard]] ExpertExchange with_shape(const ExpertOptions& shape,
                                          const Options& options = {}) const;

  // With a fixed capacity.

  /// `weights` is float32, `top_k` per token, and is sent if the routing has room for it.
  void dispatch_fixed(std::span<const ExpertPayload> payloads, ConstArrayRef expert_ids,
                      ConstArrayRef weights, const Routing& routing, Phase phase = Phase::both,
                      const Options& options = {}) const;

  /// `results` is laid out as the dispatch's outputs. Each token gets the sum of its ranks' rows,
  /// in rank order and in float32. By expert, a rank's row is the sum of its experts' rows times
  /// the routing's weights, if any, taken in float32 and rounded to the results' type.
  void combine_fixed(const ConstMatrixRef& results, const Routing& routing, const MatrixRef& output,
                     Phase phase = Phase::both, const Options& options = {}) const;

  [[nodiscard]] ExpertBuffers buffers() const;

  // Packed, for ranks with equal numbers of experts. The exchange remembers one dispatch.

  /// The output is laid out as by all_to_all_vdev_2d, each sender's rows for an expert in token
  /// order.
  void dispatch(const ConstMatrixRef& tokens, ConstArrayRef expert_ids, const MatrixRef& output,
                const Options& options = {}) const;

  /// The table of the last dispatch's output, on the group's device.
  [[nodiscard]] Buffer<std::int64_t> splits_offsets() const;

  /// `results` is laid out as the last dispatch's output. Each of its tokens gets the sum of its
  /// experts' rows times its `top_k` float32 weights, taken in that order in float32.
  void combine(const ConstMatrixRef& results, ConstArrayRef weights, const MatrixRef& output,
               const Options& options = {}) const;

  // The same two with the routing in the caller's int64 arrays, which dispatch() fills: the table,
  // and for each token and each of its experts, the row in which it was sent, or -1.

  void dispatch(const ConstMatrixRef& tokens, ConstArrayRef expert_ids, const MatrixRef& output,
                ArrayRef splits_offsets, ArrayRef positions, const Options& options = {}) const;
  void combine(const ConstMatrixRef& results, ConstArrayRef weights, const MatrixRef& output,
               ConstArrayRef splits_offsets, ConstArrayRef positions,
               const Options& options = {}) const;

 private:
  explicit ExpertExchange(std::shared_ptr<const detail::moe::ExchangeState> state) noexcept;

  std::shared_ptr<const detail::moe::ExchangeState> state_;
};

}  // namespace symmem
