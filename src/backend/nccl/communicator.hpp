#pragma once

#include <sys/types.h>

#include <atomic>
#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <string_view>

#include "backend/backend.hpp"
#include "backend/nccl/nccl_api.hpp"
#include "runtime/cuda/gpu.hpp"

namespace symmem::detail::nccl {

/// A group's ncclComm_t and what is registered with it.
///
/// Each rank places a window in NCCL's address space by itself, so the places agree only if all
/// hold the same windows whenever one is added. A window therefore stays registered until a
/// collective step finds that no rank uses it.
class Communicator final : public Registry, public std::enable_shared_from_this<Communicator> {
 public:
  /// Marks a registration as in use, and keeps the communicator alive.
  using Use = std::shared_ptr<const void>;

  struct Window {
    /// Null if NCCL has no symmetric memory for these GPUs.
    WindowHandle handle;
    Use use;
  };

  Communicator(const cu::Gpu& gpu, Duration timeout) noexcept;
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  ~Communicator();

  /// Collective. Makes a communicator, or borrows the one in the context.
  void open(Step& step, const MapperContext& context);
  /// Undoes every registration with a borrowed communicator, which its owner may then destroy.
  void give_back() noexcept override;
  /// From now on only set-up steps call NCCL. The last registrations end with the communicator.
  void expect_sudden_end() noexcept override { may_be_gone_ = true; }

  [[nodiscard]] void* communicator() const noexcept override { return comm_; }
  [[nodiscard]] bool is_borrowed() const noexcept override { return is_borrowed_; }
  /// The same number on every rank.
  [[nodiscard]] std::uint64_t window_of(const Segment& segment) const override;

  /// Collective. Nothing if the ranks' segments, of which some may be null, cannot be one window.
  [[nodiscard]] std::optional<Window> register_window(Step& step,
                                                      const std::shared_ptr<Segment>& segment);
  [[nodiscard]] Use register_locally(const std::shared_ptr<Segment>& segment) override;
  void collect(Step& step) override;

  /// Collective. Makes an NCCL call that may wait for the peers, under the deadline. `call` must
  /// own all that it uses, this object excepted.
  void run(Step& step, const char* name, std::function<Result()> call);

 private:
  struct Record {
    std::shared_ptr<Segment> segment;
    /// The same on every rank; 0 for a local registration.
    std::uint64_t number = 0;
    WindowHandle window = nullptr;
    void* local_handle = nullptr;
    std::weak_ptr<const void> use = {};
  };

  void create(Step& step, const Team& team);
  void borrow(Step& step, const Team& team, Comm comm);
  [[nodiscard]] Result state() const noexcept;
  [[nodiscard]] bool is_idle() const noexcept;
  void require_usable() const;
  [[nodiscard]] Use use(Record& record);
  Result deregister(const Record& record) const noexcept;
  void deregister_all() noexcept;

  const cu::Gpu& gpu_;
  Duration timeout_;
  pid_t process_;
  Comm comm_ = nullptr;
  bool is_borrowed_ = false;
  bool may_be_gone_ = false;
  /// Whether a call was still in progress when its step gave up.
  std::atomic<bool> has_abandoned_call_ = false;
  /// Calls that have not returned; they outlast their step only if it failed.
  std::atomic<int> calls_ = 0;
  /// A list, since NCCL's own thread writes a window's handle into its record.
  std::list<Record> records_;
  std::uint64_t windows_made_ = 0;
};

}  // namespace symmem::detail::nccl
