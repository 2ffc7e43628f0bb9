#pragma once

#include <cstddef>
#include <cstdint>

#include <symmem/backend.hpp>

// Each entry is a function's result, name and parameters. A test compares this file with NVSHMEM's
// headers.
// clang-format off
#define SYMMEM_NVSHMEM_FUNCTIONS(X)                                                       \
  X(int, nvshmemx_init_status)                                                            \
  X(int, nvshmemx_get_uniqueid, UniqueId*)                                                \
  X(int, nvshmemx_set_attr_uniqueid_args, int, int, const UniqueId*, InitAttributes*)     \
  X(int, nvshmemx_hostlib_init_attr, unsigned, InitAttributes*)                           \
  X(int, nvshmem_my_pe)                                                                   \
  X(int, nvshmem_n_pes)                                                                   \
  X(void*, nvshmem_malloc, std::size_t)                                                   \
  X(void*, nvshmem_ptr, const void*, int)                                                 \
  X(void*, nvshmemx_mc_ptr, TeamHandle, const void*)                                      \
  X(int, nvshmemx_team_get_uniqueid, std::uint64_t*)                                      \
  X(int, nvshmemx_team_init, TeamHandle*, TeamConfig*, long, int, int)
// clang-format on

namespace symmem::detail::nvshmem {

/// As 10000 * major + 100 * minor + patch.
inline constexpr int kOldest = 30309;

using TeamHandle = std::int32_t;
inline constexpr TeamHandle kTeamWorld = 0;
inline constexpr TeamHandle kTeamInvalid = -1;
inline constexpr long kTeamConfigHasId = 2;

inline constexpr unsigned kInitWithUniqueId = 8;

inline constexpr int kStatusNotStarted = 0;
inline constexpr int kStatusReady = 2;
/// PEs share a GPU without MPS: making a team would end the process.
inline constexpr int kStatusLimited = 3;

/// How NVSHMEM's structs state their version.
constexpr int stamp(int version, std::size_t bytes) {
  return (version << 16) + static_cast<int>(bytes);
}

struct UniqueId {
  int version = stamp(1, sizeof(UniqueId));
  char bytes[124] = {};
};

struct UniqueIdArguments {
  int version = stamp(1, sizeof(UniqueIdArguments));
  const UniqueId* id = nullptr;
  int rank = -1;
  int size = -1;
};

struct InitArguments {
  int version = stamp(1, sizeof(InitArguments));
  UniqueIdArguments unique_id;
  char reserved[96] = {};
};

struct InitAttributes {
  int version = stamp(1, sizeof(InitAttributes));
  void* mpi_communicator = nullptr;
  InitArguments arguments;
};

struct TeamConfig {
  int version = stamp(2, sizeof(TeamConfig));
  int contexts = -1;
  std::uint64_t id = 0;
  char reserved[48] = {};
};

struct Api {
  int version = 0;
#define SYMMEM_DECLARE(Returned, name, ...) Returned (*name)(__VA_ARGS__) = nullptr;
  SYMMEM_NVSHMEM_FUNCTIONS(SYMMEM_DECLARE)
#undef SYMMEM_DECLARE
};

/// Looks at the library, and leaves it loaded only if it was. Says nothing about GPUs.
BackendInfo inspect_library();

/// Loads the library for good. Throws `unavailable` if it cannot be used.
const Api& api();

/// Throws unless the status is 0.
void check(int status, const char* function);

}  // namespace symmem::detail::nvshmem

#define SYMMEM_NVSHMEM(function, ...)                                                      \
  ::symmem::detail::nvshmem::check(::symmem::detail::nvshmem::api().function(__VA_ARGS__), \
                                   #function)
