#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include <symmem/types.hpp>

// Reads values as people type them, and writes them back. A parser throws invalid_argument with the
// text, the fault and an example; `what` names the flag or variable that the text came from.
namespace symmem::detail {

/// "4096", "16K", "16k", "16KiB", "16 KB", "1.5M". Every unit is a power of 1024.
std::size_t parse_size(std::string_view text, std::string_view what);
/// "30" (seconds), "30s", "500ms", "2min". Always positive.
Duration parse_duration(std::string_view text, std::string_view what);
std::int64_t parse_integer(std::string_view text, std::string_view what, std::int64_t least,
                           std::int64_t most);
/// "bf16", "bfloat16", "torch.bfloat16", in any letter case, as are the names below.
DataType parse_data_type(std::string_view text, std::string_view what);
ReduceOp parse_reduce_op(std::string_view text, std::string_view what);
Algorithm parse_algorithm(std::string_view text, std::string_view what);
Backend parse_backend(std::string_view text, std::string_view what);

/// Throws for an operator that the type lacks, and names those that it has.
[[noreturn]] void reject_operator(DataType type, ReduceOp op);

/// "8 B", "16 KiB", "1.5 MiB".
std::string format_size(std::size_t bytes);
/// "500 ms", "30 s".
std::string format_duration(Duration duration);
/// "rank 2", "ranks 2, 3".
std::string format_ranks(std::span<const int> ranks);

/// An environment variable; one that is empty or blank counts as unset.
std::optional<std::string> environment(const char* name);
/// The same, as an integer of at least `least`.
std::optional<int> number_in(const char* name, int least);

}  // namespace symmem::detail
