"""The counterpart of sys.excepthook for SystemExit, which Python does not offer.

atexit handlers cannot see the exit status, and a wrapper around sys.exit would miss `raise
SystemExit` and could not tell whether the exit is caught later.
"""

import ctypes
import gc
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType, ModuleType, TracebackType
from typing import NoReturn

Hook = Callable[[SystemExit, object], None]

_TOOL_IDS = (4, 3, 5, 2, 1, 0)  # Of sys.monitoring. No kind of tool has a claim on the first two.


def on_uncaught_exit(hook: Hook) -> None:
    """Call `hook(exception, code)` when a SystemExit is about to end the process."""
    if sys.version_info >= (3, 12):

        def on_unwind(_code: object, _offset: int, error: BaseException) -> None:
            if isinstance(error, SystemExit) and sys._getframe(1).f_back is None:
                main = threading.main_thread()
                if threading.current_thread() is main and main.is_alive():  # Not in atexit.
                    hook(error, error.code)

        monitoring = sys.monitoring
        tool = next(tool for tool in _TOOL_IDS if monitoring.get_tool(tool) is None)
        monitoring.use_tool_id(tool, "hpcshard")
        monitoring.register_callback(tool, monitoring.events.PY_UNWIND, on_unwind)
        monitoring.set_events(tool, monitoring.events.PY_UNWIND)
    else:
        _watch_reads_of_code(hook)
        _make_exit_raise_an_instance()


def is_orderly(exit: SystemExit) -> bool:
    """Whether the script chose to exit here, with success.

    A signal handler runs between any two lines, and a callback in the midst of hpcshard's work.
    """
    return exit.code in (None, 0) and not any(
        _is_handler(frame) or _is_at_work(frame)
        for frame, _ in traceback.walk_tb(exit.__traceback__)
    )


def _is_handler(frame: FrameType) -> bool:
    """A signal handler is one still installed, or was given the frame that it interrupted."""
    installed = (getattr(signal.getsignal(n), "__code__", None) for n in signal.valid_signals())
    values = [item for v in frame.f_locals.values() for item in (v if type(v) is tuple else [v])]
    has_frame = frame.f_back is not None and any(value is frame.f_back for value in values)
    return has_frame or frame.f_code in installed


def _is_at_work(frame: FrameType) -> bool:
    module = str(frame.f_globals.get("__name__"))
    return module.startswith("hpcshard.") and module != __name__


def _watch_reads_of_code(hook: Hook) -> None:
    """For Python 3.10 and 3.11, whose only other view of the exit is to trace every bytecode.

    The interpreter reads the exception's `code` just before it exits, and that is the only read
    with no Python caller.
    """
    (attributes,) = gc.get_referents(vars(SystemExit))
    stored = attributes["code"]

    def read_code(error: SystemExit) -> object:
        code = stored.__get__(error)
        if sys._getframe().f_back is None:
            hook(error.with_traceback(error.__traceback__ or _ending_traceback()), code)
        return code

    attributes["code"] = property(read_code, stored.__set__, stored.__delete__)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(SystemExit))


def _make_exit_raise_an_instance() -> None:
    """Before Python 3.12, sys.exit can end the process without creating the exception."""
    builtin_exit = sys.exit

    def exit(status: str | int | None = None, /) -> NoReturn:
        raise SystemExit(status)

    for module in list(sys.modules.values()):
        if type(module) is ModuleType:  # A lazy module would load if asked for its names.
            namespace = vars(module)
            namespace |= {name: exit for name, value in namespace.items() if value is builtin_exit}


def _ending_traceback() -> TracebackType | None:
    """Before Python 3.12, the interpreter holds the traceback apart from the exception."""
    for trace in gc.get_objects():
        if type(trace) is TracebackType:
            frame = trace.tb_frame
            place = frame.f_globals.get("__name__"), frame.f_code.co_name
            is_main = place in (("__main__", "<module>"), ("runpy", "_run_module_as_main"))
            if is_main and frame.f_back is None and trace.tb_lasti == frame.f_lasti:
                return trace
    return None
