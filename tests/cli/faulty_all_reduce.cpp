// Linked into a copy of the command, to show that `check` and `bench` notice a wrong result.

#include <cstddef>

#include <symmem/collectives.hpp>

namespace symmem {

// The linker's --wrap sends the command's calls to the second of these.
decltype(all_reduce) real_all_reduce asm("__real_" ALL_REDUCE_SYMBOL);
decltype(all_reduce) faulty_all_reduce asm("__wrap_" ALL_REDUCE_SYMBOL);

/// Flips the lowest bit of the last float32 on the last rank. The command pools its verdicts in
/// other types.
Algorithm faulty_all_reduce(const Group& group, const ConstArrayRef& input, const ArrayRef& output,
                            ReduceOp op, const Options& options) {
  const Algorithm algorithm = real_all_reduce(group, input, output, op, options);
  if (output.type == DataType::float32 && output.count > 0 && group.rank() == group.size() - 1) {
    static_cast<std::byte*>(output.data)[(output.count - 1) * sizeof(float)] ^= std::byte{1};
  }
  return algorithm;
}

}  // namespace symmem
