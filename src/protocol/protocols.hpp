#pragma once

// The definitions of everything in protocol_list.hpp.

#include "protocol/all_reduce.hpp"
#include "protocol/collective.hpp"
#include "protocol/local_arithmetic.hpp"
#include "protocol/messages.hpp"
#include "protocol/multicast.hpp"
#include "protocol/norm.hpp"
#include "protocol/routed.hpp"
#include "protocol/split_moves.hpp"
#include "protocol/split_planning.hpp"
#include "protocol/tokens.hpp"
