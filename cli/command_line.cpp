#include "cli/command_line.hpp"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

#include <symmem/backend.hpp>
#include <symmem/device/config.hpp>

#include "cli/bench/flags.hpp"
#include "cli/bench/operations.hpp"
#include "exec/limits.hpp"
#include "exec/tuning_table.hpp"
#include "support/errors.hpp"
#include "support/text.hpp"

namespace symmem::cli {
namespace {

using detail::concat;
using detail::reject;

constexpr const char* kExamples = R"(Examples:
  symmem info                     what this machine can do
  symmem check -n 4               test every operation on four ranks
  symmem bench all_reduce -n 2    time a sweep of sizes
  symmem tune -n 4                find where each algorithm is the fastest
  symmem report                   test and time this machine, into one file
  symmem run -n 4 -- ./program    start four ranks of your own program

'symmem COMMAND --help' lists a command's flags.
Exit status: 0 for success, 1 for a failure or a wrong result, 2 for misuse.)";

constexpr const char* kRunExamples = R"(Examples:
  symmem run -n 4 -- ./program --its-flag
  symmem run -n 2 -- python3 train.py)";

constexpr const char* kCheckExamples = R"(Examples:
  symmem check
  symmem check -n 8 --backend cuda --threads
  symmem check -n 2 --cpu-threads 8
  mpirun -n 4 symmem check)";

constexpr const char* kBenchExamples = R"(Examples:
  symmem bench all_reduce -n 2 --backend host --sizes 8,16K,4M
  symmem bench all_gather -n 8 --dtype bf16 -b 1K -e 64M -f 4 --json
  symmem bench all_reduce_rms_norm --dtype bf16 --hidden 8192 --sizes 16K,1M --late 300us
  mpirun -n 4 symmem bench barrier)";

constexpr const char* kTuneExamples = R"(Examples:
  symmem tune -n 8 -o tuning.txt
  SYMMEM_TUNING=tuning.txt symmem run -n 8 -- ./program)";

constexpr const char* kReportExamples = R"(Examples:
  symmem report
  CUDA_VISIBLE_DEVICES=4,5,6,7 symmem report -o four-gpus.md)";

struct RanksFlags {
  Typed count;
  Typed backend;
  Typed timeout;
  Typed cpu_threads;
  bool threads = false;
  bool processes = false;
};

/// CLI11 only collects the text. Our own parsers read it, so that flags, variables and the Python
/// package take the same spellings.
CLI::Option* add_value(CLI::App& command, const std::string& names, Typed& value,
                       const std::string& placeholder, const std::string& help) {
  const auto store = [&value](const CLI::results_t& texts) {
    value = texts.back();
    return true;
  };
  return command.add_option(names, CLI::callback_t(store), help)
      ->type_name(placeholder)
      ->take_last();
}

CLI::Option* add_switch(CLI::App& command, const std::string& names, bool& value,
                        const std::string& help) {
  return command.add_flag_callback(
      names, [&value] { value = true; }, help);
}

void add_ranks_flags(CLI::App& command, RanksFlags& flags) {
  add_value(command, "-n,--ranks", flags.count, "N", "How many ranks (the launcher's, else 2)");
  add_value(command, "--backend", flags.backend, "NAME",
            "host, cuda, nccl, nvshmem or auto (a GPU if there is one)");
  auto* threads = add_switch(command, "--threads", flags.threads, "Run the ranks as threads");
  add_switch(command, "--processes", flags.processes, "Run the ranks as processes")
      ->excludes(threads);
  add_value(command, "--timeout", flags.timeout, "TIME",
            "The longest wait for a rank, such as 500ms (SYMMEM_TIMEOUT, else 30s)");
}

