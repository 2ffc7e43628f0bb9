#include "operations/experts/exchange.hpp"

#include <algorithm>
#include <atomic>
#include <exception>
#include <functional>
#include <numeric>
#include <string>
#include <utility>

#include <symmem/collectives.hpp>

#include "bootstrap/agreement.hpp"
#include "operations/all_to_all_v/split_call.hpp"
#include "support/digest.hpp"

namespace symmem::detail::moe {
namespace {

constexpr const char* kMaking = "making an expert exchange";
/// Of one rank, and for one launch of all ranks together: the protocols count them in 32 bits.
constexpr std::size_t kMostEntries = std::size_t{1} << 30;
constexpr std::size_t kMostHidden = std::size_t{1} << 24;

void check_experts(const ExpertOptions& shape, std::size_t ranks) {
  const std::span<const std::size_t> counts = shape.experts_by_rank;
  if (counts.empty()) {
    if (shape.experts != 0 && shape.experts % ranks == 0 && shape.experts <= kMostChunks) return;
    reject("there are ", shape.experts, " experts; use a multiple of the ", ranks, " ranks, up to ",
           kMostChunks, ", or give experts_by_rank");
  }
  if (counts.size() != ranks) {
    reject("experts_by_rank has ", counts.size(), " counts; give one for each of the ", ranks,
           " ranks");
  }
  const std::size_t total = std::reduce(counts.begin(), counts.end());
  if (total == 0 || total != shape.experts ||
      std::max(total, std::ranges::max(counts)) > kMostChunks) {
    reject("experts_by_rank adds up to ", total, ", and there are ", shape.experts,
           " experts; make the two equal, from 1 to ", kMostChunks);
  }
}

void check_shape(const ExpertOptions& shape, std::size_t ranks) {
  check_experts(shape, ranks);
  if (shape.top_k == 0 || shape.max_tokens == 0 || shape.max_tokens > kMostEntries / shape.top_k) {
    reject("top_k is ", shape.top_k, " and max_tokens ", shape.max_tokens,
           "; use positive numbers whose product is at most ", kMostEntries);
  }
  if (shape.hidden == 0 || shape.hidden > kMostHidden) {
    reject("hidden is ", shape.hidden, "; use 1 to ", kMostHidden);
  }
  const std::size_t side_bytes = std::ranges::max(shape.side_bytes);
  if (side_bytes > kMostHidden)
    reject("side_bytes has ", side_bytes, "; use at most ", kMostHidden);
  if (size_of(shape.type) == 0) reject(static_cast<int>(shape.type), " is not a DataType");
  // No machine has as much, and sizes below it cannot overflow.
  if (shape.max_tokens * shape.top_k * std::max(shape.hidden, side_bytes) > kMostElements / ranks) {
    fail(ErrorCode::out_of_memory, shape.max_tokens, " tokens of ", shape.hidden,
         " do not fit any memory; lower max_tokens");
  }
  check_major_align(shape.major_align);
}

std::string describe_shape(const ExpertOptions& shape) {
  std::string text = concat(shape.experts, " experts, top ", shape.top_k, ", hidden ", shape.hidden,
                            ", ", shape.max_tokens, " tokens of ", to_string(shape.type),
                            ", major_align ", shape.major_align);
  const auto list = [&](const char* name, std::span<const std::size_t> values) {
    if (std::ranges::none_of(values, std::identity())) return;
    text += concat(", ", name);
    for (const std::size_t value : values) text += concat(' ', value);
  };
  list("side_bytes", shape.side_bytes);
  list("experts_by_rank", shape.experts_by_rank);
  return text;
}

/// Collective. A block meets its counterparts on all ranks, and hosts may have room for fewer.
int agree_on_blocks(const Group& group, const Options& options) {
  const GroupState& state = GroupAccess::state(group);
  std::array most = {for_local_work(state.executor->geometry()).most_blocks};
  if (!state.hosts) return most[0];
  if (!group.device().is_cuda()) return 1;
  const Options plain{.stream = options.stream, .lane = options.lane, .timeout = options.timeout};
  const Buffer<int> least = group.allocate<int>(1, options.stream);
  copy(group, most, least, plain);
  all_reduce(group, least, least, ReduceOp::min, plain);
  copy(group, least, most, plain);
  group.synchronize(options.stream);
  return most[0];
}

/// Doubling bounds the memory of all workspaces together by twice that of the last.
std::size_t grown(std::size_t had, std::size_t needed) {
  return std::max(2 * had, needed);
}

}  // namespace

ExchangeState::ExchangeState(const Group& members, const ExpertOptions& wanted,
                             const Options& options, std::shared_ptr<Workspace> earlier)
    : group(members), shape(wanted), workspace(std::move(earlier)) {
  GroupState& state = GroupAccess::state(group);
  const auto ranks = static_cast<std::size_t>(group.size());
  const std::string terms = describe_shape(shape);
  std::uint64_t number = 0;
  state.set_up(
      kMaking, options,
      [&](Step& step) {
        static std::atomic<std::uint64_t> made;
        check_shape(shape, ranks);
        require_agreement(step, "the options", terms, "pass the same on every rank");
        require_agreement(step, "the exchange whose memory they share",
                          concat("number ", workspace ? workspace->number : 0),
                          "use the same on every rank");
        number = gather_values(step, ++made).front();
      },
      [] {}, {.text = terms});

  digest_ = digest_of(1, shape.experts, shape.top_k, shape.hidden, shape.max_tokens,
                      size_of(shape.type), shape.major_align);
  for (const std::size_t bytes : shape.side_bytes) digest_ = digest_of(digest_, bytes);
  const std::span<const std::size_t> counts = std::exchange(shape.experts_by_rank, {});
  if (std::ranges::adjacent_find(counts, std::not_equal_to()) != counts.end()) {
    first_experts_.push_back(0);
    for (const std::size_t count : counts) {
      first_experts_.push_back(first_experts_.back() + static_cast<std::int32_t>(count));
      digest_ = digest_of(digest_, count);
    }
  }

  const int most_blocks = workspace ? workspace->most_blocks : agree_on_blocks(group, options);
  const AreaSizes needs = WorkspaceLayout(shape, ranks, most_blocks, 0).needs;
  const AreaSizes had = workspace ? workspace->areas : AreaSizes{};
  const std::size_t had_local = workspace ? workspace->local.size() : 0;
  const bool is_new =
      needs.dispatch > had.dispatch || needs.combine > had.combine || local_bytes() > had_local;
  if (is_new) {
    workspace = std::make_shared<Workspace>();
    workspace->areas = {grown(had.dispatch, needs.dispatch), grown(had.combine, needs.combine)};
    workspace->most_blocks = most_blocks;
    workspace->number = state.hosts ? 0 : number;
  }
  layout = WorkspaceLayout(shape, ranks, most_blocks, workspace->areas.dispatch);

  // A step of its own: an allocation may be collective, and one that fails must fail on all.
  std::exception_ptr failure;
  try {
    if (is_new) {
      workspace->local = group.allocate<std::byte>(grown(had_local, local_bytes()), options.stream);
      state.runtime().fill(workspace->local.data(), {}, spare_rows() - workspace->local.data(),
                           options.stream);
      if (!state.hosts) std::call_once(workspace->is_made, [&] { make_shared(options.stream); });
    }
    if (!first_experts_.empty()) {
      first_experts_on_device_ = group.allocate<std::int32_t>(ranks + 1, options.stream);
      state.runtime().copy(first_experts_.data(), first_experts_on_device_.data(),
                           first_experts_on_device_.size_bytes(), options.stream);
    }
    // Peers write to the workspace as soon as they are through the step.
    state.runtime().synchronize(options.stream);
  } catch (const Error&) {
    failure = std::current_exception();
  }
  state.set_up(
      kMaking, options,
      [&](Step&) {
        if (failure) std::rethrow_exception(failure);
      },
      [] {});
  if (is_new && !state.hosts) workspace->window = group.rendezvous(workspace->shared, options);
  if (!packs_in_one_launch()) group.rendezvous(workspace->local, options);
  preserver_ = std::make_shared<const Suspension::Preserver>(make_preserver());
  state.suspension->add(preserver_);
}

/// The flags and the last routing outlast a suspension. Rows do so if calls come in halves.
Suspension::Preserver ExchangeState::make_preserver() const {
  return [space = workspace, first_experts = first_experts_on_device_,
          local_bytes = routing_bytes(), shared_bytes = layout.payloads[0]](bool has_half_calls) {
    const auto start = [&](std::span<std::byte> whole, std::size_t bytes) {
      return has_half_calls || whole.empty() ? whole : whole.first(bytes);
    };
    return Ranges{start(space->local, local_bytes), start(space->shared, shared_bytes),
                  std::as_writable_bytes(std::span(first_experts.data(), first_experts.size()))};
  };
}

bool ExchangeState::fits_one_launch() const noexcept {
  const auto ranks = static_cast<std::size_t>(group.size());
  return std::max(shape.top_k, ranks) <= kMostParts &&
         ranks * shape.max_tokens * shape.top_k <= kMostEntries;
}

bool ExchangeState::packs_in_one_launch() const noexcept {
  return !GroupAccess::state(group).hosts && fits_one_launch();
}

std::size_t ExchangeState::own_experts() const noexcept {
  if (has_equal_ranks()) return shape.experts / group.size();
  return first_experts_[group.rank() + 1] - first_experts_[group.rank()];
}

std::size_t ExchangeState::shared_bytes() const {
  return layout.control_bytes + workspace->areas.dispatch + workspace->areas.combine;
}

void ExchangeState::make_shared(Stream stream) const {
  const GroupState& state = GroupAccess::state(group);
  workspace->shared = group.allocate<std::byte>(shared_bytes() * (state.hosts ? 2 : 1), stream);
  state.runtime().fill(workspace->shared.data(), {}, layout.control_bytes, stream);
}

const Buffer<std::byte>& ExchangeState::shared() const {
  std::call_once(workspace->is_made, [&] {
    const Runtime& runtime = GroupAccess::state(group).runtime();
    make_shared(runtime.service_stream());
    runtime.synchronize(runtime.service_stream());
  });
  return workspace->shared;
}

Buffer<std::int64_t> ExchangeState::table() const {
  return workspace->local.slice(0, 2 * shape.experts * sizeof(std::int64_t)).as<std::int64_t>();
}

Buffer<std::int64_t> ExchangeState::positions() const {
  const std::size_t bytes = shape.max_tokens * shape.top_k * sizeof(std::int64_t);
  return workspace->local.slice(2 * shape.experts * sizeof(std::int64_t), bytes).as<std::int64_t>();
}

std::size_t ExchangeState::routing_bytes() const {
  return round_up((2 * shape.experts + shape.max_tokens * shape.top_k) * sizeof(std::int64_t),
                  kLinePair);
}

std::byte* ExchangeState::spare_rows() const {
  return workspace->local.data() + routing_bytes();
}

std::size_t ExchangeState::local_bytes() const {
  const std::size_t rows = shape.max_tokens * (packs_in_one_launch() ? 1 : shape.top_k);
  return routing_bytes() + rows * shape.hidden * size_of(shape.type);
}

ExpertWork& ExchangeState::describe(CollectiveCall& call, Order order, std::size_t tokens,
                                    std::size_t capacity) const {
  ExpertWork& work = call.work.set(ExpertWork{});
  work.workspace = shared().data();
  if (call.spans_hosts()) work.outbox = work.workspace + shared_bytes();
  work.first_experts = first_experts_on_device_.data();
  work.rank = call.rank();
  work.ranks = Divisor::of(call.ranks());
  work.experts = static_cast<int>(shape.experts);
  work.experts_each = Divisor::of(has_equal_ranks() ? own_experts() : 1);
  work.top_k = Divisor::of(shape.top_k);
  work.tokens = static_cast<int>(tokens);
  work.capacity = static_cast<int>(capacity);
  work.most_blocks = workspace->most_blocks;
  work.order = order;
  work.major_align = Divisor::of(shape.major_align);
  return work;
}

void ExchangeState::launch(CollectiveCall& call, ExpertWork& work, DataType type,
                           std::size_t columns, std::uint64_t digest) const {
  const Algorithm asked = call.options().algorithm;
  if (!is_open(call.options()) && asked != Algorithm::staged && asked != Algorithm::one_shot) {
    reject_algorithm(asked);
  }
  const bool dispatches = call.work.operation == Operation::dispatch;
  // Two halves need the same blocks, and the CPU's threads may change between them.
  const std::size_t bytes = work.phase != Phase::both ? 0
                                                      : std::size_t{work.cargo[0].row_bytes} *
                                                            work.capacity * shape.top_k;
  const int most_blocks =
      blocks_for(for_local_work(call.geometry()), work.most_blocks, bytes, call.options());
  // Across hosts only the first block's routing of a team would travel.
  const std::size_t least_slice =
      call.geometry().on_gpu && !call.spans_hosts() ? 4 * kKiB : kAlways;
  const Plan plan{Algorithm::staged,
                  dispatches ? dispatch_protocol(work.order) : combine_protocol(work.order),
                  share_among(work, most_blocks, least_slice)};
  work.digest = digest_of(digest_, digest, type, columns, work.order, work.capacity, plan.blocks);
  const SignatureFields fields{.type = type,
                               .count = columns,
                               .shape = digest_of(work.digest, work.phase, workspace->number)};
  if (work.phase == Phase::send) call.group().suspension->note_half_call();
  if (call.spans_hosts()) {
    launch_across_hosts(call, work, fields, plan);
    return;
  }
  call.remote.outputs = {workspace->window->buffer_pointers().data(), workspace->window->offset()};
  if (work.phase == Phase::send) {
    launch_half(call, fields, plan);
  } else {
    call.launch(fields, plan);
  }
}

void launch_half(CollectiveCall& call, SignatureFields fields, const Plan& plan) {
  fields.operation = call.work.operation;
  call.work.signature = sign(fields, plan);
  call.work.type = fields.type;
  call.work.op = fields.op;
  call.launch_unsigned(plan);
}

void check_token_count(std::size_t tokens, std::size_t most, const char* limit) {
  if (tokens > most)
    reject("there are ", tokens, " tokens, but ", limit, " is ", most, "; raise it");
}

void check_combined_type(DataType results, DataType output) {
  if (!is_model_float(output)) {
    reject("the output is ", to_string(output), "; use float32, float16 or bfloat16");
  }
  check_type(output, results, "output");
}

Operand locate_ids(const CollectiveCall& call, const ConstArrayRef& ids, std::size_t entries) {
  const DataType type = ids.type;
  const bool is_usable =
      type == DataType::int32 || type == DataType::uint32 || type == DataType::uint64;
  return locate_array(call, ids, is_usable ? type : DataType::int64, entries, "list of experts");
}

Operand locate_array(const CollectiveCall& call, const ConstArrayRef& array, DataType type,
                     std::size_t count, const char* name) {
  check_type(array.type, type, name);
  check_count(array.count, count, name);
  return call.locate(array, name);
}

}  // namespace symmem::detail::moe

