#pragma once

// In place of torch's header, without Python: the library then loads into any version of it.

#include <ATen/ATen.h>
#include <torch/library.h>
#include <torch/types.h>

#define PYBIND11_MODULE(name, module) \
  template <class Module>             \
  void unused_python_module(Module& module)
