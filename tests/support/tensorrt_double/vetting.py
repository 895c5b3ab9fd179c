"""Holding every name, argument and assignment against the real bindings of the version that is played."""

import inspect

_PLAIN_TYPES = {"int": int, "SupportsInt": int, "str": str, "bool": bool, "buffer": bytes, "Buffer": bytes}
trt = None  # the module being played


def _accepts(overload, args, kwargs):
    names = [name for name, _, _ in overload]
    if len(args) > len(names) or not set(kwargs) <= set(names[len(args) :]):
        return False
    given = dict(zip(names, args, strict=False)) | kwargs

    def fits(value, annotation):
        kind = annotation.split(" | ")[0].split(".")[-1].split("::")[-1]
        return isinstance(value, _PLAIN_TYPES.get(kind, ())) or kind in [c.__name__ for c in type(value).__mro__]

    return all(fits(given[name], kind) if name in given else optional for name, kind, optional in overload)


def checked_call(owner, name, function):
    def call(*args, **kwargs):
        if not any(_accepts(overload, args, kwargs) for overload in trt.api[owner][name]):
            raise TypeError(f"{owner}.{name} of TensorRT {trt.__version__} does not take {args} {kwargs}")
        return function(*args, **kwargs)

    return call


class Checked:
    """Public names are the real class's. The double keeps its own state under names with an underscore."""

    def __getattribute__(self, name):
        owner = type(self).__name__
        if name.startswith("_"):
            return super().__getattribute__(name)
        if name not in trt.api[owner]:
            raise AttributeError(f"{owner} of TensorRT {trt.__version__} has no {name}")
        value = super().__getattribute__(name)
        return checked_call(owner, name, value) if isinstance(trt.api[owner][name], list) else value

    def __setattr__(self, name, value):
        if not name.startswith("_") and trt.api[type(self).__name__].get(name) != "rw":
            raise AttributeError(f"{type(self).__name__}.{name} cannot be set in TensorRT {trt.__version__}")
        super().__setattr__(name, value)


class Callbacks:
    """A class that the product derives from, and that TensorRT calls."""

    def __init__(self):
        self._initialised = True

    def _call(self, owner, name, *args):
        assert self._initialised, "the base class must be initialised, or the real one crashes"
        assert len(inspect.signature(getattr(self, name)).parameters) == len(trt.api[owner][name][0]) == len(args)
        return getattr(self, name)(*args)


class IProgressMonitor(Callbacks):
    pass


class IProfiler(Callbacks):
    pass


class IHostMemory(bytearray):
    pass


def log(logger, severity, message):
    logger._call("ILogger", "log", trt.ILogger.Severity[severity], message)


def fail(logger, message):
    log(logger, "ERROR", message)
