#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include <symmem/experts.hpp>

#include "group/collective_call.hpp"
#include "operations/experts/plan.hpp"

namespace symmem::detail::moe {

/// The memory of an exchange, which all its shapes share.
struct Workspace {
  AreaSizes areas;
  /// The same on all hosts.
  int most_blocks = 1;
  /// Tells the group's workspaces apart, alike on all ranks; 0 across hosts.
  std::uint64_t number = 0;
  /// No peer writes it: the remembered routing, and spare rows.
  Buffer<std::byte> local;
  /// What ExpertWork::workspace points to. Across hosts an outbox of the same size follows, and
  /// only the first call that needs them makes them.
  Buffer<std::byte> shared;
  std::once_flag is_made;
  /// On one host.
  std::optional<Window<std::byte>> window;
};

/// What an ExpertExchange refers to: one shape, in a workspace.
class ExchangeState {
 public:
  /// Collective. It keeps the `earlier` workspace if that is enough.
  ExchangeState(const Group& members, const ExpertOptions& wanted, const Options& options,
                std::shared_ptr<Workspace> earlier);

  /// Whether the protocols that take one launch can do calls of this shape.
  [[nodiscard]] bool fits_one_launch() const noexcept;
  /// Otherwise packed calls are exchanges of Splits.
  [[nodiscard]] bool packs_in_one_launch() const noexcept;
  [[nodiscard]] std::size_t own_experts() const noexcept;
  [[nodiscard]] bool has_equal_ranks() const noexcept { return first_experts_.empty(); }

  [[nodiscard]] const Buffer<std::byte>& shared() const;
  /// Whether any of it lies there.
  [[nodiscard]] bool holds(const Operand& operand) const {
    return overlap(operand.data, operand.bytes, shared().data(), shared().size());
  }
  [[nodiscard]] Buffer<std::int64_t> table() const;
  [[nodiscard]] Buffer<std::int64_t> positions() const;
  /// One for each token, or for each entry in an exchange of Splits.
  [[nodiscard]] std::byte* spare_rows() const;

  /// Starts the arguments of a call's protocol.
  ExpertWork& describe(CollectiveCall& call, Order order, std::size_t tokens,
                       std::size_t capacity) const;
  /// `digest` is of what else the ranks must agree on.
  void launch(CollectiveCall& call, ExpertWork& work, DataType type, std::size_t columns,
              std::uint64_t digest = 0) const;

  const Group group;
  /// Without `experts_by_rank`.
  ExpertOptions shape;
  WorkspaceLayout layout;
  std::shared_ptr<Workspace> workspace;

 private:
  [[nodiscard]] std::size_t routing_bytes() const;
  [[nodiscard]] std::size_t local_bytes() const;
  [[nodiscard]] std::size_t shared_bytes() const;
  void make_shared(Stream stream) const;
  [[nodiscard]] Suspension::Preserver make_preserver() const;

  /// Empty if all ranks have as many.
  std::vector<std::int32_t> first_experts_;
  Buffer<std::int32_t> first_experts_on_device_;
  std::uint64_t digest_ = 0;
  std::shared_ptr<const Suspension::Preserver> preserver_;
};

/// For a half that may meet no peer, and so must not count as a collective.
void launch_half(CollectiveCall& call, SignatureFields fields, const Plan& plan);
[[gnu::cold]] void launch_across_hosts(CollectiveCall& call, ExpertWork& work,
                                       const SignatureFields& fields, const Plan& plan);

// The checks that all calls make.

void check_token_count(std::size_t tokens, std::size_t most, const char* limit);
void check_combined_type(DataType results, DataType output);
Operand locate_ids(const CollectiveCall& call, const ConstArrayRef& ids, std::size_t entries);
Operand locate_array(const CollectiveCall& call, const ConstArrayRef& array, DataType type,
                     std::size_t count, const char* name);

}  // namespace symmem::detail::moe
