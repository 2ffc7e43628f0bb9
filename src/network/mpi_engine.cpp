#include "network/mpi_engine.hpp"

#include <dlfcn.h>
#include <link.h>
#include <unistd.h>

#include <array>
#include <cstdint>
#include <cstdlib>
#include <list>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "bootstrap/polling.hpp"
#include "support/errors.hpp"
#include "support/text.hpp"
#include "support/wire.hpp"

namespace symmem::detail::mpi {
namespace {

/// A pointer in Open MPI and an int in MPICH. Both pass in one register, and on our little-endian
/// machines an int is written to the low half.
using Handle = std::uintptr_t;
/// Larger than either's MPI_Status.
using StatusSpace = std::array<std::uint64_t, 8>;

using OnCopy = int (*)(Handle, int, void*, void*, void*, int*);
using OnDelete = int (*)(Handle, int, void*, void*);

constexpr int kThreadMultiple = 3;
constexpr int kBoardTag = Transfer{}.tag;

// clang-format off
#define SYMMEM_MPI_FUNCTIONS(X)                                      \
  X(MPI_Initialized, int*)                                           \
  X(MPI_Finalized, int*)                                             \
  X(MPI_Init_thread, int*, char***, int, int*)                       \
  X(MPI_Query_thread, int*)                                          \
  X(MPI_Comm_create_keyval, OnCopy, OnDelete, int*, void*)           \
  X(MPI_Comm_set_attr, Handle, int, void*)                           \
  X(MPI_Finalize, void)                                              \
  X(MPI_Comm_rank, Handle, int*)                                     \
  X(MPI_Comm_size, Handle, int*)                                     \
  X(MPI_Comm_idup, Handle, Handle*, Handle*)                         \
  X(MPI_Comm_set_errhandler, Handle, Handle)                         \
  X(MPI_Isend, const void*, int, Handle, int, int, Handle, Handle*)  \
  X(MPI_Irecv, void*, int, Handle, int, int, Handle, Handle*)        \
  X(MPI_Improbe, int, int, Handle, int*, Handle*, StatusSpace*)      \
  X(MPI_Get_count, const StatusSpace*, Handle, int*)                 \
  X(MPI_Imrecv, void*, int, Handle, Handle*, Handle*)                \
  X(MPI_Test, Handle*, int*, StatusSpace*)                           \
  X(MPI_Cancel, Handle*)                                             \
  X(MPI_Error_string, int, char*, int*)
// clang-format on

/// Two MPIs in one process take each other's symbols, so one that is loaded is the only choice.
void* open_library(const Launch& launch) {
  std::string loaded;
  const auto note_mpi = [](dl_phdr_info* object, std::size_t, void* found) {
    const std::string_view path = object->dlpi_name;
    const std::string_view file = path.substr(path.rfind('/') + 1);
    const bool is_mpi = file.starts_with("libmpi.") || file.starts_with("libmpich.");
    if (is_mpi) *static_cast<std::string*>(found) = path;
    return is_mpi ? 1 : 0;
  };
  ::dl_iterate_phdr(note_mpi, &loaded);
  std::vector<const char*> files;
  if (launch.launcher != "PMI") files.push_back("libmpi.so.40");
  if (launch.launcher != "Open MPI") files.insert(files.end(), {"libmpi.so.12", "libmpich.so.12"});
  const bool has_one = !loaded.empty() || ::dlsym(RTLD_DEFAULT, "MPI_Init") != nullptr;
  std::string problems;
  for (const char* file : files) {
    // Global: an MPI's plug-ins look for its symbols.
    void* library = ::dlopen(file, RTLD_NOW | RTLD_GLOBAL | (has_one ? RTLD_NOLOAD : 0));
    if (library != nullptr) return library;
    const char* problem = ::dlerror();  // NOLINT(concurrency-mt-unsafe): it is by thread.
    problems += concat(problem != nullptr ? problem : file, "; ");
  }
  if (has_one) {
    fail(ErrorCode::unavailable, "the process has loaded an MPI", loaded.empty() ? "" : ", ",
         loaded, ", but its launcher needs ", files.front(),
         ", and two cannot work together; start it with the launcher of its own MPI");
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
    self = object("ompi_mpi_comm_self");
    any_source = -1;
    byte = object("ompi_mpi_byte");
    errors_return = object("ompi_mpi_errors_return");
  }

  [[nodiscard]] std::string describe(int result) const {
    std::array<char, 2048> text{};
    int length = 0;
    MPI_Error_string(result, text.data(), &length);
    return text.data();
  }

#define SYMMEM_DECLARE_MPI(name, ...) int (*name)(__VA_ARGS__) = nullptr;
  SYMMEM_MPI_FUNCTIONS(SYMMEM_DECLARE_MPI)
#undef SYMMEM_DECLARE_MPI
  // MPICH's values.
  Handle world = 0x44000000;
  Handle self = 0x44000001;
  int any_source = -2;
  Handle byte = 0x4c00010d;
  Handle errors_return = 0x54000001;

  /// Our own, so that no message of the program's can match one of ours.
  Handle communicator = 0;
  /// Around every call, and for the rest of these members.
  std::recursive_mutex mutex;
  bool has_given_up = false;
  bool has_ended = false;
  pid_t process = ::getpid();
};

/// MPI_Finalize waits for all ranks without a deadline. After a failure it is skipped, and the
/// launcher then ends the job.
void finalize_at_exit(int status, void* argument) {
  auto& library = *static_cast<Library*>(argument);
  if (status != 0 || library.process != ::getpid()) return;
  const std::scoped_lock lock(library.mutex);
  if (!library.has_given_up && !library.has_ended) library.MPI_Finalize();
}

/// MPI_Finalize begins with this, whoever calls it.
int note_finalize(Handle, int, void*, void* argument) {
  auto& library = *static_cast<Library*>(argument);
  const std::scoped_lock lock(library.mutex);
  library.has_ended = true;
  return 0;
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
    if (library.has_ended) state_.failure = "the program has called MPI_Finalize";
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
    if (state_.finished == requests_.size()) return;
    const std::scoped_lock lock(library_.mutex);
    const bool may_cancel = is_one_receive_ && state_.failure.empty() && !library_.has_ended;
    if (may_cancel && library_.MPI_Cancel(requests_.data()) == 0 && poll().finished == 1) return;
    keep_for_ever(std::move(memory_));
    library_.has_given_up = true;
  }

