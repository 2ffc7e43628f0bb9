#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <variant>

#include <symmem/symmem.hpp>

#include "abi.hpp"

// The operations' usual case, in which every tensor is plain and contiguous.
namespace symmem::torch {

/// An absent tensor is a Tensor, and an absent number the monostate.
using Argument = std::variant<std::monostate, Tensor, std::string, std::int64_t, double>;
using Arguments = std::span<const Argument>;
/// The new tensors that an operation gives.
using Results = std::array<Tensor, 3>;

/// Gives the device that it ran on. In any but the usual case it gives nothing and has done
/// nothing, so that Python, which converts and refuses for all front ends, takes the call.
using FastPath = std::optional<Device> (*)(Arguments arguments, Results& results);

/// That of the operation of torch.ops.symmem with this name.
FastPath fast_path_of(const std::string& name);

/// From now on the fast paths use it for that shape, until the group is forgotten.
void remember_exchange(const std::string& group_name, Device device, const ExpertOptions& shape,
                       const ExpertExchange& exchange);
void forget_group(const std::string& name);

}  // namespace symmem::torch
