#pragma once

#include <symmem/array_ref.hpp>
#include <symmem/backend.hpp>
#include <symmem/buffer.hpp>
#include <symmem/collectives.hpp>
#include <symmem/cpu_threads.hpp>
#include <symmem/error.hpp>
#include <symmem/experts.hpp>
#include <symmem/group.hpp>
#include <symmem/interruption.hpp>
#include <symmem/norm.hpp>
#include <symmem/pool.hpp>
#include <symmem/request.hpp>
#include <symmem/store.hpp>
#include <symmem/types.hpp>
#include <symmem/window.hpp>
