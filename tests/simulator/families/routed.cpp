#include "simulator/writer.hpp"

namespace symmem::sim {

namespace {

struct RouteForm {
  const char* name;
  bool reduces;
  bool cuts_input;
  bool cuts_output;
  bool has_one_sender;
  bool has_one_receiver;
};

}  // namespace

Step Writer::routed() {
  const RouteForm form =
      random_.pick<RouteForm>({{"reduce", true, false, false, false, true},
                               {"reduce_scatter", true, true, false, false, false},
                               {"all_gather", false, false, true, false, false},
                               {"gather", false, false, true, false, true},
                               {"scatter", false, true, false, true, false},
                               {"broadcast", false, false, false, true, false},
                               {"all_to_all", false, true, true, false, false}});
  Step step{form.name};
  const bool copies_to_all = !form.reduces && !form.cuts_input && !form.has_one_receiver;
  const bool has_two_shot = !form.cuts_input && !form.cuts_output;
  const Algorithm chosen = algorithm({Algorithm::packet, Algorithm::one_shot, Algorithm::staged,
                                      has_two_shot ? Algorithm::two_shot : Algorithm::staged},
                                     form.reduces || copies_to_all);
  const std::size_t count =
      count_for(choose_common(), (has_two_shot ? ranks_ : 1) * shape_.most_blocks);
  const std::size_t bytes = count * sizeof(float);
  const bool cuts_both = form.cuts_input && form.cuts_output;
  const bool has_one_operand = form.has_one_sender && !form.cuts_input;
  const bool in_place = (has_one_operand || random_.one_in(2)) &&
                        !(cuts_both && (is_mixed_ || chosen == Algorithm::one_shot));
  const int slots = form.cuts_input ? ranks_ : 1;
  const int root = random_.below(ranks_);
  const std::size_t input_step = form.cuts_input ? bytes : 0;
  const std::size_t output_step = form.cuts_output ? bytes : 0;
  const auto sends = [&](int rank) { return !form.has_one_sender || rank == root; };
  // In place, a rank's own block is the same on both sides.
  const auto input_of = [&](int rank) {
    return buffer(0, rank) + (in_place && !cuts_both ? rank * output_step : 0);
  };
  const std::vector<Values> inputs = values_by_rank(slots * count);
  const Values total = form.reduces ? sum(inputs) : Values{};
  for (int rank = 0; rank < ranks_; ++rank) {
    const std::size_t output =
        in_place ? buffer(0, rank) + (cuts_both ? 0 : rank * input_step) : buffer(1, rank);
    const bool receives = !form.has_one_receiver || rank == root;
    const Algorithm own = own_algorithm(chosen, count);
    const bool copies_in_switch = own == Algorithm::multicast && !form.reduces;
    const bool writes_peers = copies_in_switch || own == Algorithm::two_shot;
    Plan plan = unscaled(detail::plan_route(
        scaled(2 * slots),
        {bytes * kScale, true, true, form.reduces, copies_to_all, in_place && cuts_both},
        {form.reduces, !form.cuts_input, true, false, false, has_two_shot}, options_));
    if (!form.has_one_sender && !form.has_one_receiver)
      plan = unrolled(plan, bytes, !form.cuts_input);

    Launch& run = launch(step, rank, plan, input_of(rank), output, bytes,
                         {.output = writes_peers ? location(rank, output) : 0});
    if (copies_in_switch) run.call.signature.words[2] = detail::kOrdinaryMemory;
    run.call.input_shift = rank * input_step;
    run.call.route = {input_step,
                      output_step,
                      form.has_one_sender ? root : kEveryRank,
                      form.has_one_receiver ? root : kEveryRank,
                      receives,
                      !form.cuts_input,
                      false,
                      bytes,
                      bytes,
                      bytes};
    for (int peer = 0; peer < ranks_; ++peer) {
      run.outputs[peer] = address(rank, input_of(rank) + peer * input_step);
    }
    run.call.multicast_input = address(kMulticastRank, input_of(rank) + rank * input_step);
    run.call.multicast_output =
        copies_in_switch ? address(kMulticastRank, output + rank * output_step) : nullptr;

    Turn& turn = step.turns[rank];
    if (sends(rank)) turn.operands = {contents(address(rank, input_of(rank)), inputs[rank])};
    Values result;
    const auto append_block = [&](const Values& from) {
      const float* block = from.data() + (form.cuts_input ? rank * count : 0);
      result.insert(result.end(), block, block + count);
    };
    if (form.reduces) append_block(total);
    for (int sender = 0; sender < ranks_ && !form.reduces; ++sender) {
      if (sends(sender)) append_block(inputs[sender]);
    }
    if (receives) turn.results = {contents(address(rank, output), result)};
  }
  return step;
}

}  // namespace symmem::sim
