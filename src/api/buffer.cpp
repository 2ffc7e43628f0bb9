#include <symmem/buffer.hpp>

#include <cstdint>

#include "support/errors.hpp"

namespace symmem::detail {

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

}  // namespace symmem::detail
