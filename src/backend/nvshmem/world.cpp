#include "backend/nvshmem/world.hpp"

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <random>

#include "backend/together.hpp"
#include "bootstrap/agreement.hpp"
#include "support/errors.hpp"
#include "support/text.hpp"

namespace symmem::detail::nvshmem {
namespace {

constexpr std::string_view kUseCuda = "use the cuda backend";

bool is_started() {
  return api().nvshmemx_init_status() != kStatusNotStarted;
}

}  // namespace

std::size_t arena_capacity() {
  constexpr const char* kVariable = "SYMMEM_NVSHMEM_ARENA";
  const std::size_t bytes = parse_size(environment(kVariable).value_or("1G"), kVariable);
  if (bytes < Arena::kGranularity) {
    reject(kVariable, " is ", format_size(bytes), ", too small; use a size such as 4G");
  }
  return bytes / Arena::kGranularity * Arena::kGranularity;
}

World& World::get() {
  static World& world = *new World;  // Outlives static objects that hold buffers.
  return world;
}

std::vector<int> World::join(Step& step, const MapperContext& context) {
  if (context.team.is_threads() && context.team.size() > 1) {
    fail(ErrorCode::unavailable, "NVSHMEM has one rank to a process; for threads, ", kUseCuda);
  }
  const std::scoped_lock lock(mutex_);
  together(step, [&] {
    if (is_broken_) {
      fail(ErrorCode::unavailable, "NVSHMEM has failed in this process, and cannot recover; ",
           kUseCuda);
    }
    if (arena() != nullptr && arena()->gpu().index() != context.device.index()) {
      reject("NVSHMEM runs on CUDA device ", arena()->gpu().index(),
             " in this process, and serves only one; pass that device, or ", kUseCuda);
    }
  });
  require_agreement(step, "NVSHMEM",
                    arena() != nullptr ? concat("that of job ", identity_)
                                       : concat("version ", api().version,
                                                is_started() ? ", running" : ", not started"),
                    "form the first nvshmem group of all processes, in the same state");
  if (arena() == nullptr) {
    const std::size_t capacity = arena_capacity();
    check_before_start(step, context, capacity);
    start(step, context);
    reserve_arena(step, context, capacity);
  }
  return gather_values(step, api().nvshmem_my_pe());
}

/// NVSHMEM would answer each of these with a hang, or by ending the process.
void World::check_before_start(Step& step, const MapperContext& context,
                               std::size_t capacity) const {
  require_agreement(step, "SYMMEM_NVSHMEM_ARENA", concat(capacity, " bytes"),
                    "set it alike on every rank");
  const cu::Gpu& gpu = cu::Gpu::get(context.device.index());
  const auto sharers = std::ranges::count(gather_values(step, gpu.uuid()), gpu.uuid());
  together(step, [&] {
    if (is_started() && api().nvshmem_n_pes() != context.team.size()) {
      fail(ErrorCode::unavailable, "NVSHMEM is running with ", api().nvshmem_n_pes(),
           " PEs, but this group has ", context.team.size(),
           " ranks; form the first nvshmem group of all PEs, then take subgroups");
    }
    if (const std::size_t free = gpu.free_memory(); capacity > free / sharers) {
      fail(ErrorCode::out_of_memory, "an arena of ", format_size(capacity), " for each of ",
           sharers, " ranks does not fit the ", format_size(free), " free on CUDA device ",
           gpu.index(), "; set SYMMEM_NVSHMEM_ARENA lower");
    }
  });
}

/// If NVSHMEM is running, the same call ignores its arguments and takes a reference, so that
/// whoever started it cannot finalise it under us.
void World::start(Step& step, const MapperContext& context) {
  UniqueId id;
  if (!is_started()) {
    // Our ranks all map each other. A network transport would bring a thread that crashes at exit
    // unless NVSHMEM is finalised.
    ::setenv("NVSHMEM_REMOTE_TRANSPORT", "none", 0);  // NOLINT(concurrency-mt-unsafe)
    // It would load an NCCL, perhaps not the process's, for collectives that we never call.
    ::setenv("NVSHMEM_DISABLE_NCCL", "1", 0);  // NOLINT(concurrency-mt-unsafe)
    together(step, [&] {
      const cu::ContextScope scope(cu::Gpu::get(context.device.index()));
      if (context.team.rank() == 0) SYMMEM_NVSHMEM(nvshmemx_get_uniqueid, &id);
    });
    id = gather_values(step, id).front();
  }
  run(step, context, "starting NVSHMEM",
      [id, rank = context.team.rank(), size = context.team.size()] {
        // NVSHMEM keeps pointers to both.
        static UniqueId kept_id;
        static InitAttributes attributes;
        kept_id = id;
        SYMMEM_NVSHMEM(nvshmemx_set_attr_uniqueid_args, rank, size, &kept_id, &attributes);
        SYMMEM_NVSHMEM(nvshmemx_hostlib_init_attr, kInitWithUniqueId, &attributes);
        // That succeeds even if the GPU's part failed; the next call would then end the process.
        if (api().nvshmemx_init_status() >= kStatusReady) return;
        fail(ErrorCode::system, "NVSHMEM could not set up its GPU; NVSHMEM_DEBUG=INFO says why");
      });
}

void World::reserve_arena(Step& step, const MapperContext& context, std::size_t capacity) {
  const int pes = context.team.size();
  const auto base = std::make_shared<void*>();
  run(step, context, "nvshmem_malloc", [base, capacity, pes] {
    *base = api().nvshmem_malloc(Arena::bytes_needed(capacity, pes));
    if (*base != nullptr) return;
    fail(ErrorCode::out_of_memory, "NVSHMEM cannot allocate an arena of ", format_size(capacity),
         "; set SYMMEM_NVSHMEM_ARENA lower, or NVSHMEM_SYMMETRIC_SIZE higher");
  });
  is_broken_ = true;  // Only a collective call could give that memory back.
  std::unique_ptr<Arena> made;
  together(step, [&] {
    made = std::make_unique<Arena>(cu::Gpu::get(context.device.index()),
                                   static_cast<std::byte*>(*base), capacity, api().nvshmem_my_pe(),
                                   pes);
  });
  identity_ = gather_values(step, std::random_device()()).front();
  arena_ = made.release();
  is_broken_ = false;
}

TeamHandle World::team_of(Step& step, const MapperContext& context, const std::vector<int>& pes) {
  if (std::ssize(pes) == api().nvshmem_n_pes()) return kTeamWorld;
  std::vector<int> members = pes;
  std::ranges::sort(members);
  const std::scoped_lock lock(mutex_);
  if (std::ranges::count(gather_values(step, teams_.contains(members)), false) == 0) {
    return teams_.at(members);
  }
  TeamConfig config;
  together(step, [&] {
    if (api().nvshmemx_init_status() == kStatusLimited) {
      fail(ErrorCode::unavailable, "NVSHMEM makes no teams while PEs share a GPU");
    }
    const cu::ContextScope scope(arena()->gpu());
    if (context.team.rank() == 0) SYMMEM_NVSHMEM(nvshmemx_team_get_uniqueid, &config.id);
  });
  config.id = gather_values(step, config.id).front();
  const auto team = std::make_shared<TeamHandle>(kTeamInvalid);
  const auto status = std::make_shared<int>();
  const auto index = std::ranges::find(members, pes[context.team.rank()]) - members.begin();
  run(step, context, "nvshmemx_team_init", [=, size = context.team.size()]() mutable {
    *status = api().nvshmemx_team_init(team.get(), &config, kTeamConfigHasId, size,
                                       static_cast<int>(index));
  });
  // Running out of teams leaves NVSHMEM intact.
  together(step, [&] { check(*status, "nvshmemx_team_init"); });
  return teams_[members] = *team;
}

void World::run(Step& step, const MapperContext& context, const char* name,
                std::function<void()> call) {
  is_broken_ = true;
  const cu::Gpu& gpu = cu::Gpu::get(context.device.index());
  run_vendor_collective(step, context.timeout, name, [&gpu, call = std::move(call)](const auto&) {
    const cu::ContextScope scope(gpu);
    call();
  });
  is_broken_ = false;
}

}  // namespace symmem::detail::nvshmem
