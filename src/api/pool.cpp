#include <symmem/pool.hpp>

#include <cstdint>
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

namespace detail {

Bytes slice(const Bytes& bytes, std::size_t offset, std::size_t count, std::size_t element_size) {
  const std::size_t size = bytes.size / element_size;
  if (offset > size || count > size - offset) {
    reject("slice: ", count, " elements from ", offset, " pass the end of a buffer of ", size);
  }
  return {bytes.allocation, bytes.data + offset * element_size, count * element_size, bytes.device};
}

Bytes reinterpret(const Bytes& bytes, std::size_t element_size, std::size_t alignment) {
  if (bytes.size % element_size != 0) {
    reject("as: ", bytes.size, " bytes are not a whole number of elements of ", element_size,
           " bytes; slice the buffer first");
  }
  if (reinterpret_cast<std::uintptr_t>(bytes.data) % alignment != 0) {
    reject("as: the buffer is not aligned to ", alignment,
           " bytes; slice it at a multiple of that");
  }
  return bytes;
}

}  // namespace detail
}  // namespace symmem
