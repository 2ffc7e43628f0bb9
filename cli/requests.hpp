#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include <symmem/types.hpp>

// What the command line asks for, once it has been read and found valid.
namespace symmem::cli {

struct Operation;

enum class Format : std::uint8_t { table, json };
enum class RankKind : std::uint8_t { processes, threads };
enum class Buffers : std::uint8_t { symmetric, ordinary };

/// The flags that `check`, `bench` and `tune` share.
struct RanksRequest {
  std::optional<int> count = std::nullopt;
  Backend backend = Backend::automatic;
  std::optional<RankKind> kind = std::nullopt;
  std::optional<Duration> timeout = std::nullopt;
  /// Of each rank in turn, starting over at the end.
  std::vector<int> cpu_threads = {1};
  /// This process's own arguments, for starting copies of it.
  std::vector<std::string> arguments = {};
};

/// --help or --version.
struct TextRequest {
  std::string text = {};
};

struct InfoRequest {
  Format format = Format::table;
};

struct RunRequest {
  int ranks = 0;
  std::vector<std::string> program = {};
};

struct CheckRequest {
  RanksRequest ranks = {};
  Format format = Format::table;
  bool is_quick = false;
};

struct BenchRequest {
  const Operation* operation = nullptr;
  RanksRequest ranks = {};
  /// In bytes of the larger operand; each a whole number of elements, or of tokens.
  std::vector<std::size_t> sizes = {};
  DataType type = DataType::float32;
  ReduceOp reduce_op = ReduceOp::sum;
  Buffers buffers = Buffers::symmetric;
  bool in_place = false;
  Algorithm algorithm = Algorithm::automatic;
  int max_blocks = 0;
  /// Elements of a token, for the operations that take tokens.
  std::size_t hidden = 4096;
  /// How late rank 0 comes to each call.
  std::optional<Duration> late = std::nullopt;
  Format format = Format::table;
  /// From this size on, a GPU makes a few calls in place of hundreds.
  std::size_t few_calls_from = SIZE_MAX;
};

struct TuneRequest {
  RanksRequest ranks = {};
  std::string path = {};
};

struct ReportRequest {
  RanksRequest ranks = {};
  std::string path = {};
  Duration time_limit = {};
  bool is_quick = false;
  /// Set in the processes that the report starts for what no other command measures.
  std::optional<std::string> part = std::nullopt;
};

using Request = std::variant<TextRequest, InfoRequest, RunRequest, CheckRequest, BenchRequest,
                             TuneRequest, ReportRequest>;

inline const char* name_of(RankKind kind) {
  return kind == RankKind::threads ? "threads" : "processes";
}

inline const char* name_of(Buffers buffers) {
  return buffers == Buffers::symmetric ? "symmetric" : "ordinary";
}

}  // namespace symmem::cli
