"""Refuse the calls that could switch something in the process, such as `os.umask`.

They raise no audit event, and a list of settings to put back would never be whole. So the lists
here name what is harmless: it computes, it reads, or another guard sees to it.
"""

from __future__ import annotations

import dis
import fnmatch
import functools
import re
import sys
from types import BuiltinFunctionType, FrameType, ModuleType

import torch

from ipy_inplace.core.outcomes import Reason, Refusal
from ipy_inplace.sandbox.control import Control
from ipy_inplace.sandbox.membership import current
from ipy_inplace.sandbox.packages import runs_as_it_is
from ipy_inplace.source.ownership import is_library
from ipy_inplace.torch_api import parts


def _any_of(patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(map(fnmatch.translate, patterns.split())))


# The standard library's native functions, without leading underscores. `os` is `posix` or `nt`.
_HARMLESS_NATIVE = _any_of("""
    abc.* array.* asyncio.* atexit.* audioop.* binascii.* bisect.* builtins.* *math.* collections.*
    contextvars.* ctypes.* elementtree.* functools.* hashlib.* heapq.* hmac.* imp.* io.* json.*
    itertools.* lzma.* marshal.* md5.* opcode.* operator.* overlapped.* pickle.* pyexpat.* select.*
    sha*.* sre.* stat*.* str*.* suggestions.* symtable.* sysconfig.* typing.* unicodedata.* uuid.*
    warnings.* weakref.* winapi.* zlib.* zstd.* codecs.*code codecs.lookup* codecs.charmap_* *.get*
    *.is* *.list* *.current_* *.str* gc.collect gc.*able gc.*freeze time.* thread.* os.*stat
    os.*statvfs os.access os.scandir os.readlink os.fspath os.path_* os.uname os.times os.urandom
    os.*conf* os.cpu_count os.sched_get* os.device_encoding os.open os.pipe os.read os.write
    os.close os.dup os.mkdir os.chdir os.*env os.set_blocking os.system os.exec* os.fork*
    os.*spawn* sys.exc* sys.exit sys.intern sys.audit sys.*displayhook* sys.*unraisablehook*
    sys.*asyncgen* sys.settrace sys.setprofile sys.setrecursionlimit signal.signal signal.alarm
    signal.set* signal.valid_signals socket.socketpair socket.inet_* csv.reader csv.writer
    locale.*locale* locale.nl_langinfo sqlite3.connect fcntl.ioctl
""")
_EXCEPT = _any_of("decimal.getcontext time.tzset time.clock_set* thread.stack_size")
# The Python functions that the user's code may call for their effect.
_WORK = _any_of("""
    abc.* bisect.* *collections* concurrent.* contextlib.* copy.* dataclasses.* datetime.*
    functools.* glob.* heapq.* importlib.* io.* itertools.* json.* math.* *path.* operator.* os.*
    pathlib.* pickle.* pprint.* random.* re.* runpy.* shutil.* statistics.* subprocess.* time.*
    timeit.* traceback.* typing.* unittest.* asyncio.runners.* logging.debug logging.info
    logging.warning logging.error logging.exception numpy.* IPython.* torch.autograd.*
    torch.distributed.* torch.*random.* torch.serialization.save *.synchronize *.empty_cache
    *.manual_seed *assert* torch.*check*
""")
_SWITCH = re.compile(r"(un)?register|set|enable|disable|install|add_")
# The switches that act on the copy, and are put back afterwards.
_PUT_BACK = _any_of("""
    torch.set_* torch.use_* *_printoptions *.set*state* *.seterr torch.cuda.set_device warnings.*
    torch.backends.* torch.nn.* logging.*Logger.* logging.basicConfig logging.disable
    locale.setlocale torch.cuda.set_stream
""")
_BUSIEST = ("ipy_inplace", "torch.nn", parts.TENSOR_METHODS, "contextlib")


def is_work(function: str) -> bool:
    """Whether a library's function, by its dotted name, is known to switch nothing."""
    return bool(_WORK.match(function)) and not _SWITCH.match(function.rpartition(".")[2])


def refuse_native_switches(control: Control, *modules: str) -> None:
    """Refuse them to all code, in those of the modules that are the standard library's."""
    for name in modules:
        if name.partition(".")[0] in sys.stdlib_module_names and (module := sys.modules.get(name)):
            control.forbid(module, *_native_switches(module), refusal=Refusal.OTHER_CALL)


@functools.cache
def _native_switches(module: ModuleType) -> list[str]:
    found = []
    for name, value in list(getattr(module, "__dict__", {}).items()):
        home = value.__self__ if type(value) is BuiltinFunctionType else None
        if type(home) is ModuleType and home.__name__ in sys.stdlib_module_names:
            owner = "os" if home.__name__ in ("posix", "nt") else home.__name__.lstrip("_")
            dotted = f"{owner}.{value.__name__.lstrip('_')}"
            if _EXCEPT.match(dotted) or not _HARMLESS_NATIVE.match(dotted):
                found.append(name)
    return found


def judge_first_call(control: Control, frame: FrameType) -> bool:
    """Refuse a call for an unknown effect. Returns True if the module need not be heard again."""
    module, code = frame.f_globals.get("__name__"), frame.f_code
    name = f"{module}.{code.co_qualname}"
    if name.startswith(_BUSIEST):
        return True
    if _is_called_for_effect(frame) and not (is_work(name) or _PUT_BACK.match(name)):
        control.refuse(Reason(Refusal.OTHER_CALL, f"{module}.{code.co_name}"))
    return False


def _is_called_for_effect(frame: FrameType) -> bool:
    """Whether a setter is called, or the user's code drops the result, and it gets no tensor."""
    caller, name = frame.f_back, frame.f_code.co_name
    if caller is None or runs_as_it_is(caller) or not current():  # the last, while torch imports
        return False
    if is_library(caller.f_code.co_filename) and not _SWITCH.match(name):
        return False
    owner, given = frame.f_locals.get("self"), map(type, frame.f_locals.values())
    if issubclass(type(owner), ModuleType):  # as for the compiler's `config`
        return name == "__setattr__"
    if owner is not None and id(owner) not in map(id, frame.f_globals.values()):
        return False
    # Any other is a callback, or a decorator's wrapper around something else.
    is_named = name in caller.f_code.co_names or (name[0].isalpha() and name in frame.f_globals)
    if "<locals>" in frame.f_code.co_qualname:  # such as the kernel's own `faulthandler.enable`
        is_named = is_named and bool(_SWITCH.match(name))
    if not is_named or any(issubclass(kind, (torch.Tensor, torch.nn.Module)) for kind in given):
        return False
    later = (s.opname for s in dis.get_instructions(caller.f_code) if s.offset > caller.f_lasti)
    return name.startswith(("set", "custom_op")) or next(later, None) == "POP_TOP"
