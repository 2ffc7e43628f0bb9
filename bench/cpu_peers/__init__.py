"""Tensor parallelism on CPUs: symmem beside vLLM and DeepSpeed, all called from Python."""
