#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace symmem::cli {

/// The file that `-o path` names. A link stays a link, and what it points to is replaced. Throws
/// invalid_argument for a place that cannot be written.
std::filesystem::path writable_target(const std::string& path);

/// Readers see the old file or the new, also after a failure.
void replace_file(const std::filesystem::path& target, std::string_view text);

}  // namespace symmem::cli
