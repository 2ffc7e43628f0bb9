// Window.

#include <cstddef>
#include <cstdint>

#include <symmem/device/machine.hpp>

#include "call.hpp"
#include "memory.hpp"
#include "module.hpp"

namespace symmem::python {
namespace {

using namespace nb::literals;
using detail::reject;

template <class Pointer>
std::uintptr_t address_of(Pointer* pointer) {
  return reinterpret_cast<std::uintptr_t>(pointer);
}

Array part_of(const ArrayWindow& window, int rank) {
  return {window.bytes.peer(rank).data(), window.group.device(), window.layout,
          rank == window.bytes.rank() ? window.bytes.local() : Buffer<std::byte>(),
          std::make_shared<Window<std::byte>>(window.bytes)};
}

ArrayWindow view_window(const ArrayWindow& window, nb::handle shape, DTypeLike dtype,
                        std::size_t offset) {
  Layout layout = Layout::read(shape, dtype);
  const Window<std::byte> bytes = window.bytes.slice(offset, layout.bytes());
  if (address_of(bytes.local().data()) % size_of(layout.type) != 0) {
    reject("the view is not aligned to the size of ", to_string(layout.type));
  }
  return {window.group, bytes, std::move(layout)};
}

ArrayWindow pads_of(const ArrayWindow& window) {
  const Window<std::uint32_t> pads = window.bytes.signal_pad_window();
  return {window.group,
          pads.as<std::byte>(),
          {{static_cast<std::int64_t>(pads.size())}, DataType::uint32}};
}

/// Calls `use` with the window as one of words.
template <class Use>
void with_words(const ArrayWindow& window, std::uint64_t value, Use use) {
  const DataType type = window.layout.type;
  if (type == DataType::uint64) return use(window.bytes.as<std::uint64_t>(), value);
  if (type != DataType::uint32) {
    reject("flags are uint32 or uint64, not ", to_string(type), "; use view()");
  }
  if (!std::in_range<std::uint32_t>(value)) reject(value, " does not fit a uint32");
  use(window.bytes.as<std::uint32_t>(), static_cast<std::uint32_t>(value));
}

Update read_update(std::string_view how) {
  return static_cast<Update>(read_choice(how, {"set", "add"}, "how"));
}

template <auto method>
void window_with_peer(const ArrayWindow& self, const Keywords& keywords, int peer, int channel) {
  Call::run(self.group, {}, keywords, [&](Call&) {
    return [&](const Options& options) { (self.bytes.*method)(peer, channel, options); };
  });
}

void window_barrier(const ArrayWindow& self, const Keywords& keywords, int channel) {
  Call::run(self.group, {}, keywords, [&](Call&) {
    return [&](const Options& options) { self.bytes.barrier(channel, options); };
  });
}

void window_put(const ArrayWindow& self, const Keywords& keywords, int peer, ArrayLike source) {
  Call::run(self.group, {}, keywords, [&](Call& call) {
    const DataRef from = call.read(source, "source").data_for("put", self.layout.type);
    return [&, from](const Options& options) { self.bytes.put(peer, from, options); };
  });
}

void window_get(const ArrayWindow& self, const Keywords& keywords, int peer,
                ArrayLike destination) {
  Call::run(self.group, {}, keywords, [&](Call& call) {
    const DataRef to = call.write(destination, "destination").data_for("get", self.layout.type);
    return [&, to](const Options& options) { self.bytes.get(peer, to, options); };
  });
}

void window_update(const ArrayWindow& self, const Keywords& keywords, int peer, std::size_t index,
                   std::string_view how, std::uint64_t value) {
  Call::run(self.group, {}, keywords, [&](Call&) {
    return [&](const Options& options) {
      with_words(self, value, [&](const auto& words, auto word) {
        words.update(peer, index, read_update(how), word, options);
      });
    };
  });
}

void window_wait_until(const ArrayWindow& self, const Keywords& keywords, int peer,
                       std::size_t index, std::string_view test, std::uint64_t value) {
  const auto compare =
      static_cast<Compare>(read_choice(test, {"==", "!=", "<", "<=", ">", ">="}, "test"));
  Call::run(self.group, {}, keywords, [&](Call&) {
    return [&](const Options& options) {
      with_words(self, value, [&](const auto& words, auto word) {
        words.wait_until(peer, index, compare, word, options);
      });
    };
  });
}

void window_put_with_signal(const ArrayWindow& self, const Keywords& keywords, int peer,
                            ArrayLike source, const ArrayWindow& flags, std::size_t index,
                            std::string_view how, std::uint64_t value) {
  Call::run(self.group, {}, keywords, [&](Call& call) {
    const DataRef from = call.read(source, "source").data_for("put_with_signal", self.layout.type);
    return [&, from](const Options& options) {
      with_words(flags, value, [&](const auto& words, auto word) {
        self.bytes.put_with_signal(peer, from, words, index, read_update(how), word, options);
      });
    };
  });
}

/// What symmem.triton's kernels need for their waits.
nb::tuple signals_of(const ArrayWindow& self, Timeout timeout) {
  const device::Signals signals = self.bytes.view({.timeout = read_timeout(timeout)});
  const auto& [health, flags, timeout_ns, spins, is_queued] = signals.watch;
  return nb::make_tuple(signals.channels, address_of(health), address_of(flags), timeout_ns, spins,
                        is_queued);
}

/// Those kernels cannot include the device header, so they take its layouts and values from here.
nb::dict kernel_constants() {
  using namespace device::detail;
  using device::ThisBlock;
  static_assert(offsetof(Fault, peer) - offsetof(Fault, operation) == 4,
                "each is stored as a word");
  nb::dict constants;
#define SYMMEM_VALUE(name) constants[#name] = static_cast<std::uint64_t>(name)
#define SYMMEM_OFFSET(type, member) constants[#type "::" #member] = offsetof(type, member)
  SYMMEM_VALUE(kMaxRanks);
  SYMMEM_VALUE(ThisBlock::kLongestGapNs);
  SYMMEM_VALUE(Status::ok);
  SYMMEM_VALUE(Status::timeout);
  SYMMEM_VALUE(Status::peer_gone);
  SYMMEM_VALUE(Status::stopped);
  SYMMEM_VALUE(Status::out_of_range);
  SYMMEM_VALUE(Operation::signal);
  SYMMEM_VALUE(Operation::wait);
  SYMMEM_VALUE(Operation::update);
  SYMMEM_VALUE(Operation::wait_until);
  SYMMEM_VALUE(Operation::window_barrier);
  SYMMEM_OFFSET(Health, stopped);
  SYMMEM_OFFSET(Health, gone);
  SYMMEM_OFFSET(Health, fatal);
  SYMMEM_OFFSET(Health, expired_signal);
  SYMMEM_OFFSET(Health, heartbeat);
  SYMMEM_OFFSET(FaultFlags, fatal);
  SYMMEM_OFFSET(FaultFlags, expired_signal);
  SYMMEM_OFFSET(FaultFlags, has_unseen_expiry);
  SYMMEM_OFFSET(FaultFlags, renewed);
  SYMMEM_OFFSET(FaultFlags, health);
  SYMMEM_OFFSET(FaultSlot, written);
  SYMMEM_OFFSET(FaultSlot, fault);
  SYMMEM_OFFSET(Fault, status);
  SYMMEM_OFFSET(Fault, operation);
  SYMMEM_OFFSET(Fault, peer);
  SYMMEM_OFFSET(Fault, channel);
  SYMMEM_OFFSET(Fault, timeout_ns);
  SYMMEM_OFFSET(Fault, mine);
#undef SYMMEM_VALUE
#undef SYMMEM_OFFSET
  return constants;
}

}  // namespace

void bind_window(nb::module_& module) {
  module.def("_kernel_constants", kernel_constants,
             nb::sig("def _kernel_constants() -> dict[str, int]"));
  nb::class_<ArrayWindow> window(module, "Window", "One buffer as it is on every rank of a group.");
  using Self = const ArrayWindow&;
  window.def_prop_ro("rank", [](Self self) { return self.bytes.rank(); })
      .def_prop_ro("world_size", [](Self self) { return self.bytes.world_size(); })
      .def_prop_ro("channels", [](Self self) { return self.bytes.channels(); })
      .def_prop_ro("local", [](Self self) { return part_of(self, self.bytes.rank()); })
      .def(
          "can_reach", [](Self self, int rank) { return self.bytes.can_reach(rank); }, "rank"_a,
          "Whether that rank is on this host. Any call that names another raises.")
      .def(
          "has_native_atomics",
          [](Self self, int rank) { return self.bytes.has_native_atomics(rank); }, "rank"_a,
          "Whether atomics work on that rank's memory. Over PCIe they do not, and adding raises.")
      .def("peer", &part_of, "rank"_a, "That rank's buffer, on this rank's device.")
      .def("view", &view_window, "shape"_a, "dtype"_a, "byte_offset"_a = 0,
           "The same part of every rank's buffer, with the same signal pad.")
      .def_prop_ro("signal_pad", &pads_of, "The ranks' signal pads, as a window of uint32.")
      .def_prop_ro(
          "pointer_table",
          [](Self self) { return address_of(self.bytes.buffer_pointers_on_device()); },
          "The address of a table, on the group's device, of where each rank's allocation starts.")
      .def_prop_ro(
          "offset", [](Self self) { return self.bytes.offset(); },
          "The bytes from an allocation's start to this window's.")
      .def_prop_ro(
          "multicast_pointer", [](Self self) { return address_of(self.bytes.multicast()); },
          "0 without multicast.")
      .def_prop_ro("multicast_reason", [](Self self) { return self.bytes.multicast_reason(); })
      .def("_signals", signals_of, "timeout"_a.none(),
           nb::sig("def _signals(self, timeout: symmem._types.Timeout | None) -> tuple[int, ...]"))
      .def("has_multicast_support", [](Self self) { return self.bytes.has_multicast_support(); });

  define(window, "signal", window_with_peer<&Window<std::byte>::signal>,
         "Raises this rank's flag on the peer, after this rank's earlier writes.", "peer"_a,
         "channel"_a = 0);
  define(window, "wait", window_with_peer<&Window<std::byte>::wait>,
         "Takes one signal from the peer.", "peer"_a, "channel"_a = 0);
  define(window, "barrier", window_barrier, "Signals every peer and waits for every peer.",
         "channel"_a = 0);
  define(window, "put", window_put, "Copies to the start of the peer's window.", "peer"_a,
         "source"_a);
  define(window, "get", window_get, "Copies from the start of the peer's window.", "peer"_a,
         "destination"_a);
  define(window, "update", window_update,
         "Changes a word of the peer's, atomically; `how` is 'set' or 'add'.", "peer"_a, "index"_a,
         "how"_a, "value"_a);
  define(window, "wait_until", window_wait_until,
         "Waits until this rank's word, which the peer writes, passes a test such as '>='.",
         "peer"_a, "index"_a, "test"_a, "value"_a);
  define(window, "put_with_signal", window_put_with_signal, "put(), then flags.update().", "peer"_a,
         "source"_a, "flags"_a, "index"_a, "how"_a, "value"_a);
}

}  // namespace symmem::python
