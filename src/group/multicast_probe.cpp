#include "group/multicast_probe.hpp"

#include <array>
#include <span>
#include <vector>

#include "backend/together.hpp"
#include "group/group_state.hpp"
#include "protocol/common.hpp"
#include "support/errors.hpp"

namespace symmem::detail {
namespace {

using Values = std::array<float, 4>;

Values values_of(int rank) {
  const auto number = static_cast<float>(rank + 1);
  return {number, 1, -2 * number, number * number};
}

}  // namespace

std::string probe_multicast(Step& step, GroupState& group) {
  const Lane& lane = (*group.lanes)[0];
  if (lane.multicast == nullptr) return group.lanes->mapping().multicast_reason;

  // The staging area holds this rank's values, then the sum as each rank has sent it.
  const std::size_t staging = group.executor->geometry().layout.staging;
  const Runtime& gpu = group.runtime();
  std::vector<Values> slots(1 + group.size);
  slots.front() = values_of(group.rank);
  const auto write = [&] {
    gpu.copy_now(slots.data(), lane.own + staging, slots.size() * sizeof(Values));
  };
  const auto sum = [&] {
    Call call{};
    call.type = DataType::float32;
    call.multicast_input = lane.multicast + staging;
    call.multicast_output = lane.multicast + staging + (1 + group.rank) * sizeof(Values);
    call.bytes = sizeof(Values);
    call.lane = lane.own;
    call.watch = group.watch({});
    if (group.executor->run(protocols::multicast_probe, call, {}, 1, gpu.service_stream()))
      group.wait_for_queued_calls();
  };
  const auto compare = [&] {
    gpu.copy_now(lane.own + staging, slots.data(), slots.size() * sizeof(Values));
    Values expected{};
    for (int rank = 0; rank < group.size; ++rank) {
      for (std::size_t i = 0; i < expected.size(); ++i) expected[i] += values_of(rank)[i];
    }
    for (int rank = 0; rank < group.size; ++rank) {
      if (slots[1 + rank] != expected) fail(ErrorCode::system, "rank ", rank, " sent a wrong sum");
    }
  };
  try {
    together(step, write);
    together(step, sum);
    together(step, compare);
  } catch (const Error& error) {
    return concat("the multicast self-test failed ", error.what());
  }
  return "";
}

}  // namespace symmem::detail
