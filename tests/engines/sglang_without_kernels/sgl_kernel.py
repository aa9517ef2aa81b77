"""Lets SGLang start on a CPU without its compiled CPU kernels, which PyPI does not have.

SGLang imports them in any case, but without Intel's AMX it computes with PyTorch. So no kernel may be called.
"""


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def refuse(*arguments, **keywords):
        raise NotImplementedError(f"SGLang called sgl_kernel.{name}, which is not installed")

    return refuse
