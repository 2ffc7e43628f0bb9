#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstddef>
#include <string>

#include "fakes/bookkeeping.hpp"
#include "support/unique_fd.hpp"

// Memory that the fakes of several processes share.
namespace symmem::fake {

using detail::UniqueFd;

/// Plain bytes with which any process can open a file, for as long as its maker keeps it open.
struct FileName {
  pid_t process;
  int descriptor;

  static FileName of(const UniqueFd& file) { return {::getpid(), file.get()}; }

  [[nodiscard]] UniqueFd open() const {
    const std::string path =
        "/proc/" + std::to_string(process) + "/fd/" + std::to_string(descriptor);
    return UniqueFd(::open(path.c_str(), O_RDWR | O_CLOEXEC));
  }
};

/// Zeroed. Empty if the process has no descriptor left.
inline UniqueFd make_file(std::size_t bytes) {
  UniqueFd file(::memfd_create("fake-gpu", MFD_CLOEXEC));
  return file && ::ftruncate(file.get(), static_cast<off_t>(bytes)) == 0 ? std::move(file)
                                                                         : UniqueFd();
}

inline std::size_t size_of(const UniqueFd& file) {
  struct stat status {};
  return ::fstat(file.get(), &status) == 0 ? static_cast<std::size_t>(status.st_size) : 0;
}

class FileView {
 public:
  FileView(const UniqueFd& file, std::size_t offset, std::size_t bytes)
      : data_(::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(),
                     static_cast<off_t>(offset))),
        bytes_(bytes) {
    demand(data_ != MAP_FAILED, "a handle outlives the attempts to use it");
  }
  FileView(const FileView&) = delete;
  FileView& operator=(const FileView&) = delete;
  ~FileView() { ::munmap(data_, bytes_); }

  template <class T>
  [[nodiscard]] T* as() const {
    return static_cast<T*>(data_);
  }

 private:
  void* data_;
  std::size_t bytes_;
};

}  // namespace symmem::fake
