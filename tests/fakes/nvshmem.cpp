// A fake libnvshmem_host.so.3: start-up, the heap, pointers and teams.

#include <deque>
#include <optional>

#include "backend/nvshmem/nvshmem_api.hpp"
#include "fakes/gpu_memory.hpp"
#include "support/rounding.hpp"

namespace symmem::detail::nvshmem {

#define SYMMEM_DECLARE(Returned, name, ...) extern "C" Returned name(__VA_ARGS__);
SYMMEM_NVSHMEM_FUNCTIONS(SYMMEM_DECLARE)
#undef SYMMEM_DECLARE

namespace {

using fake::demand;

/// On a thread without a context, the real library's CUDA runtime would open one on GPU 0.
bool is_sabotaged(std::string_view function) {
  fake::device_in_use();
  return fake::is_sabotaged(function);
}

constexpr int kInternalError = 7;
constexpr int kStatusBootstrapped = 1;
constexpr std::size_t kHeapBytes = std::size_t{16} << 30;

struct PeTeam {
  PeTeam(fake::FileName name, int index, int size) : meeting(name, index, size) {}

  fake::Meeting meeting;
  std::optional<fake::MulticastRange> multicast;
};

struct Library {
  std::atomic<int> status = kStatusNotStarted;
  int device = 0;
  /// By handle; the first is the world.
  std::deque<PeTeam> teams;
  /// Every PE's heap, one after another.
  std::optional<fake::AddressRange> heaps;
  /// The sizes of the allocations, by offset.
  std::map<std::size_t, std::size_t> allocations;
  std::size_t used = 0;

  [[nodiscard]] fake::Meeting& world() { return teams.at(kTeamWorld).meeting; }
  [[nodiscard]] std::byte* heap(int pe) const { return heaps->data() + pe * kHeapBytes; }
  [[nodiscard]] std::size_t offset_of(const void* address) {
    return static_cast<const std::byte*>(address) - heap(world().rank);
  }

