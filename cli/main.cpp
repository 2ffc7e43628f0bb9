#include <exception>
#include <iostream>
#include <variant>

#include <symmem/error.hpp>

#include "cli/command_line.hpp"
#include "cli/commands.hpp"
#include "cli/run/job.hpp"
#include "cli/settings.hpp"
#include "cli/status.hpp"

namespace symmem::cli {
namespace {

int execute(const TextRequest& request) {
  std::cout << request.text;
  return kSuccess;
}

int execute(const RunRequest& request) {
  // A bad variable is said once here, instead of by every rank.
  read_settings();
  return run_job(request.program, request.ranks, Report::every_failure);
}

int run_command(int argc, const char* const* argv) {
  const Request request = parse_command_line(argc, argv);
  const int status = std::visit([](const auto& each) { return execute(each); }, request);
  if (!std::cout.flush()) detail::fail(ErrorCode::system, "cannot write to standard output");
  return status;
}

}  // namespace
}  // namespace symmem::cli

int main(int argc, char** argv) {
  using namespace symmem;
  try {
    return cli::run_command(argc, argv);
  } catch (const Error& error) {
    cli::say(error.what());
    return error.code() == ErrorCode::invalid_argument ? cli::kMisuse : cli::kFailure;
  } catch (const std::exception& error) {
    cli::say(error.what());
    return cli::kFailure;
  }
}
