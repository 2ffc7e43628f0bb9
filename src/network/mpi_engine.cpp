#include "network/mpi_engine.hpp"

#include <dlfcn.h>
#include <unistd.h>

#include <array>
#include <cstdint>
#include <cstdlib>
#include <functional>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "network/polling.hpp"
#include "support/digest.hpp"
#include "support/errors.hpp"
#include "support/text.hpp"

namespace symmem::detail::mpi {
namespace {

/// A pointer in Open MPI and an int in MPICH. Both pass in one register, and on our little-endian
/// machines an int is written to the low half.
using Handle = std::uintptr_t;
/// Larger than either's MPI_Status.
using StatusSpace = std::array<std::uint64_t, 8>;

constexpr int kThreadSerialized = 2;
/// The tags below are for directories.
constexpr int kFirstGroupTag = 4096;

// clang-format off
#define SYMMEM_MPI_FUNCTIONS(X)                                      \
  X(MPI_Initialized, int*)                                           \
  X(MPI_Finalized, int*)                                             \
  X(MPI_Init_thread, int*, char***, int, int*)                       \
  X(MPI_Finalize, void)                                              \
  X(MPI_Comm_rank, Handle, int*)                                     \
  X(MPI_Comm_size, Handle, int*)                                     \
  X(MPI_Comm_idup, Handle, Handle*, Handle*)                         \
  X(MPI_Comm_set_errhandler, Handle, Handle)                         \
  X(MPI_Isend, const void*, int, Handle, int, int, Handle, Handle*)  \
  X(MPI_Irecv, void*, int, Handle, int, int, Handle, Handle*)        \
  X(MPI_Test, Handle*, int*, StatusSpace*)                           \
  X(MPI_Cancel, Handle*)                                             \
  X(MPI_Error_string, int, char*, int*)
// clang-format on

void* open_library(const Launch& launch) {
  std::vector<const char*> files;
  if (launch.launcher != "PMI") files.push_back("libmpi.so.40");
  if (launch.launcher != "Open MPI") files.insert(files.end(), {"libmpi.so.12", "libmpich.so.12"});
  std::string problems;
  // The program's own copy comes first. Global: an MPI's plug-ins look for its symbols.
  for (const int flags : {RTLD_NOLOAD, 0}) {
    for (const char* file : files) {
      if (void* library = ::dlopen(file, RTLD_NOW | RTLD_GLOBAL | flags)) return library;
      const char* problem = ::dlerror();  // NOLINT(concurrency-mt-unsafe): it is by thread.
      if (flags == 0) problems += concat(problem != nullptr ? problem : file, "; ");
    }
  }
  fail(ErrorCode::unavailable, "ranks on several hosts need MPI, which does not load: ", problems,
       "put the library of the launcher's MPI on LD_LIBRARY_PATH");
}

/// Never unloaded or destroyed.
struct Library {
  explicit Library(const Launch& launch) {
    void* library = open_library(launch);
    const auto find = [&](const char* name) {
      void* symbol = ::dlsym(library, name);
      if (symbol == nullptr) fail(ErrorCode::unavailable, "the MPI library lacks ", name);
      return symbol;
    };
#define SYMMEM_RESOLVE_MPI(name, ...) name = reinterpret_cast<decltype(name)>(find(#name));
    SYMMEM_MPI_FUNCTIONS(SYMMEM_RESOLVE_MPI)
#undef SYMMEM_RESOLVE_MPI
    if (::dlsym(library, "ompi_mpi_comm_world") == nullptr) return;
    // A program that is linked to Open MPI has its own copies of these, which are the ones in use.
    const auto object = [&](const char* name) {
      void* copy = ::dlsym(RTLD_DEFAULT, name);
      return reinterpret_cast<Handle>(copy != nullptr ? copy : find(name));
    };
    world = object("ompi_mpi_comm_world");
    byte = object("ompi_mpi_byte");
    errors_return = object("ompi_mpi_errors_return");
  }

  [[nodiscard]] std::string describe(int result) const {
    std::array<char, 2048> text{};
    int length = 0;
    MPI_Error_string(result, text.data(), &length);
    return text.data();
  }

  [[nodiscard]] bool has_ended() const {
    int flag = 0;
    MPI_Finalized(&flag);
    return flag != 0;
  }

#define SYMMEM_DECLARE_MPI(name, ...) int (*name)(__VA_ARGS__) = nullptr;
  SYMMEM_MPI_FUNCTIONS(SYMMEM_DECLARE_MPI)
#undef SYMMEM_DECLARE_MPI
  // MPICH's values.
  Handle world = 0x44000000;
  Handle byte = 0x4c00010d;
  Handle errors_return = 0x54000001;

