#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <vector>

#include "group/hosts/hosts.hpp"
#include "network/topology.hpp"
#include "protocol/letters.hpp"
#include "runtime/runtime.hpp"

namespace symmem::detail {

/// A call that fits in the letters.
struct SmallCall {
  Parcel parcel;
  DataType type;
  ReduceOp op;
  const void* input;
  void* output;
};

/// The steps that one rank's call across hosts is made of: launches of the executor, and batches
/// of the engine. All are in stream order, and on a GPU none waits. Ranks are the whole group's.
/// After a step has thrown, the group must be failed.
class HostsCall {
 public:
  /// `work` is that of the CollectiveCall, with its signature.
  HostsCall(GroupState& group, const Options& options, const Call& work);

  [[nodiscard]] const Hosts& hosts() const noexcept { return hosts_; }
  [[nodiscard]] const Topology& topology() const noexcept;
  /// Of a rank on this host.
  [[nodiscard]] std::byte* area(int rank, Area which, std::size_t round) const noexcept;

  /// A batch of transfers, beside which the local steps of `beside` run.
  void exchange(std::vector<Transfer> transfers, const std::function<void()>& beside);
  /// The same with all ranks, and with letters in the batch, whose signatures it compares. After a
  /// mismatch, or if a host had failed, the local steps write nothing.
  void trade_letters(const SmallCall* small, std::vector<Transfer> transfers = {},
                     const std::function<void()>& beside = {});
  /// Comes before each use of the scratch: waits until this host's ranks have ended the last.
  void claim_scratch();
  /// A barrier of this host's ranks.
  void meet();
  /// For a call that blocks: waits for the stream, and throws if the group has failed.
  void drain();

  /// On a GPU: transfers in the stream itself.
  void enqueue(Queue queue, std::vector<Transfer> transfers, Stream stream);
  /// On a GPU, with all ranks: the engine's own all-reduce.
  void sum(std::span<float> values);

  /// Copies that follow each other are launched together, by flush() or the next other step.
  void copy(const std::byte* from, std::byte* to, std::size_t bytes, Conversion conversion = {});
  void flush();
  /// Combines any number of arrays, in order, into one that is none of them.
  void fold(std::span<std::byte* const> sources, std::byte* to, std::size_t bytes, DataType type,
            ReduceOp op);
  /// A protocol that meets no peer.
  void launch(const Protocol& protocol, Call work, std::span<std::byte* const> inputs,
              std::span<std::byte* const> outputs);

 private:
  [[nodiscard]] bool pass(LetterWork::Stage stage, const SmallCall* small);
  [[noreturn]] void throw_failure() const;

  GroupState& group_;
  Hosts& hosts_;
  Options options_;
  Call work_;
  Duration timeout_;
  bool has_used_scratch_ = false;
  /// As convert_array takes them.
  std::vector<std::byte*> sources_;
  std::vector<std::byte*> targets_;
  Conversion conversion_;
};

}  // namespace symmem::detail
