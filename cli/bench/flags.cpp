#include "cli/bench/flags.hpp"

#include <algorithm>
#include <cstddef>
#include <limits>
#include <sstream>
#include <vector>

#include "cli/bench/operations.hpp"
#include "support/arithmetic.hpp"
#include "support/ascii.hpp"
#include "support/errors.hpp"
#include "support/text.hpp"

namespace symmem::cli {
namespace {

using detail::format_size;
using detail::reject;

constexpr std::size_t kDefaultFirstSize = 8;
constexpr int kLargestInt = std::numeric_limits<int>::max();

std::vector<std::size_t> listed_sizes(const std::string& list, DataType type) {
  std::vector<std::size_t> sizes;
  std::istringstream items(list + ',');
  for (std::string item; std::getline(items, item, ',');) {
    if (item.size() > 1 && item[0] == '0' && detail::is_digit(item[1])) {
      reject("--sizes: '", item, "' looks like the rest of a number, but a comma separates sizes; ",
             "write 4096 or 4K");
    }
    const std::size_t bytes = detail::parse_size(item, "--sizes");
    if (bytes % size_of(type) != 0) {
      reject("--sizes: '", item, "' is not a whole number of ", to_string(type),
             " elements; give a multiple of ", size_of(type), " bytes");
    }
    sizes.push_back(bytes);
  }
  return sizes;
}

std::vector<std::size_t> swept_sizes(const BenchFlags& flags, std::size_t default_last) {
  const std::size_t first =
      flags.first_size ? detail::parse_size(*flags.first_size, "-b") : kDefaultFirstSize;
  const std::size_t last =
      flags.last_size ? detail::parse_size(*flags.last_size, "-e") : std::max(first, default_last);
  const auto factor = static_cast<std::size_t>(
      detail::parse_integer(flags.factor.value_or("2"), "-f", 2, kLargestInt));
  if (first == 0) reject("-b: a sweep cannot grow from 0 bytes; use --sizes 0 for an empty call");
  if (first > last) {
    reject("the sweep starts at ", format_size(first), " but ends at ", format_size(last),
           "; make -b no larger than -e");
  }

  std::vector<std::size_t> sizes;
  for (std::size_t bytes = first;; bytes *= factor) {
    sizes.push_back(bytes);
    if (bytes > last / factor) return sizes;
  }
}

/// Rounded down to whole elements, as nccl-tests does, or to whole tokens; but never to none.
std::vector<std::size_t> sizes_for(const BenchRequest& request, const BenchFlags& flags) {
  const Operation& operation = *request.operation;
  auto sizes = flags.sizes ? listed_sizes(*flags.sizes, request.type)
                           : swept_sizes(flags, operation.last_size);
  if (!operation.moves_data()) return {0};
  const std::size_t unit = size_of(request.type) * (operation.takes_tokens() ? request.hidden : 1);
  for (std::size_t& bytes : sizes) {
    if (bytes > 0) bytes = std::max(unit, bytes - bytes % unit);
  }
  if (!flags.sizes) sizes.erase(std::unique(sizes.begin(), sizes.end()), sizes.end());
  return sizes;
}

Buffers parse_buffers(const std::string& text) {
  for (const Buffers buffers : {Buffers::symmetric, Buffers::ordinary}) {
    if (detail::to_lower(detail::trim(text)) == name_of(buffers)) return buffers;
  }
  reject("--buffers: '", text, "' is not a kind of buffer; use symmetric or ordinary");
}

void reject_conflicts(const BenchRequest& request) {
  const Operation& operation = *request.operation;
  if (operation.takes_tokens() && !detail::is_model_float(request.type)) {
    reject(operation.name, " is not timed in ", to_string(request.type),
           "; use --dtype float32, float16 or bfloat16");
  }
  if (operation.takes_tokens() && request.reduce_op != ReduceOp::sum) {
    reject(operation.name, " has no choice of operator; drop --op");
  }
  if (!detail::has_operator(request.type, request.reduce_op)) {
    const bool is_bitwise = detail::is_bitwise(request.reduce_op);
    reject("--op ", to_string(request.reduce_op),
           is_bitwise ? " needs integers, not " : " is not defined for ", to_string(request.type),
           "; try --dtype ", is_bitwise ? "int32" : "float32");
  }
  const bool reads_peers = request.algorithm == Algorithm::one_shot ||
                           request.algorithm == Algorithm::two_shot ||
                           request.algorithm == Algorithm::copy_engine;
  if (reads_peers && request.buffers == Buffers::ordinary) {
    reject("--algorithm ", to_string(request.algorithm),
           " needs symmetric buffers; drop --buffers ordinary, or use packet or staged");
  }
}

}  // namespace

BenchRequest interpret(const BenchFlags& flags) {
  BenchRequest request;
  request.operation = &find_operation(flags.operation);
  if (flags.type) request.type = detail::parse_data_type(*flags.type, "--dtype");
  if (flags.reduce_op) request.reduce_op = detail::parse_reduce_op(*flags.reduce_op, "--op");
  if (flags.buffers) request.buffers = parse_buffers(*flags.buffers);
  if (flags.algorithm) request.algorithm = detail::parse_algorithm(*flags.algorithm, "--algorithm");
  if (flags.max_blocks) {
    request.max_blocks =
        static_cast<int>(detail::parse_integer(*flags.max_blocks, "--max-blocks", 0, kLargestInt));
  }
  if (flags.hidden) {
    request.hidden =
        static_cast<std::size_t>(detail::parse_integer(*flags.hidden, "--hidden", 1, kLargestInt));
  }
  if (flags.late) request.late = detail::parse_duration(*flags.late, "--late");
  request.in_place = flags.in_place || request.operation->is_always_in_place();
  request.sizes = sizes_for(request, flags);
  reject_conflicts(request);
  return request;
}

}  // namespace symmem::cli