  BatchState poll() override {
    const std::scoped_lock lock(library_.mutex);
    while (state_.finished < requests_.size() && state_.failure.empty() && !library_.has_ended) {
      int is_done = 0;
      StatusSpace status{};
      note(library_.MPI_Test(&requests_[state_.finished], &is_done, &status));
      if (is_done == 0 || !state_.failure.empty()) break;
      ++state_.finished;
    }
    return state_;
  }

 private:
  void note(int result) {
    if (result != 0) state_.failure = library_.describe(result);
  }

  Library& library_;
  std::shared_ptr<const void> memory_;
  std::vector<Handle> requests_;
  bool is_one_receive_;
  BatchState state_;
};

/// As a board, it sends each note to its readers, who keep it.
class MpiEngine final : public Engine, public Board {
 public:
  MpiEngine(Library& library, int rank, int thread_level)
      : Engine("mpi", rank, kBoardTag + 1), library_(library) {
    is_thread_safe = thread_level == kThreadMultiple;
    outlives_ranks = false;
    needs_receipts = true;
  }

  std::unique_ptr<Batch> start(int /*queue*/, std::span<const Transfer> transfers,
                               std::shared_ptr<const void> memory) override {
    return std::make_unique<MpiBatch>(library_, transfers, std::move(memory));
  }

  void post(const std::string& key, const std::string& note,
            std::span<const int> readers) override {
    const auto entry = std::make_shared<std::string>(encode(key, note));
    std::vector<Transfer> sends;
    for (const int reader : readers) {
      auto* data = reinterpret_cast<std::byte*>(entry->data());
      if (reader != address) sends.push_back({Direction::send, reader, data, entry->size()});
    }
    std::unique_lock lock(library_.mutex);
    notes_[key] = note;
    sending_.emplace_back(start(kBoardTag, sends, entry), sends.size());
    lock.unlock();
    // They move only within MPI's calls. Later reads see to those that take longer.
    std::ignore = poll_until(kFlushTime / 2, [&] { return advance(); });
  }

  std::optional<std::string> read(const std::string& key) override {
    advance();
    const std::scoped_lock lock(library_.mutex);
    return notes_.contains(key) ? std::optional(notes_[key]) : std::nullopt;
  }

 private:
  /// Takes in the notes that have come. True if all of this rank's have left.
  bool advance() {
    const std::scoped_lock lock(library_.mutex);
    for (int flag = 0; !library_.has_ended; inbox_.clear()) {
      StatusSpace status{};
      if (Handle message = 0; inbox_.empty()) {
        library_.MPI_Improbe(library_.any_source, kBoardTag, library_.communicator, &flag, &message,
                             &status);
        if (flag == 0) break;
        int bytes = 0;
        library_.MPI_Get_count(&status, library_.byte, &bytes);
        inbox_.resize(bytes);
        library_.MPI_Imrecv(inbox_.data(), bytes, library_.byte, &message, &arriving_);
      }
      library_.MPI_Test(&arriving_, &flag, &status);
      if (flag == 0) break;
      std::pair<std::string, std::string> next;
      decode(inbox_, next.first, next.second);
      notes_[next.first] = next.second;
    }
    sending_.remove_if(
        [](const auto& sends) { return sends.first->poll().finished == sends.second; });
    return sending_.empty();
  }

  Library& library_;
  std::string inbox_;
  Handle arriving_ = 0;
  std::map<std::string, std::string> notes_;
  std::list<std::pair<std::unique_ptr<Batch>, std::size_t>> sending_;
};

std::shared_ptr<MpiEngine> start_engine(Library& library, const Launch& launch, Duration timeout) {
  const std::scoped_lock lock(library.mutex);
  const auto check = [&](int result) {
    if (result != 0) fail(ErrorCode::system, "MPI does not start: ", library.describe(result));
  };
  int flag = 0;
  library.MPI_Finalized(&flag);
  if (flag != 0) reject("MPI has been finalized; form groups across hosts before that");
  if (library.has_given_up) fail(ErrorCode::unavailable, "MPI has failed to start once already");
  library.MPI_Initialized(&flag);
  if (flag == 0) {
    check(library.MPI_Init_thread(nullptr, nullptr, kThreadMultiple, &flag));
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
  int key = 0;
  const OnCopy skip = [](Handle, int, void*, void*, void*, int* is_copied) {
    return *is_copied = 0;
  };
  check(library.MPI_Comm_create_keyval(skip, note_finalize, &key, &library));
  check(library.MPI_Comm_set_attr(library.self, key, nullptr));
  library.MPI_Query_thread(&flag);
  return std::make_shared<MpiEngine>(library, rank, flag);
}

}  // namespace

bool suits(const Launch& launch) {
  return launch.launcher == "Open MPI" || launch.launcher == "PMI" || launch.launcher == "Slurm";
}

Job join(const Launch& launch, Duration timeout) {
  // After a throw, the next call tries again.
  static auto& library = *new Library(launch);
  static const auto& started = *new std::shared_ptr(start_engine(library, launch, timeout));
  return {started, started};
}

}  // namespace symmem::detail::mpi