void add_bench_flags(CLI::App& command, BenchFlags& flags) {
  command.add_option("OPERATION", flags.operation, "One of: " + operation_names())->type_name("");
  add_value(command, "-d,--dtype", flags.type, "TYPE", "Such as bf16 or int32 (float32)");
  add_value(command, "-o,--op", flags.reduce_op, "OP", "Such as avg, max or bit_or (sum)");
  auto* sizes = add_value(command, "--sizes", flags.sizes, "LIST",
                          "Bytes of the larger operand, such as 8,16K,1.5M");
  add_value(command, "-b,--minbytes", flags.first_size, "SIZE", "A sweep's first size (8)")
      ->excludes(sizes);
  add_value(command, "-e,--maxbytes", flags.last_size, "SIZE", "A sweep's last size (64M)")
      ->excludes(sizes);
  add_value(command, "-f,--stepfactor", flags.factor, "N", "The factor between its sizes (2)")
      ->excludes(sizes);
  add_value(command, "--buffers", flags.buffers, "KIND", "symmetric or ordinary (symmetric)");
  add_value(command, "--algorithm", flags.algorithm, "NAME",
            "packet, one_shot, two_shot, staged, multicast, copy_engine or engine (the library's "
            "choice)");
  add_switch(command, "--in-place", flags.in_place, "Write the result over the input");
  add_value(command, "--max-blocks", flags.max_blocks, "N", "The most thread blocks per kernel");
  add_value(command, "--hidden", flags.hidden, "N",
            "Elements of a token, where the operation takes tokens (4096)");
  add_value(command, "--late", flags.late, "TIME",
            "How late rank 0 comes to each call, such as 300us; that is not counted");
}

int parse_rank_count(const std::string& text) {
  return static_cast<int>(detail::parse_integer(text, "-n", 1, kMaxRanks));
}

std::vector<int> parse_thread_counts(const std::string& list) {
  std::vector<int> counts;
  std::istringstream items(list + ',');
  for (std::string item; std::getline(items, item, ',');) {
    counts.push_back(
        static_cast<int>(detail::parse_integer(item, "--cpu-threads", 1, detail::kMostCpuThreads)));
  }
  return counts;
}

RanksRequest interpret(const RanksFlags& flags, const std::vector<std::string>& arguments) {
  RanksRequest request = {.arguments = arguments};
  if (flags.count) request.count = parse_rank_count(*flags.count);
  if (flags.backend) request.backend = detail::parse_backend(*flags.backend, "--backend");
  if (flags.timeout) request.timeout = detail::parse_duration(*flags.timeout, "--timeout");
  if (flags.cpu_threads) request.cpu_threads = parse_thread_counts(*flags.cpu_threads);
  if (flags.threads) request.kind = RankKind::threads;
  if (flags.processes) request.kind = RankKind::processes;
  return request;
}

/// Cuts `run`'s program off the arguments, so that its flags are never taken for ours. It starts
/// after "--", or at the first word that is neither a flag nor the value of -n.
std::vector<std::string> take_program(std::vector<std::string>& arguments) {
  if (arguments.empty() || arguments.front() != "run") return {};
  auto end = arguments.begin() + 1;
  for (; end != arguments.end() && *end != "--"; ++end) {
    const bool is_count = end[-1] == "-n" || end[-1] == "--ranks";
    if (!is_count && !end->starts_with('-')) break;
  }
  const bool has_separator = end != arguments.end() && *end == "--";
  std::vector<std::string> program(has_separator ? end + 1 : end, arguments.end());
  arguments.erase(end, arguments.end());
  return program;
}

}  // namespace

