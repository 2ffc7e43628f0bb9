#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

#include "bootstrap/shm/control_page.hpp"
#include "bootstrap/team.hpp"
#include "bootstrap/transport.hpp"

// A step is a series of rounds, in each of which every rank sends one frame to every other:
//
//   opening   All have arrived, at a step of the same name. Nothing large and no descriptor is sent
//             before, so a late rank cannot make the others fill the kernel's buffers.
//   data      One round for each gather of the body. If all of the first's messages are short, they
//             travel with the opening.
//   closing   Every body has returned, so the step has succeeded on all ranks.
//
// A rank that fails sends a cancellation in place of its next frame. Every rank that receives one
// passes it on before it throws, so no rank hears of an exit before it hears of the cause.
namespace symmem::detail {

/// One rank's end of a team's steps.
struct StepContext {
  Transport* transport;
  const ControlPage& control;
  int rank;
  /// The number of the current or next step. Frames of earlier steps are stale.
  std::uint64_t step = 0;
};

/// See Team::run_step. One call at a time for each context.
void run_step(StepContext& context, std::string_view name, const StepOptions& options,
              const std::function<void(Step&)>& body);

}  // namespace symmem::detail
