// Multicast objects. Their addresses stay inaccessible; multicast_members() says what they reach.

#include <algorithm>
#include <array>
#include <atomic>
#include <list>

#include "fakes/control.hpp"
#include "fakes/cuda/memory.hpp"

namespace symmem::fake {
namespace {

struct Binding {
  std::atomic<bool> is_bound;
  int device;
  std::size_t offset;
  std::size_t bytes;
  FileName memory;
  std::size_t memory_offset;
};

/// The contents of a multicast object's file.
struct Object {
  int devices;
  std::atomic<int> added;
  std::array<std::atomic<bool>, 256> is_member;
  std::atomic<int> bindings_made;
  std::array<Binding, 16384> bindings;
};

class ObjectView : FileView {
 public:
  explicit ObjectView(const Physical& multicast) : FileView(multicast.file, 0, sizeof(Object)) {
    require(multicast.label.device == Physical::kMulticast);
  }
  Object* operator->() const { return as<Object>(); }
};

/// What a binding of this process keeps alive.
struct OwnBinding {
  std::shared_ptr<Physical> multicast;
  std::shared_ptr<Physical> memory;
  int index = 0;
  Counted counted{"multicast binding"};
};

constexpr const char* kSlot = "multicast slot";

void check(const MulticastProperties& properties) {
  require(variable("SYMMEM_FAKE_MULTICAST", 0) != 0, kNotSupported);
  require(properties.devices >= 2 && properties.flags == 0);
}

}  // namespace

bool has_multicast_slot() {
  return live_objects()[kSlot] < variable("SYMMEM_FAKE_MULTICAST_SLOTS", 128);
}

void demand_complete(const Physical& multicast) {
  const ObjectView object(multicast);
  demand(object->added == object->devices, "all devices are added before a bind or a map");
}

std::vector<std::byte*> multicast_members(const void* at) {
  const std::lock_guard lock(driver_mutex());
  auto* holder = holder_of(memory().ranges, address(at));
  demand(holder != nullptr && holder->second.physical && !holder->second.devices.empty() &&
             holder->second.physical->label.device == Physical::kMulticast,
         "multimem instructions use a multicast address");
  const std::size_t offset = address(at) - holder->first;
  const ObjectView object(*holder->second.physical);
  std::map<int, std::byte*> by_device;
  std::set<int> have_bound;
  for (int index = 0; index < object->bindings_made; ++index) {
    const Binding& binding = object->bindings.at(index);
    if (offset - binding.offset >= binding.bytes) continue;
    // A rank that has failed or died unbinds while its peers' kernels still run.
    have_bound.insert(binding.device);
    if (!binding.is_bound) continue;
    auto& views = holder->second.members;
    if (!views.contains(index)) {
      views.try_emplace(index, binding.memory.open(), binding.memory_offset, binding.bytes);
    }
    by_device[binding.device] = views.at(index).as<std::byte>() + (offset - binding.offset);
  }
  demand(std::ssize(have_bound) == object->devices, "every device has bound what multimem reaches");
  std::vector<std::byte*> members;
  members.reserve(by_device.size());
  for (const auto& [device, member] : by_device) members.push_back(member);
  return members;
}

Result cuMulticastGetGranularity(std::size_t* granularity, const MulticastProperties* properties,
                                 int option) {
  return call(__func__, [&] {
    check(*properties);
    *granularity = option == kMulticastGranularityMinimum ? kGranularity : 256 * kGranularity;
  });
}

Result cuMulticastCreate(MemoryHandle* handle, const MulticastProperties* properties) {
  return call(__func__, [&] {
    check(*properties);
    require(properties->bytes != 0 && properties->bytes % kGranularity == 0);
    const auto created = Physical::create(
        {properties->bytes, static_cast<int>(properties->handle_types), Physical::kMulticast},
        sizeof(Object));
    const ObjectView object(*created);
    object->devices = static_cast<int>(properties->devices);
    *handle = memory().handles.add(created);
  });
}

Result cuMulticastAddDevice(MemoryHandle handle, Ordinal device) {
  return call(__func__, [&] {
    const ObjectView object(*memory().handles.at(handle));
    require(object->added < object->devices);
    require(has_multicast_slot(), kOutOfMemory);
    require(!object->is_member.at(physical_device(device)).exchange(true));
    ++object->added;
    memory().handles.at(handle)->slots.try_emplace(device, kSlot);
  });
}

Result cuMulticastBindAddr(MemoryHandle handle, std::size_t offset, Address start,
                           std::size_t bytes, unsigned long long flags) {
  return call(__func__, [&] {
    const auto& multicast = memory().handles.at(handle);
    const auto* holder = holder_of(memory().ranges, start);
    require(holder != nullptr && holder->second.physical);
    const auto& bound = holder->second.physical;
    const std::size_t memory_offset = start - holder->first;
    const ObjectView object(*multicast);
    demand_complete(*multicast);
    require((offset | memory_offset | bytes) % kGranularity == 0 && bytes != 0 && flags == 0);
    require(offset + bytes <= multicast->label.bytes &&
            memory_offset + bytes <= bound->label.bytes);
    require(bound->label.handle_types != 0 && object->is_member.at(bound->label.device));
    for (const OwnBinding& other : singleton<std::list<OwnBinding>>()) {
      if (other.multicast != multicast) continue;
      const Binding& binding = object->bindings.at(other.index);
      require(binding.offset >= offset + bytes || offset >= binding.offset + binding.bytes);
    }

    OwnBinding& own = singleton<std::list<OwnBinding>>().emplace_back();
    own.multicast = multicast;
    own.memory = bound;
    own.index = object->bindings_made++;
    Binding& binding = object->bindings.at(own.index);
    binding.device = bound->label.device;
    binding.offset = offset;
    binding.bytes = bytes;
    binding.memory = FileName::of(bound->file);
    binding.memory_offset = memory_offset;
    binding.is_bound = true;
  });
}

Result cuMulticastUnbind(MemoryHandle handle, Ordinal device, std::size_t offset,
                         std::size_t bytes) {
  return release_call(__func__, [&] {
    const auto& multicast = memory().handles.at(handle);
    const ObjectView object(*multicast);
    const auto erased = std::erase_if(singleton<std::list<OwnBinding>>(), [&](const auto& own) {
      Binding& binding = object->bindings.at(own.index);
      return own.multicast == multicast && binding.device == physical_device(device) &&
             binding.offset == offset && binding.bytes == bytes && binding.is_bound.exchange(false);
    });
    demand(erased == 1, "an unbind names exactly what was bound");
  });
}

}  // namespace symmem::fake
