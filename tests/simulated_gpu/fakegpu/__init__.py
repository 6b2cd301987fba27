"""A simulated accelerator: `import fakegpu` before the first backward, then use device "fakegpu".

Its memory is the host's, but its tensors are not CPU tensors, and autograd runs their backward on a
device thread, as for CUDA. An operation that mixes them with the CPU's is refused. `used`, `peak`
and `limit` count bytes in `.value`; 0 is no limit. The first import compiles device.cpp with g++,
which takes about 20 s. With `FAKEGPU_HANDLES=1`, a storage's pointer is a handle, as on MPS.
It has no fused GRU cell, batch norm's running statistics do not update, partial overlap is not
refused, and random numbers and kernels are the CPU's. Built against torch 2.13 only.
"""

import contextlib
import ctypes
import hashlib
import os
import subprocess
import tempfile
import types
from pathlib import Path

import torch

NAME = "fakegpu"


def _built() -> str:
    source, root = Path(__file__).with_name("device.cpp"), Path(torch.__file__).parent
    key = hashlib.sha1(source.read_bytes() + f"{root}{torch.__version__}".encode()).hexdigest()
    library = Path(tempfile.gettempdir(), f"{NAME}-{key[:12]}.so")
    if not library.exists():
        partial = library.with_suffix(f".{os.getpid()}")
        flags = [
            f"-I{root}/include",
            f"-L{root}/lib",
            f"-Wl,-rpath,{root}/lib",
            "-lc10",
            "-ltorch_cpu",
        ]
        subprocess.run(
            ["g++", "-std=c++20", "-shared", "-fPIC", "-w", source, *flags, "-o", partial],
            check=True,
        )
        partial.rename(library)
    return str(library)


_library = _built()
torch.ops.load_library(_library)
used, peak, limit = (
    ctypes.c_size_t.in_dll(ctypes.CDLL(_library), f"{NAME}_{name}")
    for name in ("used", "peak", "limit")
)

_device_module = types.ModuleType(f"torch.{NAME}")
vars(_device_module).update(
    __file__=torch.__file__,
    _initialized=True,
    _is_in_bad_fork=lambda: False,
    is_available=lambda: True,
    is_initialized=lambda: True,
    device_count=lambda: 1,
    current_device=lambda: 0,
    device=lambda index: contextlib.nullcontext(),
    manual_seed_all=lambda seed: None,
    get_rng_state=lambda device=None: torch.get_rng_state(),
    set_rng_state=lambda state, device=None: None,
    get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
    mem_get_info=lambda device=None: ((limit.value or 1 << 40) - used.value, limit.value),
    memory_reserved=lambda device=None: used.value,
    memory_allocated=lambda device=None: used.value,
)
torch.utils.rename_privateuse1_backend(NAME)
torch._register_device_module(NAME, _device_module)


def _moved(values, device):
    return tuple(v.to(device) if isinstance(v, torch.Tensor) else v for v in values)


def _convolution(*args):
    return torch.convolution(*_moved(args, "cpu")).to(NAME)


def _convolution_backward(grad, x, weight, *args):
    on_cpu = _moved((grad, x, weight), "cpu")
    return _moved(torch.ops.aten.convolution_backward(*on_cpu, [grad.shape[1]], *args), NAME)


# Convolutions do not reach the CPU fallback.
_kernels = torch.library.Library("aten", "IMPL")
_kernels.impl("convolution_overrideable", _convolution, "PrivateUse1")
_kernels.impl("convolution_backward_overrideable", _convolution_backward, "PrivateUse1")
