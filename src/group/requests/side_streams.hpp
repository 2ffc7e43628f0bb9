#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "group/requests/progress.hpp"
#include "group/requests/started_calls.hpp"
#include "protocol/operations.hpp"
#include "runtime/runtime.hpp"

namespace symmem::detail {

class StreamRequest;

/// Where a GPU group's requests run: each lane has one stream for its started collectives and one
/// for its messages, made at first use. More would share the device's few hardware queues with the
/// caller's, where a kernel that waits can hold up the very work that it waits for.
class SideStreams final : public Activity {
 public:
  using SharedEvent = std::shared_ptr<Event>;

  struct Side {
    std::shared_ptr<CUstream_st> stream;
    std::atomic<std::uint64_t> started = 0;
    /// The latest request that a stream of the caller's waits for.
    std::uint64_t awaited = 0;
    // Of the capture that the stream last joined: how many requests have not been waited for, and
    // where the stream ends.
    std::uint64_t capture = 0;
    int unjoined = 0;
    SharedEvent end;
  };

  explicit SideStreams(GroupState& group);

  std::shared_ptr<RequestState> start(const CallBody& body, const Options& options);

  [[nodiscard]] Side& side(int lane, Scope scope);
  /// A recycled event, at the end of what the stream holds now.
  [[nodiscard]] SharedEvent mark(Stream stream);
  /// Runs driver calls without which the lane's order would be lost, so an error fails the group.
  void enqueue(const std::function<void()>& calls) const;

  /// Has the progress thread poll the request until it is done.
  void watch(std::shared_ptr<RequestState> request);
  Pace advance() override;
  void stop(const Error& cause) override;

  /// For the fields of the sides.
  std::mutex mutex;

 private:
  class Collective;
  struct Spares {
    std::mutex mutex;
    std::vector<std::unique_ptr<Event>> events;
  };

  GroupState& group_;
  Progress& progress_;
  std::vector<std::array<Side, 2>> sides_;
  std::shared_ptr<Spares> spares_ = std::make_shared<Spares>();
  std::vector<std::shared_ptr<RequestState>> watched_;
};

/// A request whose work is on a side stream.
class StreamRequest : public RequestState {
 public:
  StreamRequest(GroupState& group, const Options& options);

  void poll() final;
  void block(std::optional<Duration> timeout) final;
  void wait(const Group& group, std::optional<Stream> stream) final;
  bool cancel() final { return false; }
  void watch(const Group& group, std::function<void()> callback) final;

  /// After its work, on the side stream.
  SideStreams::SharedEvent end;

 protected:
  [[nodiscard]] virtual bool has_ended() { return end->is_reached(); }
  virtual void hold_back(const Group& group, Stream stream, bool is_first_wait) = 0;

  GroupState& group_;
  const Options options_;
  const std::uint64_t capture_;

 private:
  void check_not_captured() const;

  std::atomic<bool> has_been_waited_for_ = false;
};

}  // namespace symmem::detail
