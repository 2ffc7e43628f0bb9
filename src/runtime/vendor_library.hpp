#pragma once

#include <memory>
#include <string>

#include "support/errors.hpp"

namespace symmem::detail {

/// One of NVIDIA's libraries, found at run time. Closed with this object.
class VendorLibrary {
 public:
  struct Name {
    /// "libnccl.so.2".
    const char* file;
    /// Its folder in site-packages/nvidia; null for a library that only the system provides.
    const char* package = nullptr;
    /// The variable that may name its installation.
    const char* home_variable = nullptr;
  };

  /// Takes the first of: a copy that is loaded already; LD_LIBRARY_PATH; the home variable; the
  /// active virtual or conda environment; the system's; any other Python's packages. A file that is
  /// found but broken is a problem(), and ends the search.
  explicit VendorLibrary(const Name& name);

  /// Leaves `function` null, and notes a problem, if the library lacks the symbol.
  template <class Function>
  void resolve(Function*& function, const char* symbol) {
    function = reinterpret_cast<Function*>(find(symbol));
  }

  /// For a symbol that the library may lack.
  template <class Function>
  void resolve_if_present(Function*& function, const char* symbol) {
    const std::string before = problem_;
    resolve(function, symbol);
    problem_ = before;
  }

  /// Why the library cannot be used, without a remedy; empty if it can.
  [[nodiscard]] const std::string& problem() const noexcept { return problem_; }
  [[nodiscard]] const std::string& path() const noexcept { return path_; }

 private:
  bool open(const std::string& file, int flags);
  void* find(const char* symbol);

  std::shared_ptr<void> handle_;
  std::string path_;
  std::string problem_;
};

/// The process's one `Loaded`, whose constructor opens a library and fills in its `info`. It is
/// never unloaded, as vendors leave threads and exit handlers. If it is unavailable this throws,
/// and the next call tries again.
template <class Loaded>
const Loaded& load_for_good() {
  static const Loaded* const instance = [] {
    auto loaded = std::make_unique<Loaded>();
    if (!loaded->info.available) fail(ErrorCode::unavailable, loaded->info.reason);
    return loaded.release();
  }();
  return *instance;
}

}  // namespace symmem::detail
