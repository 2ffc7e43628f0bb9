#include "runtime/vendor_library.hpp"

#include <dlfcn.h>
#include <elf.h>
#include <link.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <optional>
#include <sstream>
#include <vector>

#include "support/errors.hpp"
#include "support/text.hpp"

namespace symmem::detail {
namespace {

namespace fs = std::filesystem;
using Paths = std::vector<fs::path>;

Paths paths_in(const char* variable) {
  Paths paths;
  std::istringstream list(environment(variable).value_or(""));
  for (std::string path; std::getline(list, path, ':');) {
    if (!path.empty()) paths.emplace_back(path);
  }
  return paths;
}

/// Adds the folders in which NVIDIA's wheel lands for each Python under `prefix`, newest first.
void add_wheel_folders(const fs::path& prefix, const char* package, Paths& folders) {
  Paths pythons;
  std::error_code error;
  for (fs::directory_iterator entry(prefix / "lib", error), end; !error && entry != end;
       entry.increment(error)) {
    if (entry->path().filename().string().starts_with("python3")) pythons.push_back(entry->path());
  }
  std::ranges::sort(pythons, [](const fs::path& first, const fs::path& second) {
    return ::strverscmp(first.c_str(), second.c_str()) > 0;
  });
  for (const fs::path& python : pythons) {
    for (const char* packages : {"site-packages", "dist-packages"}) {
      folders.push_back(python / packages / "nvidia" / package / "lib");
    }
  }
}

/// The folders that the user has pointed at. They come before the system's.
Paths chosen_folders(const VendorLibrary::Name& name) {
  Paths folders = paths_in("LD_LIBRARY_PATH");
  if (name.package == nullptr) return folders;
  for (const fs::path& home : paths_in(name.home_variable)) folders.push_back(home / "lib");
  Paths package_roots = paths_in("PYTHONPATH");
  // Where symmem itself is a Python package, NVIDIA's lie beside it.
  if (Dl_info self{}; ::dladdr(reinterpret_cast<void*>(&paths_in), &self) != 0) {
    package_roots.push_back(fs::path(self.dli_fname).parent_path().parent_path());
  }
  for (const fs::path& root : package_roots) {
    folders.push_back(root / "nvidia" / name.package / "lib");
  }
  for (const char* variable : {"VIRTUAL_ENV", "CONDA_PREFIX"}) {
    for (const fs::path& prefix : paths_in(variable)) {
      add_wheel_folders(prefix, name.package, folders);
      folders.push_back(prefix / "lib");
    }
  }
  return folders;
}

Paths other_folders(const VendorLibrary::Name& name) {
  Paths folders;
  for (const fs::path& programs : paths_in("PATH")) {
    add_wheel_folders(programs / "..", name.package, folders);
  }
  for (const fs::path& home : paths_in("HOME")) {
    add_wheel_folders(home / ".local", name.package, folders);
  }
  return folders;
}

template <class T>
bool read(std::istream& file, T& value) {
  return static_cast<bool>(file.read(reinterpret_cast<char*>(&value), sizeof(value)));
}

std::optional<Elf64_Ehdr> read_header(std::istream& file) {
  Elf64_Ehdr header{};
  if (read(file, header) && std::memcmp(header.e_ident, ELFMAG, SELFMAG) == 0) return header;
  return std::nullopt;
}

/// Passes over a 32-bit library, as the loader does.
std::optional<std::string> find_in(const Paths& folders, const char* name) {
  for (const fs::path& folder : folders) {
    std::ifstream file(folder / name, std::ios::binary);
    if (!file) continue;
    const std::optional<Elf64_Ehdr> header = read_header(file);
    if (!header || header->e_ident[EI_CLASS] == ELFCLASS64) return (folder / name).string();
  }
  return std::nullopt;
}

/// dlopen reports other damage, but answers a file that is cut short with SIGBUS.
bool is_cut_short(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  const std::optional<Elf64_Ehdr> header = read_header(file);
  if (!header) return false;
  std::error_code error;
  const std::uintmax_t size = fs::file_size(path, error);
  file.seekg(static_cast<std::streamoff>(header->e_phoff));
  for (int index = 0; index < header->e_phnum; ++index) {
    Elf64_Phdr segment{};
    if (!read(file, segment) || segment.p_offset + segment.p_filesz > size) return true;
  }
  return false;
}

}  // namespace

VendorLibrary::VendorLibrary(const Name& name) {
  if (open(name.file, RTLD_NOLOAD)) return;
  std::optional<std::string> file = find_in(chosen_folders(name), name.file);
  if (!file && open(name.file, 0)) return;
  if (!file && name.package != nullptr) file = find_in(other_folders(name), name.file);
  if (file && is_cut_short(*file)) {
    problem_ = concat("cannot load ", *file, ": the file is cut short");
  } else if (file) {
    open(*file, 0);
  }
}

bool VendorLibrary::open(const std::string& file, int flags) {
  void* handle = ::dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL | flags);
  if (handle == nullptr) {
    const char* message = ::dlerror();  // NOLINT(concurrency-mt-unsafe): kept per thread.
    problem_ = concat("cannot load ", message != nullptr ? message : file);
    return false;
  }
  handle_.reset(handle, ::dlclose);
  problem_.clear();
  const link_map* loaded = nullptr;
  path_ =
      ::dlinfo(handle, RTLD_DI_LINKMAP, static_cast<void*>(&loaded)) == 0 ? loaded->l_name : file;
  return true;
}

void* VendorLibrary::find(const char* symbol) {
  void* address = handle_ ? ::dlsym(handle_.get(), symbol) : nullptr;
  if (address == nullptr && problem_.empty()) problem_ = concat(path_, " lacks ", symbol);
  return address;
}

}  // namespace symmem::detail
