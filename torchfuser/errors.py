"""The errors that torchfuser raises."""


class TorchfuserError(RuntimeError):
    """Base of every error below."""


class OptionError(TorchfuserError, ValueError):
    """An unknown mode or option, or a value of the wrong type."""


class DumpError(TorchfuserError):
    """The folder named by TORCHFUSER_DUMP cannot be written."""


class CompilerBug(TorchfuserError):
    """torchfuser broke one of its own invariants. Never caught to run eager instead."""


class LaunchError(TorchfuserError):
    """The CUDA driver refused to load or launch a kernel."""


class IndexOutOfRange(TorchfuserError, IndexError):
    """An index tensor points outside its dimension. On a GPU this is a device-side assert, as in eager."""


class WrongFakeResult(TorchfuserError):
    """An op returned another shape or dtype than its fake implementation promised."""
