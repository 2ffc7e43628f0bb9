#include "cli/report/findings.hpp"

#include <sys/utsname.h>

#include <algorithm>
#include <iomanip>
#include <nlohmann/json.hpp>

#include <symmem/backend.hpp>

#include "support/errors.hpp"
#include "support/text.hpp"

namespace symmem::cli {
namespace {

using detail::concat;
using Json = nlohmann::json;

/// The objects that have that key. Vendors' logs and a last line that was cut short are passed
/// over.
std::vector<Json> lines_with(const char* key, const PartOutcome& outcome) {
  std::vector<Json> found;
  std::istringstream lines(outcome.output);
  for (std::string line; std::getline(lines, line);) {
    Json object = Json::parse(line, nullptr, false);
    if (object.is_object() && object.contains(key)) found.push_back(std::move(object));
  }
  return found;
}

std::string text_of(const Json& value) {
  return value.is_string() ? value.get<std::string>() : value.dump();
}

std::string with_digits(double value, int digits) {
  return concat(std::fixed, std::setprecision(digits), value);
}

std::string table_row(const std::vector<std::string>& cells) {
  std::string row = "|";
  for (const std::string& cell : cells) row += ' ' + cell + " |";
  return row + '\n';
}

std::string table_head(const std::vector<std::string>& titles) {
  return '\n' + table_row(titles) + table_row({titles.size(), "---"});
}

std::string bullets(const std::vector<std::string>& items) {
  std::string list;
  for (const std::string& item : items) list += concat("- ", item, ".\n");
  return list;
}

}  // namespace

void Findings::add_heading(std::string_view title) {
  text_ << "\n## " << title << '\n';
}

void Findings::skip(std::string_view part, const std::string& reason) {
  text_ << '\n' << part << ": not run, as " << reason << ".\n";
}

bool Findings::judge(std::string_view part, const PartOutcome& outcome, bool has_result) {
  if (outcome.failure.empty() && has_result) return true;
  const std::string cause = outcome.failure.empty() ? "it gave no result" : outcome.failure;
  text_ << '\n' << part << ": **FAILED**: " << cause << ".\n";
  faults_.push_back(concat(part, ": ", cause));
  return false;
}

void Findings::explain_missing_gpus(const std::string& reason) {
  for (const char* absence : {"no CUDA driver", "sees no GPU", "too old", "without GPU kernels"}) {
    if (reason.find(absence) != std::string::npos) return add_limit("No GPU was tested: " + reason);
  }
  faults_.push_back("The GPUs' driver: " + reason);
}

Machine Findings::add_machine(const PartOutcome& outcome) {
  add_heading("Machine");
  const std::vector<Json> lines = lines_with("backends", outcome);
  // If the driver hangs, the host can still be tested.
  if (!judge("Listing the devices", outcome, !lines.empty())) return {.backends = {{"host", ""}}};
  const Json& info = lines.front();
  Machine machine = {.cores = info.at("usable_cores"),
                     .gpus = static_cast<int>(info.at("gpus").size()),
                     .sweeps_on_gpu = info.at("default_backend") != "host"};

  utsname system{};
  ::uname(&system);
  text_ << "\nLinux on " << system.machine << ", " << machine.cores << " usable cores with "
        << text_of(info.at("simd")) << ", NUMA nodes " << info.at("cpu_nodes") << ", "
        << info.at("available_memory_bytes").get<std::size_t>() / (1 << 30) << " GiB free, "
        << (info.at("huge_pages") ? "with" : "without") << " huge pages.\n"
        << table_head({"Backend", "Available", "Version", "Remarks"});
  for (const Json& backend : info.at("backends")) {
    const std::string name = backend.at("name");
    const std::string reason = without_names(backend.at("reason"));
    const std::string limits = backend.at("limits");
    text_ << table_row({name, backend.at("available") ? "yes" : "no", backend.at("version"),
                        reason.empty() ? limits : reason});
    machine.backends.emplace_back(name, reason);
    if (name == "cuda" && !reason.empty()) explain_missing_gpus(reason);
    if (name == "nccl") machine.nccl_can_share_a_gpu = limits.find("share a GPU") == limits.npos;
  }
  if (machine.gpus == 0) return machine;
  text_ << table_head({"GPU", "Name", "Compute capability", "SMs"});
  for (const Json& gpu : info.at("gpus")) {
    text_ << table_row({text_of(gpu.at("index")), gpu.at("name"), gpu.at("compute_capability"),
                        text_of(gpu.at("multiprocessors"))});
  }
  return machine;
}

bool Findings::add_links(const PartOutcome& outcome) {
  const std::vector<Json> matrices = lines_with("links", outcome);
  judge("The test of the links", outcome, !matrices.empty());
  if (matrices.empty()) return false;
  const Json& matrix = matrices.front();
  const std::vector<std::string> cells = matrix.at("links");
  const int ranks = matrix.at("ranks");
  std::vector<std::string> titles = {"From rank"};
  for (int to = 0; to < ranks; ++to) titles.push_back(concat("To ", to));
  text_ << table_head(titles);
  for (auto row = cells.begin(); row != cells.end(); row += ranks) {
    text_ << "| " << (row - cells.begin()) / ranks << ' ' << table_row({row, row + ranks});
  }

  const auto count = [&](const char* kind) { return std::ranges::count(cells, kind); };
  const std::string fault = without_names(matrix.at("fault"));
  const bool is_one_gpu = count("same GPU") == std::ssize(cells);
  if (count("LOSES WRITES") != 0) {
    judge("The write test", {.output = {}, .failure = fault}, true);
  } else {
    text_ << "\nThe write test: every write to memory that could be mapped has arrived.\n";
    if (!fault.empty()) add_limit("The backend auto must go through NCCL, since " + fault);
  }
  if (is_one_gpu) add_limit("The ranks share one GPU, so no link was tested or timed");
  if (count("PCIe") != 0) {
    add_limit(concat(count("PCIe"), " of ", ranks * (ranks - 1),
                     " links are PCIe, without native atomics, so a remote add is refused there"));
  }
  text_ << "\nFabric handles, with which a team can span machines: "
        << (matrix.at("has_fabric_handles") ? "yes" : "no") << ".\n";

  for (const Json& line : lines_with("no_multicast", outcome)) {
    const std::string obstacle = without_names(line.at("no_multicast"));
    if (obstacle.empty()) {
      text_ << "\nMulticast: yes, and the switch's sum is right.\n";
    } else if (obstacle.find("self-test failed") != std::string::npos) {
      judge("Multicast", {.output = {}, .failure = obstacle}, true);
    } else {
      text_ << "\nMulticast: no; " << obstacle << ".\n";
      if (!is_one_gpu) add_limit("There is no multicast: " + obstacle);
    }
  }
  return !fault.empty();
}

void Findings::add_check(const std::string& backend, const PartOutcome& outcome) {
  const std::string part = concat("The self-test on ", backend);
  const std::vector<Json> lines = lines_with("sections", outcome);
  const bool is_right = judge(part, outcome, !lines.empty() && lines.front().at("ok"));
  if (lines.empty()) return;
  const Json& check = lines.front();
  if (is_right) {
    text_ << '\n'
          << part << ": all " << check.at("cases")
          << " cases are right (ranks: " << check.at("ranks") << ", as "
          << text_of(check.at("ranks_as")) << ").\n";
    return;
  }
  text_ << table_head({"Section", "Cases", "Wrong"});
  for (const Json& section : check.at("sections")) {
    text_ << table_row(
        {section.at("name"), text_of(section.at("cases")), text_of(section.at("wrong"))});
  }
}

void Findings::add_sweep(const PartOutcome& sweep, const PartOutcome& nccl) {
  const std::vector<Json> ours = lines_with("time_us", sweep);
  const std::vector<Json> theirs = lines_with("time_us", nccl);
  const auto are_right = [](const std::vector<Json>& rows) {
    return !rows.empty() &&
           std::ranges::all_of(rows, [](const Json& row) { return row.at("wrong") == 0; });
  };
  judge("The sweep", sweep, are_right(ours));
  if (!nccl.output.empty() || !nccl.failure.empty())
    judge("NCCL's own sweep", nccl, are_right(theirs));
  const std::vector<Json> heading = lines_with("peak_gbps", sweep);
  if (heading.empty()) return;

  const double peak = heading.front().at("peak_gbps");
  text_ << '\n' << text_of(heading.front().at("placement")) << ", in float32 on symmetric buffers.";
  if (peak > 0) {
    text_ << " The peak is " << with_digits(peak, 1)
          << " GB/s: the rate of a plain copy from each rank into the next one's memory, all at "
             "once, at the largest size.";
  }
  text_ << ' ' << text_of(heading.front().at("caveat")) << '\n'
        << table_head({"Operation", "Size", "Algorithm", "Time, µs", "Bus GB/s", "Of the peak",
                       "NCCL, µs", "NCCL's time over ours", "Wrong"});
  for (const Json& row : ours) {
    const double time = row.at("time_us");
    const double rate = row.at("busbw_gbps");
    const auto peer = std::ranges::find_if(theirs, [&](const Json& other) {
      return other.at("op") == row.at("op") && other.at("bytes") == row.at("bytes");
    });
    const double peer_time = peer != theirs.end() ? peer->at("time_us").get<double>() : 0;
    text_ << table_row({row.at("op"), detail::format_size(row.at("bytes")), row.at("algorithm"),
                        with_digits(time, 2), with_digits(rate, 1),
                        peak > 0 ? with_digits(100 * rate / peak, 0) + '%' : "-",
                        peer_time > 0 ? with_digits(peer_time, 2) : "-",
                        peer_time > 0 ? with_digits(peer_time / time, 2) : "-",
                        text_of(row.at("wrong"))});
  }
}

std::string Findings::verdict() const {
  const std::string limits = limits_.empty() ? "" : "Limits:\n\n" + bullets(limits_) + '\n';
  if (is_right()) return limits + "**PASSED**: every result in this report is right.\n";
  return concat(limits, "Faults:\n\n", bullets(faults_), "\n**FAILED**: ", faults_.size(),
                faults_.size() == 1 ? " part" : " parts", " went wrong or did not finish.\n");
}

std::string Findings::markdown() const {
  return concat("# symmem ", version(), " on this machine\n", text_.str(), "\n## Verdict\n\n",
                verdict());
}

}  // namespace symmem::cli