  /// Our own, so that no message of the program's can match one of ours.
  Handle communicator = 0;
  /// Around every call, and for the rest of these members.
  std::mutex mutex;
  bool has_given_up = false;
  pid_t process = ::getpid();
};

/// MPI_Finalize waits for all ranks without a deadline. After a failure it is skipped, and the
/// launcher then ends the job.
void finalize_at_exit(int status, void* argument) {
  auto& library = *static_cast<Library*>(argument);
  if (status != 0 || library.process != ::getpid()) return;
  const std::scoped_lock lock(library.mutex);
  if (!library.has_given_up && !library.has_ended()) library.MPI_Finalize();
}

class MpiBatch final : public Batch {
 public:
  MpiBatch(Library& library, std::span<const Transfer> transfers,
           std::shared_ptr<const void> memory)
      : library_(library),
        memory_(std::move(memory)),
        requests_(transfers.size()),
        is_one_receive_(transfers.size() == 1 && transfers[0].direction == Direction::receive) {
    const std::scoped_lock lock(library.mutex);
    if (library.has_ended()) state_.failure = "the program has called MPI_Finalize";
    for (std::size_t index = 0; index < transfers.size() && state_.failure.empty(); ++index) {
      const auto& [direction, peer, data, bytes, tag] = transfers[index];
      const auto count = static_cast<int>(bytes);
      Handle* request = &requests_[index];
      note(direction == Direction::send ? library.MPI_Isend(data, count, library.byte, peer, tag,
                                                            library.communicator, request)
                                        : library.MPI_Irecv(data, count, library.byte, peer, tag,
                                                            library.communicator, request));
    }
  }
  MpiBatch(const MpiBatch&) = delete;
  MpiBatch& operator=(const MpiBatch&) = delete;

  /// MPI cannot take back a transfer that has begun, only a receive that nothing has matched.
  ~MpiBatch() override {
    if (is_one_receive_ && state_.finished == 0 && state_.failure.empty() && cancel()) poll();
    if (state_.finished == requests_.size()) return;
    keep_for_ever(std::move(memory_));
    const std::scoped_lock lock(library_.mutex);
    library_.has_given_up = true;
  }

  BatchState poll() override {
    const std::scoped_lock lock(library_.mutex);
    while (state_.finished < requests_.size() && state_.failure.empty()) {
      int is_done = 0;
      StatusSpace status{};
      note(library_.MPI_Test(&requests_[state_.finished], &is_done, &status));
      if (is_done == 0 || !state_.failure.empty()) break;
      ++state_.finished;
    }
    return state_;
  }

 private:
  bool cancel() {
    const std::scoped_lock lock(library_.mutex);
    return !library_.has_ended() && library_.MPI_Cancel(requests_.data()) == 0;
  }

  void note(int result) {
    if (result != 0) state_.failure = library_.describe(result);
  }

  Library& library_;
  std::shared_ptr<const void> memory_;
  std::vector<Handle> requests_;
  bool is_one_receive_;
  BatchState state_;
};

class MpiEngine final : public Engine {
 public:
  MpiEngine(Library& library, int rank)
      : Engine({"mpi", rank}, kFirstGroupTag), library_(library) {}

  std::unique_ptr<Batch> start(int /*queue*/, std::span<const Transfer> transfers,
                               std::shared_ptr<const void> memory) override {
    return std::make_unique<MpiBatch>(library_, transfers, std::move(memory));
  }

 private:
  Library& library_;
};

std::shared_ptr<Engine> start_engine(Library& library, const Launch& launch, Duration timeout) {
  const std::scoped_lock lock(library.mutex);
  const auto check = [&](int result) {
    if (result != 0) fail(ErrorCode::system, "MPI does not start: ", library.describe(result));
  };
  if (library.has_ended()) reject("MPI has been finalized; form groups across hosts before that");
  if (library.has_given_up) fail(ErrorCode::unavailable, "MPI has failed to start once already");
  int flag = 0;
  library.MPI_Initialized(&flag);
  if (flag == 0) {
    check(library.MPI_Init_thread(nullptr, nullptr, kThreadSerialized, &flag));
    ::on_exit(finalize_at_exit, &library);
  }
  int rank = 0;
  int size = 0;
  library.MPI_Comm_rank(library.world, &rank);
  library.MPI_Comm_size(library.world, &size);
  if (rank != launch.rank || size != launch.size) {
    fail(ErrorCode::unavailable, "MPI has this process as rank ", rank, " of ", size, ", but ",
         launch.launcher, " as ", launch.rank, " of ", launch.size,
         "; load the launcher's own MPI, and give srun --mpi=pmix or --mpi=pmi2");
  }
  library.has_given_up = true;  // Until the communicator is there.
  Handle request = 0;
  check(library.MPI_Comm_idup(library.world, &library.communicator, &request));
  const bool is_made = poll_until(timeout, [&] {
    StatusSpace status{};
    check(library.MPI_Test(&request, &flag, &status));
    return flag != 0;
  });
  if (!is_made) {
    fail(ErrorCode::timeout, "not all ranks of the MPI job came within ", format_duration(timeout),
         "; all must take part in the first group across hosts");
  }
  library.has_given_up = false;
  check(library.MPI_Comm_set_errhandler(library.communicator, library.errors_return));
  return std::make_shared<MpiEngine>(library, rank);
}

}  // namespace

bool suits(const Launch& launch) {
  return launch.launcher == "Open MPI" || launch.launcher == "PMI" || launch.launcher == "Slurm";
}

std::shared_ptr<Engine> engine(const Launch& launch, Duration timeout) {
  // After a throw, the next call tries again.
  static auto& library = *new Library(launch);
  static const auto& instance = *new std::shared_ptr(start_engine(library, launch, timeout));
  return instance;
}

Directory directory(const Launch& launch, const std::string& name, Duration timeout) {
  static std::mutex mutex;
  static auto& formed = *new std::map<std::string, std::uint64_t>;
  std::unique_lock lock(mutex);
  // With the count, what a failed attempt has left behind is not taken for the next one's.
  std::uint64_t digest = formed[name]++;
  lock.unlock();
  for (const char letter : name) digest = digest_of(digest, letter);
  return Directory::on_engine(engine(launch, timeout), launch.size,
                              static_cast<int>(digest % kFirstGroupTag), timeout);
}

}  // namespace symmem::detail::mpi
