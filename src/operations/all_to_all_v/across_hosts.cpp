// Exchanges with counts. Across hosts the counts come to the CPU, which runs the usual planner.

#include <algorithm>
#include <memory>
#include <vector>

#include "exec/cpu/cpu_machine.hpp"
#include "group/collective_call.hpp"
#include "operations/all_to_all_v/planning.hpp"
#include "operations/all_to_all_v/split_call.hpp"
#include "support/rounding.hpp"

namespace symmem::detail {
namespace {

/// Stands in for a lane.
struct PlanningSpace {
  SplitTables tables;
  std::int32_t tally[kMostChunks];
};

class HostPlanner {
 public:
  HostPlanner(HostsCall& hosts, const Call& work, const Remote& remote)
      : hosts_(hosts),
        given_(work.as<Tokens>()),
        work_(work),
        remote_(remote),
        chunks_(given_.splits.chunks),
        count_(chunks_ * hosts.topology().size()),
        machine_(simd::select_level(), work_, simd::Stores::cached) {
    work_.rank = hosts.topology().rank();
    work_.world_size = hosts.topology().size();
    work_.lane = reinterpret_cast<std::byte*>(space_.get());
    work_.layout.tables = offsetof(PlanningSpace, tables);
    work_.layout.staging = offsetof(PlanningSpace, tally);
  }

  /// Nothing of the caller's is written unless every rank is content.
  SplitFlows plan(const GroupState& group) {
    hosts_.drain();
    fetch_operands();
    const SplitPlanner<CpuMachine> planner{machine_, work_, remote_};
    planner.publish();
    std::vector<std::int64_t> outgoing(count_);
    for (std::size_t index = 0; index < count_; ++index) outgoing[index] = rows_sent(index);
    const std::vector<std::int64_t> incoming = trade(outgoing);
    planner.lay_out([&](int index) { return incoming[index]; });

    SplitFlows result = list_flows(incoming);
    const std::size_t longest = space_->tables.longest_own * given_.splits.row_bytes;
    const std::vector verdicts(work_.world_size, Verdict{space_->tables.error, longest});
    for (int rank = 0; const Verdict& verdict : trade(verdicts)) {
      if (verdict.error.kind != CountError::Kind::none) {
        throw describe({Status::bad_counts, work_.operation, rank, 0, 0, quote(verdict.error), {}},
                       *group.team);
      }
      result.longest = std::max(result.longest, verdict.longest);
      ++rank;
    }
    planner.write_result();
    store(result_, given_.splits.result);
    if (!given_.splits.is_combine) store(positions_, given_.positions);
    return result;
  }

 private:
  struct Verdict {
    CountError error;
    std::size_t longest;
  };

  void fetch_operands() {
    const auto fetch = [&](const void* from, std::size_t bytes) {
      fetched_.resize(divide_up(bytes, sizeof(std::int64_t)));
      hosts_.copy(static_cast<const std::byte*>(from),
                  reinterpret_cast<std::byte*>(fetched_.data()), bytes);
      hosts_.drain();
      return fetched_.data();
    };
    Tokens& tokens = work_.set(given_);
    const Splits::Source source = given_.splits.source;
    if (source == Splits::Source::expert_ids) {
      tokens.per_entry = reinterpret_cast<const std::byte*>(
          fetch(given_.per_entry, given_.entries * (given_.has_wide_ids ? 8 : 4)));
      positions_.resize(given_.entries);
      tokens.positions = positions_.data();
    } else if (source != Splits::Source::bounds) {
      const std::size_t words = source == Splits::Source::table ? 2 * count_ : count_;
      tokens.splits.sizes = fetch(given_.splits.sizes, words * sizeof(std::int64_t));
    }
    if (given_.splits.is_combine) {
      positions_.resize(given_.entries);
      hosts_.copy(reinterpret_cast<const std::byte*>(given_.positions),
                  reinterpret_cast<std::byte*>(positions_.data()),
                  given_.entries * sizeof(std::int64_t));
      hosts_.drain();
      tokens.positions = positions_.data();
    }
    if (given_.splits.result != nullptr) {
      result_.resize(2 * count_);
      tokens.splits.result = result_.data();
    }
  }

  void store(const std::vector<std::int64_t>& words, std::int64_t* to) const {
    hosts_.copy(reinterpret_cast<const std::byte*>(words.data()), reinterpret_cast<std::byte*>(to),
                words.size() * sizeof(std::int64_t));
    hosts_.drain();
  }

  [[nodiscard]] std::int64_t rows_sent(std::size_t index) const {
    return space_->tables.send_before[index + 1] - space_->tables.send_before[index];
  }

  /// An all-to-all of host memory.
  template <class T>
  [[nodiscard]] std::vector<T> trade(const std::vector<T>& outgoing) const {
    std::vector<T> incoming(outgoing.size());
    const std::size_t each = outgoing.size() / work_.world_size;
    std::vector<Flow> flows;
    for (int peer = 0; peer < work_.world_size; ++peer) {
      flows.push_back(
          {Direction::send, peer, {Rows::flat(&outgoing[peer * each], each * sizeof(T))}});
      flows.push_back(
          {Direction::receive, peer, {Rows::flat(&incoming[peer * each], each * sizeof(T))}});
    }
    exchange_flows(hosts_, flows, each * sizeof(T));
    // What has come from a host that failed meanwhile must not be used.
    hosts_.finish();
    hosts_.drain();
    return incoming;
  }

  [[nodiscard]] SplitFlows list_flows(const std::vector<std::int64_t>& incoming) const {
    const SplitTables& tables = space_->tables;
    SplitFlows result;
    if (tables.error.kind != CountError::Kind::none) return result;
    const auto add = [&](Flow& flow, const std::byte* matrix, std::size_t first, std::size_t rows) {
      const std::size_t row_bytes = given_.splits.row_bytes;
      if (rows != 0) flow.parts.push_back(Rows::flat(matrix + first * row_bytes, rows * row_bytes));
    };
    for (int step = 0; step < work_.world_size; ++step) {
      const int peer = (work_.rank + step) % work_.world_size;
      Flow sent{Direction::send, peer, {}};
      Flow received{Direction::receive, peer, {}};
      for (std::size_t index = peer * chunks_; index < (peer + 1) * chunks_; ++index) {
        add(sent, work_.input, tables.send_start[index], rows_sent(index));
        add(received, work_.output, tables.receive_start[index], incoming[index]);
      }
      result.flows.push_back(std::move(sent));
      result.flows.push_back(std::move(received));
    }
    return result;
  }

  HostsCall& hosts_;
  const Tokens& given_;
  Call work_;
  const Remote& remote_;
  std::size_t chunks_;
  std::size_t count_;
  CpuMachine machine_;
  std::unique_ptr<PlanningSpace> space_ = std::make_unique_for_overwrite<PlanningSpace>();
  std::vector<std::int64_t> fetched_;
  std::vector<std::int64_t> positions_;
  std::vector<std::int64_t> result_;
};

}  // namespace

SplitFlows plan_splits_across_hosts(CollectiveCall& call, SignatureFields fields) {
  SplitFlows flows;
  call.refuse_capture("an exchange with counts", "use a fixed capacity");
  call.across_hosts(fields, [&](HostsCall& hosts) {
    flows = HostPlanner(hosts, call.work, call.remote).plan(call.group());
  });
  return flows;
}

}  // namespace symmem::detail