namespace symmem {

using detail::moe::ExchangeState;

ExpertExchange::ExpertExchange(const Group& group, const ExpertOptions& shape,
                               const Options& options)
    : state_(std::make_shared<ExchangeState>(group, shape, options, nullptr)) {}

ExpertExchange::ExpertExchange(std::shared_ptr<const ExchangeState> state) noexcept
    : state_(std::move(state)) {}

ExpertExchange ExpertExchange::with_shape(const ExpertOptions& shape,
                                          const Options& options) const {
  return ExpertExchange(
      std::make_shared<ExchangeState>(state_->group, shape, options, state_->workspace));
}

Buffer<std::int64_t> ExpertExchange::splits_offsets() const {
  return state_->table();
}

ExpertBuffers ExpertExchange::buffers() const {
  const ExpertOptions& shape = state_->shape;
  const detail::moe::WorkspaceLayout& layout = state_->layout;
  const auto rows = [&](std::size_t at, std::size_t row_bytes) {
    return state_->shared().slice(at, state_->group.size() * shape.max_tokens * row_bytes);
  };
  ExpertBuffers all{{rows(layout.payloads[0], shape.hidden * size_of(shape.type))},
                    rows(layout.routes, shape.top_k * sizeof(std::int32_t)).as<std::int32_t>(),
                    rows(layout.weights, shape.top_k * sizeof(float)).as<float>()};
  for (std::size_t index = 1; index < kMostPayloads; ++index) {
    all.payloads[index] = rows(layout.payloads[index], shape.side_bytes[index - 1]);
  }
  return all;
}

}  // namespace symmem
