// ExpertExchange.

#include "exchange.hpp"

#include <algorithm>
#include <cstddef>
#include <optional>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <vector>

#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "call.hpp"
#include "memory.hpp"
#include "module.hpp"

namespace symmem::python {
namespace {

using namespace nb::literals;

/// From a group, or from an exchange whose memory it is to share.
template <class Origin>
Exchange make_exchange(const Origin& origin, std::size_t experts, std::size_t top_k,
                       std::size_t hidden, std::size_t max_tokens, DTypeLike dtype,
                       std::size_t major_align, StreamLike stream, Timeout timeout,
                       const std::vector<std::size_t>& side_bytes,
                       const std::vector<std::size_t>& experts_by_rank) {
  ExpertOptions shape{experts, top_k, hidden, max_tokens, read_type(dtype), major_align};
  if (side_bytes.size() > shape.side_bytes.size()) {
    detail::reject("side_bytes has ", side_bytes.size(), " sizes; give at most ",
                   shape.side_bytes.size());
  }
  std::ranges::copy(side_bytes, shape.side_bytes.begin());
  shape.experts_by_rank = experts_by_rank;
  const Options options{.stream = read_stream(stream).value_or(nullptr),
                        .timeout = read_timeout(timeout)};
  if constexpr (std::is_same_v<Origin, Group>) {
    return {origin, wait([&] { return ExpertExchange(origin, shape, options); })};
  } else {
    return {origin.group, wait([&] { return origin.exchange.with_shape(shape, options); })};
  }
}

template <class... Arguments>
auto as_constructor(Exchange (*make)(Arguments...)) {
  return
      [make](Exchange* self, Arguments... arguments) { new (self) Exchange(make(arguments...)); };
}

void py_dispatch(const Exchange& self, const Keywords& keywords, ArrayLike tokens,
                 ArrayLike expert_ids, ArrayLike output, ArrayLike splits_offsets,
                 ArrayLike positions) {
  Call::run(self.group, detail::CallKind::collective, keywords, [&](Call& call) {
    return [&, from = call.read(tokens, "tokens").data_rows(),
            ids = call.read(expert_ids, "list of experts").numbers(),
            to = call.write(output, "output").data_rows(),
            table = call.write(splits_offsets, "table").numbers(),
            rows = call.write(positions, "list of positions").numbers()](const Options& options) {
      self.exchange.dispatch(from, ids, to, table, rows, options);
    };
  });
}

void py_combine(const Exchange& self, const Keywords& keywords, ArrayLike results,
                ArrayLike weights, ArrayLike output, ArrayLike splits_offsets,
                ArrayLike positions) {
  Call::run(self.group, detail::CallKind::collective, keywords, [&](Call& call) {
    return [&, from = call.read(results, "results").number_rows(),
            scales = call.read(weights, "list of weights").numbers(),
            to = call.write(output, "output").number_rows(),
            table = call.read(splits_offsets, "table").numbers(),
            rows = call.read(positions, "list of positions").numbers()](const Options& options) {
      self.exchange.combine(from, scales, to, table, rows, options);
    };
  });
}

Phase read_phase(Late<std::string_view> phase) {
  const std::string_view name = phase.get("phase");
  if (name == "both") return Phase::both;
  if (name == "send") return Phase::send;
  if (name == "receive") return Phase::receive;
  detail::reject("phase is '", name, "'; use both, send or receive");
}

ExpertLayout read_layout(Late<std::string_view> layout) {
  const std::string_view name = layout.get("layout");
  if (name == "by_rank") return ExpertLayout::by_rank;
  if (name == "by_expert") return ExpertLayout::by_expert;
  detail::reject("layout is '", name, "'; use by_rank or by_expert");
}

std::vector<ExpertPayload> read_payloads(Call& call, ArrayLike inputs, ArrayLike outputs) {
  const auto is_list = [](nb::handle given) {
    return nb::isinstance<nb::list>(given) || nb::isinstance<nb::tuple>(given);
  };
  if (!is_list(inputs) || !is_list(outputs) || nb::len(inputs) != nb::len(outputs)) {
    detail::reject("give the inputs and the outputs as two lists of as many arrays");
  }
  std::vector<ExpertPayload> payloads;
  for (std::size_t index = 0; index < nb::len(inputs); ++index) {
    const auto item = [&](nb::handle list) { return ArrayLike{nb::object(list[index])}; };
    const auto [source, target] = call.move(item(inputs), item(outputs));
    payloads.push_back({source.data_rows(), target.data_rows()});
  }
  return payloads;
}

void py_dispatch_fixed(const Exchange& self, const Keywords& keywords, ArrayLike inputs,
                       ArrayLike expert_ids, ArrayLike outputs, ArrayLike routes, ArrayLike weights,
                       ArrayLike routed_weights, ArrayLike counts, Late<std::string_view> layout,
                       Late<std::string_view> phase) {
  Call::run(self.group, detail::CallKind::collective, keywords, [&](Call& call) {
    const Routing routing{read_layout(layout), call.write(routes, "list of routes").numbers(),
                          call.write_if_any(routed_weights, "routing's list of weights").numbers(),
                          call.write_if_any(counts, "list of counts").numbers()};
    return [&, routing, payloads = read_payloads(call, inputs, outputs),
            ids = call.read(expert_ids, "list of experts").numbers(),
            scales = call.read_if_any(weights, "list of weights").numbers(),
            half = read_phase(phase)](const Options& options) {
      self.exchange.dispatch_fixed(payloads, ids, scales, routing, half, options);
    };
  });
}

void py_combine_fixed(const Exchange& self, const Keywords& keywords, ArrayLike results,
                      ArrayLike routes, ArrayLike output, ArrayLike routed_weights,
                      Late<std::string_view> layout, Late<std::string_view> phase) {
  Call::run(self.group, detail::CallKind::collective, keywords, [&](Call& call) {
    const Routing routing{read_layout(layout), call.read(routes, "list of routes").numbers(),
                          call.read_if_any(routed_weights, "routing's list of weights").numbers()};
    return [&, routing, from = call.read(results, "results").number_rows(),
            to = call.write(output, "output").number_rows(),
            half = read_phase(phase)](const Options& options) {
      self.exchange.combine_fixed(from, routing, to, half, options);
    };
  });
}

template <class T>
Array lend_flat(const Buffer<T>& buffer) {
  return Array::of(buffer.template as<std::byte>(),
                   {{std::ssize(buffer)}, kDataTypeOf<T>.value_or(DataType::uint8)});
}

std::tuple<std::vector<Array>, Array, Array> py_buffers(const Exchange& self) {
  const ExpertBuffers buffers = self.exchange.buffers();
  std::vector<Array> payloads;
  payloads.reserve(buffers.payloads.size());
  for (const Buffer<std::byte>& payload : buffers.payloads) payloads.push_back(lend_flat(payload));
  return {payloads, lend_flat(buffers.routes), lend_flat(buffers.weights)};
}

}  // namespace

void bind_exchange(nb::module_& module) {
  const auto output = "output"_a;
  const auto routed_weights = "routed_weights"_a = nb::none();
  const auto layout = "layout"_a.none() = "by_rank";
  const auto phase = "phase"_a.none() = "both";
  nb::class_<Exchange> exchange(module, "ExpertExchange",
                                "Sends tokens to their experts and brings the results back.");
  const auto define_maker = [&](const char* name, auto function, const char* doc, auto... origin) {
    exchange.def(name, function, origin..., nb::kw_only(), "experts"_a, "top_k"_a, "hidden"_a,
                 "max_tokens"_a, "dtype"_a, "major_align"_a = 1, "stream"_a = nb::none(),
                 "timeout"_a = nb::none(), "side_bytes"_a = nb::tuple(),
                 "experts_by_rank"_a = nb::tuple(), doc);
  };
  define_maker("__init__", as_constructor(make_exchange<Group>), "Collective.", "group"_a);
  define_maker("with_shape", make_exchange<Exchange>,
               "Collective. The same exchange for another shape, in the same memory if it fits.");
  define(exchange, "dispatch", py_dispatch,
         "Also fills two int64 arrays for combine(): 2 by `experts`, and tokens by `top_k`.",
         "tokens"_a, "expert_ids"_a, output, "splits_offsets"_a, "positions"_a);
  define(exchange, "combine", py_combine,
         "Each token gets the sum of its experts' rows times its float32 weights.", "results"_a,
         "weights"_a, output, "splits_offsets"_a, "positions"_a);
  define(exchange, "dispatch_fixed", py_dispatch_fixed,
         "Sends each input's rows to the output beside it, and fills the routing's arrays.",
         "inputs"_a, "expert_ids"_a, "outputs"_a, "routes"_a, "weights"_a = nb::none(),
         routed_weights, "counts"_a = nb::none(), layout, phase);
  define(exchange, "combine_fixed", py_combine_fixed,
         "Each token gets the sum of its ranks' rows, in rank order.", "results"_a, "routes"_a,
         output, routed_weights, layout, phase);
  exchange.def("buffers", py_buffers,
               "Where the payloads, routes and weights arrive: outputs by rank that need no copy.");
}

}  // namespace symmem::python
