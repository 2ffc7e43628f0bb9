#include <algorithm>
#include <sstream>

#include "support/arithmetic.hpp"
#include "support/ascii.hpp"
#include "support/errors.hpp"
#include "support/text.hpp"

namespace symmem {
namespace {

template <class Enum>
struct Name {
  Enum value;
  /// With blanks between them. The first is the one that is printed.
  std::string_view spellings;

  [[nodiscard]] constexpr std::string_view printed() const {
    return spellings.substr(0, spellings.find(' '));
  }
};

constexpr Name<DataType> kDataTypeNames[] = {
#define SYMMEM_ROW(name, T, kind, exponent_bits, dlpack, spellings) {DataType::name, spellings},
    SYMMEM_DATA_TYPES(SYMMEM_ROW)
#undef SYMMEM_ROW
};

constexpr Name<ReduceOp> kReduceOpNames[] = {
    {ReduceOp::sum, "sum add"},
    {ReduceOp::avg, "avg average mean"},
    {ReduceOp::product, "product prod mul"},
    {ReduceOp::min, "min minimum"},
    {ReduceOp::max, "max maximum"},
    {ReduceOp::bit_and, "bit_and band and"},
    {ReduceOp::bit_or, "bit_or bor or"},
    {ReduceOp::bit_xor, "bit_xor bxor xor"},
};

constexpr Name<Algorithm> kAlgorithms[] = {
    {Algorithm::automatic, "auto automatic"},
    {Algorithm::packet, "packet ll"},
    {Algorithm::one_shot, "one_shot"},
    {Algorithm::two_shot, "two_shot"},
    {Algorithm::staged, "staged"},
    {Algorithm::multicast, "multicast multimem nvls"},
    {Algorithm::copy_engine, "copy_engine"},
    {Algorithm::engine, "engine"},
};

constexpr Name<Backend> kBackends[] = {
    {Backend::automatic, "auto automatic"},
    {Backend::host, "host cpu"},
    {Backend::cuda, "cuda"},
    {Backend::nccl, "nccl"},
    {Backend::nvshmem, "nvshmem"},
};

template <class Enum, std::size_t N>
std::string_view name_of(Enum value, const Name<Enum> (&names)[N]) noexcept {
  const auto* name = std::ranges::find(names, value, &Name<Enum>::value);
  return name != std::end(names) ? name->printed() : "invalid";
}

template <class Enum, std::size_t N>
Enum look_up(std::string_view key, const Name<Enum> (&names)[N], std::string_view kind,
             std::string_view text, std::string_view what) {
  std::string choices;
  for (const auto& name : names) {
    std::istringstream spellings{std::string(name.spellings)};
    for (std::string spelling; spellings >> spelling;) {
      if (detail::fold_name(spelling) == key) return name.value;
    }
    choices += detail::concat(choices.empty() ? "" : ", ", name.printed());
  }
  detail::reject(what, ": '", text, "' is not ", kind, "; choose from ", choices);
}

}  // namespace

std::string_view to_string(DataType type) noexcept {
  return name_of(type, kDataTypeNames);
}

std::string_view to_string(ReduceOp op) noexcept {
  return name_of(op, kReduceOpNames);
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
  return look_up(key, kDataTypeNames, "a data type", text, what);
}

ReduceOp parse_reduce_op(std::string_view text, std::string_view what) {
  return look_up(fold_name(text), kReduceOpNames, "an operator", text, what);
}

Algorithm parse_algorithm(std::string_view text, std::string_view what) {
  return look_up(fold_name(text), kAlgorithms, "an algorithm", text, what);
}

Backend parse_backend(std::string_view text, std::string_view what) {
  return look_up(fold_name(text), kBackends, "a backend", text, what);
}

void reject_operator(DataType type, ReduceOp op) {
  if (!has_operator(DataType::int32, op)) reject(static_cast<int>(op), " is not a ReduceOp");
  std::string choices;
  for (const ReduceOp other : kReduceOps) {
    if (has_operator(type, other)) choices += concat(choices.empty() ? "" : ", ", to_string(other));
  }
  reject(to_string(op), is_bitwise(op) ? " needs an integer type, not " : " is not defined for ",
         to_string(type), "; use another type, or one of ", choices);
}

std::string format_ranks(std::span<const int> ranks) {
  std::string list;
  for (const int rank : ranks) list += concat(list.empty() ? " " : ", ", rank);
  return (ranks.size() == 1 ? "rank" : "ranks") + list;
}

}  // namespace detail
}  // namespace symmem