Request parse_command_line(int argc, const char* const* argv) {
  std::vector<std::string> arguments(argv + 1, argv + argc);
  const std::vector<std::string> program = take_program(arguments);
  RanksFlags ranks;
  BenchFlags bench_flags;
  Typed output;
  Typed time_limit;
  Typed part;
  bool json = false;
  bool is_quick = false;

  CLI::App app("Symmetric memory for CPUs and GPUs.", "symmem");
  app.set_version_flag("--version", concat("symmem ", version()), "Print the version and exit");
  app.require_subcommand(0, 1);
  auto* info = app.add_subcommand("info", "Show the backends and devices of this machine");
  auto* run = app.add_subcommand("run", "Start N ranks of the program that follows '--'");
  auto* check = app.add_subcommand("check", "Test every operation against a plain loop");
  auto* bench = app.add_subcommand("bench", "Time an operation, and check its results");
  auto* tune =
      app.add_subcommand("tune", "Measure where each algorithm is the fastest, and save it");
  auto* report = app.add_subcommand("report", "Test and time this machine, into one Markdown file");
  app.footer(kExamples);
  report->footer(kReportExamples);
  run->footer(kRunExamples);
  check->footer(kCheckExamples);
  bench->footer(kBenchExamples);
  tune->footer(kTuneExamples);

  add_value(*run, "-n,--ranks", ranks.count, "N", "How many ranks");
  add_ranks_flags(*check, ranks);
  add_ranks_flags(*bench, ranks);
  for (auto* command : {check, bench}) {
    add_value(*command, "--cpu-threads", ranks.cpu_threads, "N",
              "Threads for each rank on the host, or a list such as 1,3,8 (1)");
  }
  add_bench_flags(*bench, bench_flags);
  add_ranks_flags(*tune, ranks);
  add_value(*tune, "-o,--output", output, "FILE",
            "The table to create or update (SYMMEM_TUNING, else symmem-tuning.txt)");
  add_switch(*check, "--quick", is_quick, "Run the shorter suite");
  add_value(*report, "-o,--output", output, "FILE", "Where to write it (symmem-report.md)");
  add_value(*report, "-n,--ranks", ranks.count, "N",
            "How many ranks (one for each GPU, else for up to 8 cores; at least 2)");
  add_value(*report, "--time-limit", time_limit, "TIME", "For all parts together (280s)");
  add_switch(*report, "--quick", is_quick, "Run the shorter suite, and time one all-reduce");
  add_value(*report, "--part", part, "NAME", "")->group("");
  for (auto* command : {info, check, bench}) {
    add_switch(*command, "--json", json, "Print JSON instead of a table");
  }

  try {
    std::vector<std::string> last_first(arguments.rbegin(), arguments.rend());
    app.parse(last_first);
  } catch (const CLI::CallForHelp&) {
    return TextRequest{app.help()};
  } catch (const CLI::CallForVersion& version_line) {
    return TextRequest{concat(version_line.what(), '\n')};
  } catch (const CLI::ParseError& error) {
    const auto commands = app.get_subcommands();
    reject(error.what(), "; see 'symmem ", commands.empty() ? "" : commands[0]->get_name() + " ",
           "--help'");
  }

  const Format format = json ? Format::json : Format::table;
  if (info->parsed()) return InfoRequest{format};
  if (check->parsed()) return CheckRequest{interpret(ranks, arguments), format, is_quick};
  if (bench->parsed()) {
    BenchRequest request = interpret(bench_flags);
    request.ranks = interpret(ranks, arguments);
    request.format = format;
    return request;
  }
  if (tune->parsed()) {
    if (!output) output = detail::environment(detail::kTuningVariable);
    return TuneRequest{interpret(ranks, arguments), output.value_or("symmem-tuning.txt")};
  }
  if (report->parsed()) {
    return ReportRequest{interpret(ranks, arguments), output.value_or("symmem-report.md"),
                         detail::parse_duration(time_limit.value_or("280s"), "--time-limit"),
                         is_quick, part};
  }
  if (!run->parsed())
    reject("name a command: info, run, check, bench, tune or report; see 'symmem --help'");
  if (!ranks.count || program.empty()) {
    reject("run needs ", ranks.count ? "a program" : "a number of ranks",
           ", as in 'symmem run -n 4 -- ./program'");
  }
  return RunRequest{parse_rank_count(*ranks.count), program};
}

}  // namespace symmem::cli
