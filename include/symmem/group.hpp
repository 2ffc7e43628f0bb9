#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include <symmem/buffer.hpp>
#include <symmem/cpu_threads.hpp>
#include <symmem/error.hpp>
#include <symmem/export.hpp>
#include <symmem/pool.hpp>
#include <symmem/store.hpp>
#include <symmem/types.hpp>
#include <symmem/window.hpp>

namespace symmem {
namespace detail {
class GroupState;
class ThreadHub;
struct GroupAccess;
}  // namespace detail

struct GroupOptions {
  Device device = {};
  /// `automatic` follows SYMMEM_BACKEND, then TORCH_SYMMMEM, then takes the best for the device.
  Backend backend = Backend::automatic;
  /// How long one wait may last; if unset, SYMMEM_TIMEOUT, else ten minutes.
  std::optional<Duration> timeout = std::nullopt;
  /// How many collectives may be in flight at once, each on its own stream or thread.
  int lanes = 1;
  std::size_t signal_pad_bytes = 9216;
  /// Tells apart groups that the same ranks form at the same moment.
  std::string name = {};
  /// Called once, on a library thread, when the group fails. For code that only replays graphs.
  /// It must not close the group or drop the last copy of it.
  std::function<void(const Error&)> on_failure = {};
  /// An ncclComm_t of the same ranks, for the nccl backend to use in place of making its own.
  /// Call close() before destroying it.
  void* nccl_communicator = nullptr;
  /// For a group on the host.
  CpuThreads cpu_threads = {};
  /// `multicast` or `engine` lets the switch, or NCCL across hosts, take the large all-reduces of
  /// floats, in an order that is not fixed. If unset, SYMMEM_SUM_ALGORITHM, else `automatic`.
  std::optional<Algorithm> sum_algorithm = std::nullopt;
};

/// What becomes of the values in the buffers of a group that is suspended.
enum class Contents : std::uint8_t {
  discard,  ///< They are unspecified after resume().
  keep,     ///< They wait in host memory.
};

/// Where threads of one process meet, each as one rank. Copies refer to the same place.
class SYMMEM_API ThreadWorld {
 public:
  explicit ThreadWorld(int size);

 private:
  friend class Group;
  std::shared_ptr<detail::ThreadHub> hub_;
};

/// Ranks that share memory within each host, and reach the other hosts through an engine. Forming
/// one is collective, and succeeds on all ranks or fails on all.
/// Copies refer to the same group; the rank leaves it with the last copy or window, or at close().
class SYMMEM_API Group {
 public:
  /// The ranks started by `symmem run`, torchrun, mpirun or srun; one rank without a launcher.
  static Group from_environment(const GroupOptions& options = {});
  static Group from_store(Store& store, int rank, int size, const GroupOptions& options = {});
  /// The same. A group across hosts keeps the store, and uses it from a thread of its own too: to
  /// hear of a failure on another host, and to shrink().
  static Group from_store(const std::shared_ptr<Store>& store, int rank, int size,
                          const GroupOptions& options = {});
  static Group from_threads(const ThreadWorld& world, int rank, const GroupOptions& options = {});

  Group(const Group&) = default;
  Group& operator=(const Group&) = default;
  ~Group() = default;

  /// A group of the listed ranks, numbered in that order, with this group's options. Only those
  /// ranks call it, and this group may have failed.
  [[nodiscard]] Group subgroup(std::span<const int> ranks) const;
  /// How survivors go on: a group of the ranks that call this, in their present order and with this
  /// group's options. All get the same one, also if more ranks die meanwhile. A live rank that has
  /// not called within `patience`, by default the group's timeout, is left out, and its own call
  /// throws. This group fails, if it has not already.
  [[nodiscard]] Group shrink(std::optional<Duration> patience = std::nullopt) const;

  /// The subgroup() of the ranks on this rank's host.
  [[nodiscard]] Group local_team() const;
  /// The subgroup() of the ranks that have this rank's place on their hosts, in host order.
  [[nodiscard]] Group cross_team() const;

