#include <symmem/pool.hpp>

#include <utility>

#include "backend/choice.hpp"
#include "memory/pool_state.hpp"
#include "support/errors.hpp"

namespace symmem {

Pool::Pool(const PoolOptions& options)
    : state_(std::make_shared<detail::PoolState>(
          *detail::choose_backend(options.backend, options.device).entry, options.device,
          options.limit)) {}

detail::Bytes Pool::allocate_bytes(std::size_t count, std::size_t element_size,
                                   Stream stream) const {
  std::size_t bytes = 0;
  if (__builtin_mul_overflow(count, element_size, &bytes)) {
    detail::reject("allocate: ", count, " elements of ", element_size,
                   " bytes overflow the size of memory; check the count");
  }
  std::shared_ptr<detail::Allocation> allocation = state_->allocate(bytes, stream);
  std::byte* data = allocation->data();
  return {std::move(allocation), data, bytes, state_->device()};
}

void Pool::trim() const {
  state_->trim();
}

void Pool::set_limit(std::size_t bytes) const {
  state_->set_limit(bytes);
}

PoolStatistics Pool::statistics() const {
  return state_->statistics();
}

Device Pool::device() const noexcept {
  return state_->device();
}

Backend Pool::backend() const noexcept {
  return state_->backend();
}

}  // namespace symmem
