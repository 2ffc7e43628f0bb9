"""Stands for SGLang's compiled kernels, which it imports but does not call with these settings."""


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def absent(*args, **kwargs):
        raise NotImplementedError(f"sgl_kernel.{name}")

    return absent
