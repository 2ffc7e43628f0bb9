#pragma once

#include <functional>

#include "fakes/cuda/call.hpp"

// What the rest of the fake driver needs of streams. Callers hold the driver's mutex.
namespace symmem::fake {

/// Has the stream's thread run `work`, without the mutex, or records it if the stream is capturing.
void enqueue(Stream stream, std::function<void()> work);

[[nodiscard]] bool is_capturing(Stream stream);
[[nodiscard]] int device_of(Stream stream);

/// Both give up the mutex while they wait.
void wait_for_stream(Stream stream);
void wait_for_device(int device);

/// For calls that CUDA deems unsafe during a capture: unless the thread has relaxed its capture
/// mode, refuses the call and spoils the captures that forbid it.
void refuse_during_capture();

}  // namespace symmem::fake
