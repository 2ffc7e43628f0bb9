#pragma once

#include <array>
#include <cstddef>
#include <cstring>

#include <symmem/device.hpp>

#include "exec/cpu/simd/kernels.hpp"
#include "protocol/line_mailbox.hpp"

namespace symmem::detail {

/// The protocols' machine on the host: the calling thread.
class CpuMachine : public device::ThisBlock {
 public:
  using Mailbox = LineMailbox;
  static constexpr bool kPushFlags = false;
  static constexpr bool kQueued = false;

  /// `cold_stores` are for data that is not read again soon.
  CpuMachine(const simd::Kernels& kernels, const Call& call, simd::Stores cold_stores) noexcept
      : reduce_(
            kernels.reduce[static_cast<std::size_t>(call.type)][static_cast<std::size_t>(call.op)]),
        copy_(kernels.copy),
        cold_stores_(cold_stores) {}

  template <class Source, class Destination>
  void reduce(Source source, int sources, Destination destination, int destinations,
              std::size_t bytes, Reuse reuse) const {
    if (bytes == 0) return;
    std::array<const std::byte*, kMaxRanks> from;
    std::array<std::byte*, kMaxRanks> to;
    for (int index = 0; index < sources; ++index) from[index] = source(index);
    for (int index = 0; index < destinations; ++index) to[index] = destination(index);
    reduce_({from.data(), static_cast<std::size_t>(sources)},
            {to.data(), static_cast<std::size_t>(destinations)}, bytes, stores(reuse));
  }

  void copy(const std::byte* from, std::byte* to, std::size_t bytes, Reuse reuse) const {
    if (bytes != 0) copy_(from, to, bytes, stores(reuse));
  }

 private:
  [[nodiscard]] simd::Stores stores(Reuse reuse) const noexcept {
    return reuse == Reuse::soon ? simd::Stores::cached : cold_stores_;
  }

  simd::ReduceFunction reduce_;
  simd::CopyFunction copy_;
  simd::Stores cold_stores_;
};

}  // namespace symmem::detail
