// Modules and launches. A kernel runs the same protocol as on a GPU, on the stream's thread, block
// after block.

#include <cstdlib>
#include <fstream>
#include <optional>
#include <string>
#include <thread>
#include <tuple>
#include <utility>
#include <vector>

#include "exec/cuda/kernel_abi.hpp"
#include "fakes/control.hpp"
#include "fakes/cuda/block.hpp"
#include "fakes/cuda/memory.hpp"
#include "fakes/cuda/streams.hpp"
#include "operations/protocols.hpp"
#include "protocol/operations.hpp"
#include "protocol/pad_operation.hpp"
#include "support/errors.hpp"

namespace symmem::fake {
namespace {

using namespace detail;

struct Launch {
  int device;
  void** parameters;
  /// Set for a kernel that is specialised for the sum of one type.
  std::optional<DataType> sum_of;

  template <class T>
  [[nodiscard]] const T& parameter(int index) const {
    return *static_cast<const T*>(parameters[index]);
  }
};

/// One block of a launch, with its own copy of the parameters.
using Body = std::function<void(Position)>;

template <auto kRun>
Body protocol_kernel(const Launch& launch) {
  const auto& arguments = launch.parameter<KernelArguments>(0);
  const Call& call = arguments.call;
  demand(!launch.sum_of || (call.type == launch.sum_of && call.op == ReduceOp::sum),
         "a specialised kernel gets the reduction that it was built for");
  for (int rank = 0; rank < call.world_size; ++rank) {
    demand_access(launch.device, arguments.lanes[rank],
                  std::size_t{call.layout.staging} + call.layout.staging_bytes);
  }
  demand_access(launch.device, call.watch.health, sizeof(*call.watch.health));
  demand_access(launch.device, call.watch.fault_flags, sizeof(*call.watch.fault_flags));
  // Blocks here cannot wait for each other, so of those that share a row the first does it all.
  // The same goes for messages, whose blocks must all advance while one of them waits.
  return [arguments](Position at) {
    Call whole = arguments.call;
    const int row_parts = 1 << std::exchange(whole.part_shift, 0);
    whole.common.blocks /= row_parts;
    const int parts = scope_of(whole.operation) == Scope::pair ? at.blocks : row_parts;
    const auto run = [&](int block) {
      kRun(Block({block, at.blocks / parts}, whole), whole, arguments.remote());
    };
    // A block that waits for packets may need any block of a peer, so these run side by side.
    if (whole.common.algorithm != Algorithm::packet || whole.common.piece_bytes == 0) {
      if (at.block % parts == 0) run(at.block / parts);
    } else if (at.block == 0) {
      std::vector<std::jthread> others;
      for (int block = 1; block < at.blocks / parts; ++block) others.emplace_back(run, block);
      run(0);
    }
  };
}

Body pad_operation(const Launch& launch) {
  const auto& call = launch.parameter<PadCall>(0);
  demand_access(launch.device, static_cast<const void*>(call.signals.pads),
                sizeof(void*) * call.signals.world_size);
  return [call](Position) { run_pad_operation(device::ThisBlock{}, call); };
}

Body count_rejection(const Launch& launch) {
  return [counter = launch.parameter<std::uint32_t*>(0)](Position) {
    device::ThisBlock{}.add_relaxed(counter, 1);
  };
}

struct Kernel {
  /// Ends in '_' if the name of a reducer follows.
  std::string_view name;
  int most_threads;
  Body (*prepare)(const Launch&);
};

constexpr Kernel kKernels[] = {
// NOLINTBEGIN(bugprone-macro-parentheses): `name` is a template.
#define SYMMEM_ENTRY(name, threads, ...) \
  {"symmem_" #name "_", threads, protocol_kernel<name<Block>>},
    // NOLINTEND(bugprone-macro-parentheses)
    SYMMEM_PROTOCOLS(SYMMEM_ENTRY)
#undef SYMMEM_ENTRY
        {"symmem_pad_operation", kPacketThreads, pad_operation},
    {"symmem_count_rejection", kPacketThreads, count_rejection},
};

struct LoadedKernel {
  const Kernel* kernel;
  std::optional<DataType> sum_of;
  int device;
  std::string name;
};

struct Loaded {
  /// A module is its device's ordinal.
  Handles<Module, int> modules;
  Handles<Function, LoadedKernel> functions;
};

thread_local std::function<void(const ProtocolLaunch&)> diversion;

void log_kernel(const char* event, const std::string& name) {
  const char* path = std::getenv("SYMMEM_FAKE_KERNEL_LOG");
  if (path != nullptr) std::ofstream(path, std::ios::app) << event << ' ' << name << '\n';
}

LoadedKernel find_kernel(const std::string& name, int device) {
  for (const Kernel& kernel : kKernels) {
    const bool reduces = kernel.name.ends_with('_');
    if (name == concat(kernel.name, reduces ? "any" : ""))
      return {&kernel, std::nullopt, device, name};
    for (auto type : kModelFloats) {
      if (reduces && name == concat(kernel.name, to_string(type))) {
        return {&kernel, type, device, name};
      }
    }
  }
  throw Refusal{kNotFound};
}

}  // namespace

void divert_protocols(std::function<void(const ProtocolLaunch&)> run) {
  diversion = std::move(run);
}

int device_holding(const void* at) {
  const std::scoped_lock lock(driver_mutex());
  const auto* range = holder_of(memory().ranges, address(at));
  return range != nullptr && range->second.physical ? range->second.physical->label.device : -1;
}

Result cuModuleLoadData(Module* module, const void* image) {
  return call(__func__, [&] {
    refuse_during_capture();
    require(image != nullptr);
    wait_for_device(current_device());
    *module = singleton<Loaded>().modules.add(std::make_shared<int>(current_device()));
  });
}

Result cuModuleGetFunction(Function* function, Module module, const char* name) {
  return call(__func__, [&] {
    Loaded& loaded = singleton<Loaded>();
    *function = loaded.functions.add(
        std::make_shared<LoadedKernel>(find_kernel(name, *loaded.modules.at(module))));
    log_kernel("loaded", name);
  });
}

Result cuFuncGetAttribute(int* value, int attribute, Function function) {
  return call(__func__, [&] {
    require(singleton<Loaded>().functions.at(function)->device == current_device());
    demand(attribute == kFunctionPtxVersion, "the fake driver knows one attribute of functions");
    *value = 90;
  });
}

Result cuLaunchKernelEx(const LaunchConfig* config, Function function, void** parameters,
                        void** extra) {
  return call(__func__, [&] {
    const LoadedKernel& loaded = *singleton<Loaded>().functions.at(function);
    require(loaded.device == current_device() && loaded.device == device_of(config->stream),
            kInvalidHandle);
    const auto blocks = static_cast<int>(config->grid[0]);
    const auto threads = static_cast<int>(config->block[0]);
    require(blocks > 0 && threads > 0 && threads <= loaded.kernel->most_threads);
    demand(config->grid[1] * config->grid[2] * config->block[1] * config->block[2] == 1 &&
               config->shared_bytes == 0 && extra == nullptr,
           "the fake driver's launches are one-dimensional and plain");
    log_kernel("launched", loaded.name);
    if (diversion) {
      demand(loaded.kernel->name.ends_with('_'), "only protocols are diverted");
      enqueue(config->stream, [run = diversion, device = loaded.device, blocks,
                               protocol = static_cast<std::size_t>(loaded.kernel - kKernels),
                               arguments = *static_cast<const KernelArguments*>(parameters[0])] {
        run({device, protocol, blocks, &arguments});
      });
      return;
    }
    enqueue(config->stream,
            [body = loaded.kernel->prepare({loaded.device, parameters, loaded.sum_of}), blocks] {
              for (int block = 0; block < blocks; ++block) body({block, blocks});
            });
  });
}

Result cuLaunchKernel(Function function, unsigned blocks, unsigned blocks_y, unsigned blocks_z,
                      unsigned threads, unsigned threads_y, unsigned threads_z,
                      unsigned shared_bytes, Stream stream, void** parameters, void** extra) {
  const LaunchConfig config{{blocks, blocks_y, blocks_z},
                            {threads, threads_y, threads_z},
                            shared_bytes,
                            stream,
                            nullptr,
                            0};
  return cuLaunchKernelEx(&config, function, parameters, extra);
}

}  // namespace symmem::fake
