#include "group/operand.hpp"

#include <utility>

namespace symmem::detail {

void check_tile(std::size_t start, std::size_t count, std::size_t size, const char* what) {
  if (start <= size && count <= size - start) return;
  reject("tile: ", count, ' ', what, " from ", start, " pass the end of ", size);
}

void reject_matrix(const ConstMatrixRef& matrix, const char* name) {
  if (matrix.rows > 1 && matrix.stride < matrix.columns) {
    reject("the ", name, "'s rows of ", matrix.columns, " overlap at a stride of ", matrix.stride,
           "; use a stride of at least the row's length");
  }
  reject("the ", name, "'s ", matrix.rows, " rows of ", matrix.columns, " at a stride of ",
         matrix.stride, " do not fit its ", matrix.array.count, " elements; check the shape");
}

bool overlap(const Tile& first, const Tile& second) noexcept {
  if (!overlap(first.data, first.bytes, second.data, second.bytes)) return false;
  const Tile& earlier = first.data < second.data ? first : second;
  const Tile& later = first.data < second.data ? second : first;
  if (earlier.pitch != later.pitch && later.rows > 1) return true;
  const std::size_t column = static_cast<std::size_t>(later.data - earlier.data) % earlier.pitch;
  return column < earlier.row_bytes || column + later.row_bytes > earlier.pitch;
}

void reject_overlap(const char* first, const char* second, bool may_be_in_place) {
  reject("the ", first, " and ", second,
         may_be_in_place ? " overlap in part; make the call in place, or keep them apart"
                         : " overlap; keep them apart");
}

void match_bytes(ConstArrayRef& input, ArrayRef& output) noexcept {
  const auto view_as_bytes = [](auto& array, DataType other) {
    if (other != DataType::uint8 || !may_pair_with_bytes(array.type) ||
        array.count > kMostElements) {
      return;
    }
    array.count *= size_of(std::exchange(array.type, DataType::uint8));
  };
  if (input.count == 0 || output.count == 0) return;
  view_as_bytes(input, output.type);
  view_as_bytes(output, input.type);
}

std::size_t bytes_to_copy(const ConstArrayRef& array, Device device, const char* name) {
  if (size_of(array.type) == 0) reject(static_cast<int>(array.type), " is not a DataType");
  if (array.count > kMostElements) {
    reject("the ", name, "'s ", array.count,
           " elements overflow the limit of 2^48; check the count");
  }
  if (array.count == 0) return 0;
  if (array.data == nullptr) reject("the ", name, " is null, but has ", array.count, " elements");
  if (!device.is_cuda() && array.device && array.device->is_cuda()) {
    reject("a group on the host cannot reach GPU memory; use a group on that device");
  }
  return array.count * size_of(array.type);
}

}  // namespace symmem::detail
