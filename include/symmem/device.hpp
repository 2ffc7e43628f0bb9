#pragma once

// Everything that a communication kernel needs. Header-only; compiles with g++ and nvcc.

#include <symmem/device/epochs.hpp>
#include <symmem/device/machine.hpp>
#include <symmem/device/multimem.hpp>
#include <symmem/device/packets.hpp>
#include <symmem/device/signals.hpp>
#include <symmem/device/wait.hpp>
#include <symmem/device/window_view.hpp>
