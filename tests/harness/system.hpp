#pragma once

#include <cstddef>
#include <set>
#include <string>

// What tests do to their own process, and learn about it.
namespace symmem::testing {

/// Whether the tests were cross-compiled, and so run under an emulator.
bool is_emulated();

int count_descriptors();
int count_threads();
/// Mappings of memory that other processes could share.
int count_shared_mappings();
/// What the descriptors and those mappings refer to, as /proc names it.
std::set<std::string> held_files();

void limit_descriptors(std::size_t count);
/// Turns root into the user "nobody". False if the process cannot.
bool become_nobody();

/// Forks a child that keeps this process's descriptors open for a few seconds, as a data loader's
/// workers do.
void fork_idle_worker();
/// Whether the kernel tells of a robust mutex's dead owner; emulators may not.
bool has_robust_mutexes();

}  // namespace symmem::testing