  [[nodiscard]] int rank() const noexcept;
  [[nodiscard]] int size() const noexcept;
  /// Each rank's number in the group that this one was first split from.
  [[nodiscard]] std::span<const int> global_ranks() const noexcept;
  /// Each rank's host. Hosts are numbered from 0, in the order of their first ranks.
  [[nodiscard]] std::span<const int> hosts() const noexcept;
  /// What carries data between the hosts: "mpi", "nccl" or "gloo". Empty on one host.
  [[nodiscard]] std::string_view engine() const noexcept;
  [[nodiscard]] Device device() const noexcept;
  [[nodiscard]] Backend backend() const noexcept;
  /// Why backend() was chosen, for people.
  [[nodiscard]] std::string_view backend_reason() const noexcept;
  /// The ncclComm_t of a group on the nccl backend and on one host, else null. One that the group
  /// made is non-blocking, and ends with the group.
  [[nodiscard]] void* nccl_communicator() const noexcept;

  /// The pool behind allocate().
  [[nodiscard]] Pool pool() const;
  /// Local: never waits for a peer. See Pool::allocate.
  template <class T>
  [[nodiscard]] Buffer<T> allocate(std::size_t count, Stream stream = nullptr) const {
    return pool().template allocate<T>(count, stream);
  }

  /// Pairs the ranks' buffers, wherever each lies. Collective the first time for an allocation, and
  /// a local look-up while that lives. Collectives then use the buffer without copies, whether or
  /// not the window is kept.
  template <class T>
  Window<T> rendezvous(const Buffer<T>& buffer, const Options& options = {}) const {
    return Window<T>(rendezvous_bytes(buffer.bytes_, options));
  }

  /// Collective. Registers the pool's segments with this group, those made later too.
  void register_pool(const Pool& pool, Registration registration,
                     NewSegments new_segments = NewSegments::deferred,
                     const Options& options = {}) const;
  /// Collective. Waits for this rank's queued calls, and undoes register_pool().
  void deregister_pool(const Pool& pool, const Options& options = {}) const;
  /// Collective. Registers the segments that a registered pool has made since.
  void sync_pool(const Pool& pool, const Options& options = {}) const;
  /// Collective. Gives a registered pool room for `bytes`, registered: for use in graph capture.
  void reserve(const Pool& pool, std::size_t bytes, const Options& options = {}) const;
  /// How the segment that holds `address` is registered with this group, if it is.
  [[nodiscard]] std::optional<Registration> registration_of(const void* address) const;

  /// Collective. Waits for the device, and gives back the memory of the group's scratch, of its
  /// pool, and of each segment that it maps once all groups that map that are suspended. The
  /// addresses stay. Until resume(), calls throw, and nothing may touch a buffer or replay a graph.
  void suspend(Contents contents = Contents::discard, const Options& options = {}) const;
  /// Collective. Every pointer, window and captured graph works again. If a rank has too little
  /// memory, all throw, stay suspended, and can try again. Each of the two does nothing if
  /// repeated.
  void resume(const Options& options = {}) const;
  [[nodiscard]] bool is_suspended() const noexcept;

  /// Throws the group's failure, if it has one. Does not wait for the GPU.
  void check() const;
  /// Waits for the stream's work, then check(). GPU results are valid once this returns.
  void synchronize(Stream stream = nullptr) const;
  /// Fails the group and ends its waits on every rank. Safe from any thread.
  void abort(std::string_view reason = {}) const;
  /// Waits for this rank's queued calls, cancels the requests that nothing waits for, and leaves
  /// the group. Closing twice is harmless.
  void close() const;

 private:
  friend struct detail::GroupAccess;
  explicit Group(std::shared_ptr<detail::GroupState> state) noexcept;
  [[nodiscard]] detail::WindowBase rendezvous_bytes(const detail::Bytes& bytes,
                                                    const Options& options) const;

  std::shared_ptr<detail::GroupState> state_;
};

/// The rank that a launcher gave this process on its machine, for choosing a GPU; 0 without one.
SYMMEM_API int local_rank();

}  // namespace symmem