  void add_multicast(PeTeam& team) {
    if (status != kStatusReady || team.meeting.size < 2) return;
    if (fake::variable("SYMMEM_FAKE_MULTICAST", 0) == 0 || !fake::has_multicast_slot()) return;
    if (fake::variable("NVSHMEM_DISABLE_NVLS", 0) != 0) return;
    team.multicast.emplace(team.meeting, kHeapBytes);
    for (const auto& [offset, bytes] : allocations) {
      team.multicast->bind(offset, heap(world().rank) + offset, bytes);
    }
    team.meeting.barrier();
  }
};

Library& library() {
  return fake::singleton<Library>();
}

Library& running() {
  demand(library().status >= kStatusReady, "NVSHMEM is used only once it has started");
  return library();
}

Library& running_with_teams() {
  demand(running().status != kStatusLimited, "no team is made while PEs share a GPU");
  return library();
}

template <class Id>
fake::FileName name_in(const Id& id) {
  fake::FileName name{};
  std::memcpy(&name, &id, sizeof(name));
  return name;
}

template <class Id>
int announce(const char* function, Id& id) {
  if (is_sabotaged(function)) return kInternalError;
  const fake::FileName name = fake::Meeting::announce();
  std::memcpy(&id, &name, sizeof(name));
  return 0;
}

}  // namespace

extern "C" void nvshmemx_vendor_get_version_info(int* major, int* minor, int* patch) {
  const int version = fake::variable("SYMMEM_FAKE_NVSHMEM_VERSION", 30405);
  *major = version / 10000;
  *minor = version / 100 % 100;
  *patch = version % 100;
}

int nvshmemx_init_status() {
  return library().status;
}

int nvshmemx_get_uniqueid(UniqueId* id) {
  demand(id->version == 0x10080, "an id's version is set beforehand");
  return announce(__func__, id->bytes);
}

int nvshmemx_set_attr_uniqueid_args(int rank, int size, const UniqueId* id,
                                    InitAttributes* attributes) {
  if (is_sabotaged(__func__)) return kInternalError;
  attributes->arguments.unique_id.id = id;
  attributes->arguments.unique_id.rank = rank;
  attributes->arguments.unique_id.size = size;
  return 0;
}

int nvshmemx_hostlib_init_attr(unsigned flags, InitAttributes* attributes) {
  Library& state = library();
  const bool fails = is_sabotaged(__func__);
  if (state.status != kStatusNotStarted) return fails ? kInternalError : 0;
  const UniqueIdArguments& arguments = attributes->arguments.unique_id;
  demand(flags == kInitWithUniqueId && attributes->version == 0x10090 &&
             attributes->arguments.version == 0x10080 && arguments.version == 0x10018,
         "the attributes' versions are set beforehand");
  demand(fake::variable("NVSHMEM_DISABLE_NCCL", 0) != 0, "NVSHMEM loads no NCCL of its own");
  state.device = fake::device_in_use();
  state.teams.emplace_back(name_in(arguments.id->bytes), arguments.rank, arguments.size);
  state.world().barrier();
  state.status = kStatusBootstrapped;
  if (fails) return 0;  // As the real one does when the GPU's part fails.
  state.heaps.emplace(kHeapBytes * arguments.size);
  state.status = fake::is_a_gpu_shared(state.world()) ? kStatusLimited : kStatusReady;
  state.add_multicast(state.teams.front());
  return 0;
}

int nvshmem_my_pe() {
  return library().world().rank;
}

int nvshmem_n_pes() {
  return library().world().size;
}

void* nvshmem_malloc(std::size_t wanted) {
  Library& state = running();
  demand(fake::device_in_use() == state.device, "NVSHMEM stays on one device");
  if (is_sabotaged(__func__) || wanted > kHeapBytes - state.used) return nullptr;
  fake::Meeting& world = state.world();
  for (const std::size_t theirs : world.all_gather(wanted)) {
    demand(theirs == wanted, "all PEs allocate one size");
  }
  // The real heap aligns to 512 bytes, no more.
  constexpr std::size_t kLead = 512;
  const std::size_t bytes = round_up(kLead + wanted, fake::kGranularity);
  const std::size_t offset = std::exchange(state.used, state.used + bytes);
  std::byte* own = state.heap(world.rank) + offset;
  state.heaps->map_new(world.rank * kHeapBytes + offset, bytes);
  const auto names = world.all_gather(fake::name_of_allocation(own, bytes));
  for (int pe = 0; pe < world.size; ++pe) {
    if (pe != world.rank) state.heaps->map(pe * kHeapBytes + offset, bytes, names[pe]);
  }
  for (PeTeam& team : state.teams) {
    if (team.multicast) team.multicast->bind(offset, own, bytes);
  }
  state.allocations[offset] = bytes;
  world.barrier();
  return own + kLead;
}

void* nvshmem_ptr(const void* address, int pe) {
  Library& state = running();
  demand(pe >= 0 && pe < state.world().size, "a PE's number is in range");
  if (is_sabotaged(__func__) || state.offset_of(address) >= state.used) return nullptr;
  return state.heap(pe) + state.offset_of(address);
}

void* nvshmemx_mc_ptr(TeamHandle team, const void* address) {
  const auto& multicast = running().teams.at(team).multicast;
  if (is_sabotaged(__func__) || !multicast) return nullptr;
  return multicast->data() + library().offset_of(address);
}

int nvshmemx_team_get_uniqueid(std::uint64_t* id) {
  running_with_teams();
  return announce(__func__, *id);
}

int nvshmemx_team_init(TeamHandle* handle, TeamConfig* config, long mask, int size, int index) {
  Library& state = running_with_teams();
  demand(config->version == 0x20040 && (mask & kTeamConfigHasId) != 0, "a team has a unique id");
  const bool fails = is_sabotaged(__func__);
  state.add_multicast(state.teams.emplace_back(name_in(config->id), index, size));
  *handle = fails ? kTeamInvalid : static_cast<TeamHandle>(state.teams.size()) - 1;
  return fails ? kInternalError : 0;
}

}  // namespace symmem::detail::nvshmem
