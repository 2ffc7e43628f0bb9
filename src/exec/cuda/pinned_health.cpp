#include "exec/cuda/pinned_health.hpp"

#include <cstddef>
#include <mutex>
#include <new>
#include <vector>

#include "runtime/cuda/driver.hpp"

namespace symmem::detail {
namespace {

using device::detail::Health;

/// Freeing pinned memory waits for every kernel, and so for peers. It is recycled instead.
struct Spares {
  std::mutex mutex;
  std::vector<Health*> list;
};

}  // namespace

std::shared_ptr<Health> make_pinned_health() {
  static Spares& spares = *new Spares;  // Outlives groups in static objects.
  std::unique_lock lock(spares.mutex);
  if (spares.list.empty()) {
    constexpr std::size_t kBatch = 128;
    void* memory = nullptr;
    SYMMEM_CU(cuMemHostAlloc, &memory, kBatch * sizeof(Health),
              cu::kHostPortable | cu::kHostDeviceMap);
    for (std::size_t index = 0; index < kBatch; ++index) {
      spares.list.push_back(static_cast<Health*>(memory) + index);
    }
  }
  auto* health = new (spares.list.back()) Health{};
  spares.list.pop_back();
  lock.unlock();
  return {health, [](Health* old) {
            const std::scoped_lock returning(spares.mutex);
            spares.list.push_back(old);
          }};
}

}  // namespace symmem::detail
