// The collectives, messages and local operations.

#include <nanobind/stl/pair.h>

#include "call.hpp"
#include "memory.hpp"
#include "module.hpp"
#include "support/text.hpp"

namespace symmem::python {
namespace {

using namespace nb::literals;
using detail::CallKind;

using Text = Late<std::string_view>;
using Counts = std::vector<std::size_t>;

ReduceOp read_op(Text op) {
  const std::string_view name = op.get("op");
  return name == "sum" ? ReduceOp::sum : detail::parse_reduce_op(name, "op");
}

MatrixRef one_row(ArrayRef array) {
  return {array, 1, array.count};
}

Axis read_axis(int axis) {
  if (axis != 0 && axis != 1) detail::reject("the axis is ", axis, "; use 0 or 1");
  return axis == 0 ? Axis::rows : Axis::columns;
}

std::optional<Axis> read_optional_axis(Late<int> axis) {
  return axis.object.is_none() ? std::nullopt : std::optional(read_axis(axis.get("axis")));
}

Counts read_counts(Late<Counts> given, const char* name, const Operand& array) {
  Counts counts = given.get(name);
  for (std::size_t& count : counts) count = array.count_of(count);
  return counts;
}

std::string_view py_all_reduce(const Group& group, const Keywords& keywords, ArrayLike input,
                               ArrayLike output, Text op) {
  return run_collective(group, keywords, [&](Call& call) {
    const ArrayRef to =
        (output.is_none() ? call.write(input, "input") : call.write(output, "output")).numbers();
    const ArrayRef from = output.is_none() ? to : call.read(input, "input").numbers();
    return [&, from, to, how = read_op(op)](const Options& options) {
      return all_reduce(group, from, to, how, options);
    };
  });
}

std::string_view py_reduce(const Group& group, const Keywords& keywords, ArrayLike input,
                           ArrayLike output, Late<int> root, Text op) {
  return run_collective(group, keywords, [&](Call& call) {
    return [&, from = call.read(input, "input").numbers(),
            to = call.write_if_any(output, "output").numbers(), rank = root.get("root"),
            how = read_op(op)](const Options& options) {
      return reduce(group, from, to, rank, how, options);
    };
  });
}

std::string_view py_reduce_scatter(const Group& group, const Keywords& keywords, ArrayLike input,
                                   ArrayLike output, Text op, Late<int> axis) {
  return run_collective(group, keywords, [&](Call& call) {
    const Operand from = call.read(input, "input");
    const Operand to = call.write(output, "output");
    const std::optional<Axis> along = read_optional_axis(axis);
    return [&, along, how = read_op(op), in = along ? from.number_rows() : one_row(from.numbers()),
            out = along ? to.number_rows() : one_row(to.numbers())](const Options& options) {
      return along ? reduce_scatter(group, in, out, *along, how, options)
                   : reduce_scatter(group, in.array, out.array, how, options);
    };
  });
}

std::string_view py_all_gather(const Group& group, const Keywords& keywords, ArrayLike input,
                               ArrayLike output, Late<int> axis) {
  return run_collective(group, keywords, [&](Call& call) {
    auto [from, to] = call.move(input, output, Access::overwrite);
    const std::optional<Axis> along = read_optional_axis(axis);
    return [&, along, in = along ? from.data_rows() : one_row(from.data()),
            out = along ? to.data_rows() : one_row(to.data())](const Options& options) {
      return along ? all_gather(group, in, out, *along, options)
                   : all_gather(group, in.array, out.array, options);
    };
  });
}

template <auto operation>
std::string_view py_rooted(const Group& group, const Keywords& keywords, ArrayLike input,
                           ArrayLike output, Late<int> root) {
  return run_collective(group, keywords, [&](Call& call) {
    const Operand given = call.read_if_any(input, "input");
    auto [source, target] = matched(given, call.write_if_any(output, "output"));
    return [&, from = source.data(), to = target.data(), rank = root.get("root")](
               const Options& options) { return operation(group, from, to, rank, options); };
  });
}

std::string_view py_broadcast(const Group& group, const Keywords& keywords, ArrayLike data,
                              Late<int> root) {
  return run_collective(group, keywords, [&](Call& call) {
    const int rank = root.get("root");
    const Operand operand =
        rank == group.rank() ? call.read(data, "data") : call.write(data, "data");
    return [&, rank, array = operand.data()](const Options& options) {
      return broadcast(group, array, rank, options);
    };
  });
}

std::string_view py_all_to_all(const Group& group, const Keywords& keywords, ArrayLike input,
                               ArrayLike output, Late<std::pair<int, int>> axes) {
  return run_collective(group, keywords, [&](Call& call) {
    auto [from, to] = call.move(input, output);
    const bool is_flat = axes.object.is_none();
    const std::pair<int, int> along = is_flat ? std::pair(0, 0) : axes.get("axes");
    return [&, is_flat, cut = read_axis(along.first), joined = read_axis(along.second),
            in = is_flat ? one_row(from.data()) : from.data_rows(),
            out = is_flat ? one_row(to.data()) : to.data_rows()](const Options& options) {
      return is_flat ? all_to_all(group, in.array, out.array, options)
                     : all_to_all(group, in, out, cut, joined, options);
    };
  });
}

std::string_view py_all_to_all_v(const Group& group, const Keywords& keywords, ArrayLike input,
                                 Late<Counts> send_counts, ArrayLike output,
                                 Late<Counts> receive_counts) {
  return run_collective(group, keywords, [&](Call& call) {
    auto [from, to] = call.move(input, output);
    const DataRef out = to.data();
    return [&, in = from.data_apart_from(out), out,
            sent = read_counts(send_counts, "send_counts", from),
            received = read_counts(receive_counts, "receive_counts", to)](const Options& options) {
      return all_to_all(group, in, sent, out, received, options);
    };
  });
}

std::string_view py_all_gather_v(const Group& group, const Keywords& keywords, ArrayLike input,
                                 ArrayLike output, Late<Counts> counts) {
  return run_collective(group, keywords, [&](Call& call) {
    auto [from, to] = call.move(input, output, Access::overwrite);
    const DataRef out = to.data();
    return [&, in = from.data_apart_from(out), out, sizes = read_counts(counts, "counts", to)](
               const Options& options) { return all_gather_v(group, in, out, sizes, options); };
  });
}

std::string_view py_reduce_scatter_v(const Group& group, const Keywords& keywords, ArrayLike input,
                                     ArrayLike output, Late<Counts> counts, Text op) {
  return run_collective(group, keywords, [&](Call& call) {
    return
        [&, from = call.read(input, "input").numbers(), to = call.write(output, "output").numbers(),
         sizes = counts.get("counts"), how = read_op(op)](const Options& options) {
          return reduce_scatter_v(group, from, to, sizes, how, options);
        };
  });
}

std::string_view py_tile_reduce(const Group& group, const Keywords& keywords,
                                Late<std::vector<ArrayLike>> inputs, Late<std::vector<int>> roots,
                                Late<std::vector<ArrayLike>> outputs, Text op) {
  // A list could change, and drop an array, while the call runs.
  nb::tuple kept_inputs;
  nb::tuple kept_outputs;
  return run_collective(group, keywords, [&](Call& call) {
    kept_inputs = nb::tuple(inputs.object);
    kept_outputs = nb::tuple(outputs.object);
    std::vector<ConstMatrixRef> from;
    std::vector<MatrixRef> to;
    for (const nb::handle tile : kept_inputs)
      from.push_back(call.read({tile}, "input").number_rows());
    for (const nb::handle tile : kept_outputs)
      to.push_back(call.write({tile}, "output").number_rows());
    return [&, from, to, ranks = roots.get("roots"), how = read_op(op)](const Options& options) {
      return tile_reduce(group, from, ranks, to, how, options);
    };
  });
}

std::string_view py_barrier(const Group& group, const Keywords& keywords) {
  return run_collective(group, keywords, [&](Call&) {
    return [&](const Options& options) { return barrier(group, options); };
  });
}

void py_send(const Group& group, const Keywords& keywords, ArrayLike input, Late<int> peer,
             Late<int> tag) {
  Call::run(group, CallKind::message, keywords, [&](Call& call) {
    return Messages{
        &group, Send{call.read(input, "input").data(), peer.get("peer"), tag.get("tag")}, {}};
  });
}

std::optional<int> py_receive(const Group& group, const Keywords& keywords, ArrayLike output,
                              Late<std::optional<int>> peer, Late<int> tag) {
  return Call::run(group, CallKind::message, keywords, [&](Call& call) {
    const std::optional<int> from =
        peer.object.is_none() ? std::nullopt : std::optional(Late<int>{peer.object}.get("peer"));
    return Messages{&group, {}, Receive{call.write(output, "output").data(), from, tag.get("tag")}};
  });
}

/// As define() does, with the tag as one more keyword.
template <class Result, class Peer>
void define_message(nb::module_& module, const char* name,
                    Result (*function)(const Group&, const Keywords&, ArrayLike, Peer, Late<int>),
                    const char* doc, const char* array_name) {
  const auto call = [function](const Group& group, ArrayLike array, Peer peer, StreamLike stream,
                               Late<int> lane, Timeout timeout, Text algorithm,
                               Late<int> max_blocks, Late<int> tag) {
    return function(group, {stream, lane, timeout, algorithm, max_blocks}, array, peer, tag);
  };
  module.def(name, call, "group"_a, nb::arg(array_name).none(), "peer"_a.none(), nb::kw_only(),
             "stream"_a = nb::none(), "lane"_a.none() = 0, "timeout"_a = nb::none(),
             "algorithm"_a.none() = "auto", "max_blocks"_a.none() = 0, "tag"_a.none() = 0, doc);
}

void py_send_receive(const Group& group, const Keywords& keywords, ArrayLike input,
                     Late<int> receiver, ArrayLike output, Late<int> sender) {
  Call::run(group, CallKind::message, keywords, [&](Call& call) {
    return Messages{&group, Send{call.read(input, "input").data(), receiver.get("receiver")},
                    Receive{call.write(output, "output").data(), sender.get("sender")}};
  });
}

void py_copy(const Group& group, const Keywords& keywords, ArrayLike source,
             ArrayLike destination) {
  Call::run(group, {}, keywords, [&](Call& call) {
    return [&, from = call.read(source, "source").data(),
            to = call.write(destination, "destination").data()](const Options& options) {
      copy(group, from, to, options);
    };
  });
}

void py_write_value(const Group& group, const Keywords& keywords, ArrayLike words,
                    std::size_t index, std::uint32_t value) {
  Call::run(group, {}, keywords, [&](Call& call) {
    const DataRef array = call.write(words, "words").data();
    const std::size_t count = array.count * size_of(array.type) / sizeof(value);
    if (index >= count) detail::reject("word ", index, " is not in an array of ", count);
    if (array.device != group.device()) detail::reject("the words are not on the group's device");
    return [&, word = static_cast<std::uint32_t*>(array.data) + index](const Options& options) {
      write_value(group, word, value, options);
    };
  });
}

// For symmem.torch.

void py_barrier_over(const Group& group, const Keywords& keywords, std::size_t bytes,
                     std::uint64_t digest) {
  Call::run(group, CallKind::collective, keywords, [&](Call&) {
    return [&, bytes, digest](const Options& options) {
      detail::barrier_over(group, bytes, digest, options);
    };
  });
}

void py_count_rejection(const Group& group, StreamLike stream, int lane) {
  const Options options{.stream = read_stream(stream).value_or(nullptr), .lane = lane};
  count_rejection(group, CallKind::collective, options);
}

}  // namespace

void bind_collectives(nb::module_& module) {
  const auto group = "group"_a;
  const auto input = "input"_a;
  const auto output = "output"_a;
  const auto op = "op"_a.none() = "sum";
  define(module, "all_reduce", py_all_reduce,
         "Combines all ranks' inputs, in rank order. Without an output, in place.", group, input,
         output = nb::none(), op);
  define(module, "reduce", py_reduce, "The same, into the root's output alone.", group, input,
         output, "root"_a, op);
  define(module, "reduce_scatter", py_reduce_scatter,
         "Rank r gets the reduction of shard r: of the flat input, or along axis 0 or 1.", group,
         input, output, op, "axis"_a = nb::none());
  define(module, "all_gather", py_all_gather,
         "Shard r of the output, flat or along axis 0 or 1, is rank r's input.", group, input,
         output, "axis"_a = nb::none());
  define(module, "all_gather_v", py_all_gather_v,
         "all_gather with packed shards of the given numbers of elements, by rank.", group, input,
         output, "counts"_a);
  define(module, "reduce_scatter_v", py_reduce_scatter_v,
         "reduce_scatter with packed shards of the given numbers of elements, by rank.", group,
         input, output, "counts"_a, op);
  define(module, "gather", py_rooted<gather>, "Shard r of the root's output is rank r's input.",
         group, input, output, "root"_a);
  define(module, "scatter", py_rooted<scatter>, "Rank r gets shard r of the root's input.", group,
         input, output, "root"_a);
  define(module, "broadcast", py_broadcast, "Gives every rank the root's data.", group, "data"_a,
         "root"_a);
  define(module, "all_to_all", py_all_to_all,
         "Shard s of rank r is shard r of rank s. `axes` are those that cut the input and output.",
         group, input, output, "axes"_a = nb::none());
  define(module, "all_to_all_v", py_all_to_all_v,
         "The same with packed shards of the given numbers of elements.", group, input,
         "send_counts"_a, output, "receive_counts"_a);
  define(module, "tile_reduce", py_tile_reduce,
         "Reduces the matrix `inputs[i]` onto `roots[i]`; `outputs` are this rank's, in order.",
         group, "inputs"_a, "roots"_a, "outputs"_a, op);
  define(module, "barrier", py_barrier, "Completes once every rank has entered it.", group);
  define_message(module, "send", py_send, "May wait for the peer's receive.", "input");
  define_message(
      module, "receive", py_receive,
      "Takes the peer's next message with that tag, or any rank's for None. Gives the sender.",
      "output");
  define(module, "send_receive", py_send_receive, "Both at once, so that a ring cannot deadlock.",
         group, input, "receiver"_a, output, "sender"_a);
  define(module, "copy", py_copy, "Copies between the host, the device and peers, in stream order.",
         group, "source"_a, "destination"_a);
  define(module, "write_value", py_write_value,
         "Stores a 32-bit word after the stream's earlier writes, without a kernel.", group,
         "words"_a, "index"_a, "value"_a);

  define(module, "_barrier_over", py_barrier_over, "A barrier that compares a size and a digest.",
         group, "nbytes"_a, "digest"_a);
  module.def("_count_rejection", py_count_rejection, group, "stream"_a = nb::none(), "lane"_a = 0,
             "Counts a call that Python refused.");
  module.def(
      "_has_window",
      [](const Group& self, std::uintptr_t address) {
        // NOLINTNEXTLINE(performance-no-int-to-ptr): Python has addresses as numbers.
        return detail::has_window(self, reinterpret_cast<const void*>(address));
      },
      group, "address"_a, "Whether the memory has had its rendezvous.");
}

}  // namespace symmem::python
