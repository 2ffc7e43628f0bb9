#include <algorithm>
#include <array>

#include "support/ascii.hpp"
#include "support/errors.hpp"
#include "support/text.hpp"

namespace symmem {
namespace {

/// The first spelling is the one that is printed.
template <class Enum>
struct Name {
  Enum value;
  std::array<std::string_view, 4> spellings;
};

constexpr Name<DataType> kDataTypes[] = {
    {DataType::float32, {"float32", "fp32", "f32", "float"}},
    {DataType::float64, {"float64", "fp64", "f64", "double"}},
    {DataType::float16, {"float16", "fp16", "f16", "half"}},
    {DataType::bfloat16, {"bfloat16", "bf16"}},
    {DataType::int8, {"int8", "i8"}},
    {DataType::uint8, {"uint8", "u8"}},
    {DataType::int32, {"int32", "i32", "int"}},
    {DataType::int64, {"int64", "i64", "long"}},
};

constexpr Name<ReduceOp> kReduceOps[] = {
    {ReduceOp::sum, {"sum", "add"}},
    {ReduceOp::avg, {"avg", "average", "mean"}},
    {ReduceOp::product, {"product", "prod", "mul"}},
    {ReduceOp::min, {"min", "minimum"}},
    {ReduceOp::max, {"max", "maximum"}},
    {ReduceOp::bit_and, {"bit_and", "band", "and"}},
    {ReduceOp::bit_or, {"bit_or", "bor", "or"}},
    {ReduceOp::bit_xor, {"bit_xor", "bxor", "xor"}},
};

constexpr Name<Algorithm> kAlgorithms[] = {
    {Algorithm::automatic, {"auto", "automatic"}},
    {Algorithm::packet, {"packet"}},
    {Algorithm::one_shot, {"one_shot"}},
    {Algorithm::two_shot, {"two_shot"}},
    {Algorithm::staged, {"staged"}},
    {Algorithm::multicast, {"multicast", "multimem"}},
    {Algorithm::copy_engine, {"copy_engine"}},
};

constexpr Name<Backend> kBackends[] = {
    {Backend::automatic, {"auto", "automatic"}},
    {Backend::host, {"host", "cpu"}},
    {Backend::cuda, {"cuda"}},
    {Backend::nccl, {"nccl"}},
    {Backend::nvshmem, {"nvshmem"}},
};

template <class Enum, std::size_t N>
std::string_view name_of(Enum value, const Name<Enum> (&names)[N]) noexcept {
  for (const auto& name : names) {
    if (name.value == value) return name.spellings.front();
  }
  return "invalid";
}

template <class Enum, std::size_t N>
Enum look_up(std::string_view key, const Name<Enum> (&names)[N], std::string_view kind,
             std::string_view text, std::string_view what) {
  const auto matches = [key](std::string_view spelling) {
    return detail::fold_name(spelling) == key;
  };
  std::string choices;
  for (const auto& name : names) {
    if (!key.empty() && std::ranges::any_of(name.spellings, matches)) return name.value;
    if (!choices.empty()) choices += ", ";
    choices += name.spellings.front();
  }
  detail::reject(what, ": '", text, "' is not ", kind, "; choose from ", choices);
}

}  // namespace

std::string_view to_string(DataType type) noexcept {
  return name_of(type, kDataTypes);
}

std::string_view to_string(ReduceOp op) noexcept {
  return name_of(op, kReduceOps);
}

std::string_view to_string(Algorithm algorithm) noexcept {
  return name_of(algorithm, kAlgorithms);
}

std::string_view to_string(Backend backend) noexcept {
  return name_of(backend, kBackends);
}

namespace detail {

DataType parse_data_type(std::string_view text, std::string_view what) {
  const std::string folded = fold_name(text);
  std::string_view key = folded;
  consume(key, "torch.");
  return look_up(key, kDataTypes, "a data type", text, what);
}

ReduceOp parse_reduce_op(std::string_view text, std::string_view what) {
  return look_up(fold_name(text), kReduceOps, "an operator", text, what);
}

Algorithm parse_algorithm(std::string_view text, std::string_view what) {
  return look_up(fold_name(text), kAlgorithms, "an algorithm", text, what);
}

Backend parse_backend(std::string_view text, std::string_view what) {
  return look_up(fold_name(text), kBackends, "a backend", text, what);
}

std::string format_ranks(std::span<const int> ranks) {
  std::string text = ranks.size() == 1 ? "rank" : "ranks";
  std::string_view separator = " ";
  for (const int rank : ranks) {
    text += concat(separator, rank);
    separator = ", ";
  }
  return text;
}

}  // namespace detail
}  // namespace symmem
