// An MPI's ranks for compare_faults.py, which builds them. Usage: PROGRAM FAULT

#include <mpi.h>

#include <array>
#include <stdexcept>
#include <type_traits>
#include <vector>

#include "faults.hpp"

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  // The default would end the job at any error, and give the program no chance to catch it.
  MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
  int rank = 0;
  int ranks = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  const auto sum = []<class T>(std::vector<T>& values) {
    const int code =
        MPI_Allreduce(MPI_IN_PLACE, values.data(), static_cast<int>(values.size()),
                      std::is_same_v<T, float> ? MPI_FLOAT : MPI_INT32_T, MPI_SUM, MPI_COMM_WORLD);
    if (code == MPI_SUCCESS) return;
    std::array<char, MPI_MAX_ERROR_STRING> text{};
    int length = 0;
    MPI_Error_string(code, text.data(), &length);
    throw std::runtime_error(text.data());
  };
  symmem::bench::play_fault(argc > 1 ? argv[1] : "none", rank, ranks, sum);
}
