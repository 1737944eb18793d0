"""A strict pretend GPU with real values, on which the real training code runs.

Tensors are plain torch.Tensor objects on the PrivateUse1 device `pretend`, whose storage is host memory. Each kernel
checks devices by CUDA's rules, and runs the CPU's kernel on an alias. So `.numpy()` and mixed devices fail as on a GPU,
while autograd, FP16 autocast (CUDA's op lists), GradScaler, fused AdamW and Lightning's moves all really run.

A back end cannot be unregistered, so import this only in a process of its own. It uses private API of PyTorch 2.14.
"""

from functools import partial

import pytorch_lightning as pl
import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

from potstill.models import devices
from potstill.training import linear_probe

NAME, aten = "pretend", torch.ops.aten


class Backend(_DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def get_device_capability(self, _):
        return 7, 5  # A T4's, so that training chooses FP16.

    def set_device(self, _):
        pass

    def get_rng_state(self, *_):
        return torch.get_rng_state()

    def set_rng_state(self, state, *_):
        torch.set_rng_state(state)

    def device(self, _):
        return torch.device("cpu")  # Serves as a context that does nothing.


_setup_privateuseone_for_python_backend(NAME, Backend())
torch.autograd.set_multithreading_enabled(False)  # The engine's device thread would abort at exit.
DEVICE, CPU_KEY = torch.device(NAME, 0), torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
KERNELS, FALLBACKS = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
# As on CUDA: copies cross devices, and indices may stay on the host.
MAY_MIX = {"copy_", "_foreach_copy_"}
MAY_TAKE_HOST_INDICES = {"index", "index_put_", "_index_put_impl_", "index_put"}
PRODUCTS = {"mm", "addmm", "bmm", "convolution", "convolution_backward"}


def is_pretend(value):
    return isinstance(value, torch.Tensor) and value.device.type == NAME


def point_at(tensor, host):
    owner = host.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(owner.data_ptr(), DEVICE, owner.nbytes())
    storage.owner = owner
    place = host.storage_offset(), host.shape, host.stride()
    aten.set_.source_Storage_storage_offset.redispatch(CPU_KEY, tensor, storage, *place)
    return tensor


def on_host(tensor):
    host = torch.empty(0, dtype=tensor.dtype)
    return host.set_(tensor.untyped_storage().owner, tensor.storage_offset(), tensor.shape, tensor.stride())


def summing_in_fp32(op, *args, **kwargs):
    """As tensor cores do. It is also far quicker than the CPU's FP16 kernels."""
    tensors = [value for value in args if isinstance(value, torch.Tensor)]
    assert all(value.dtype == torch.float16 for value in tensors), f"{op} got mixed dtypes"
    result = op(*(value.float() if isinstance(value, torch.Tensor) else value for value in args), **kwargs)
    return tree_map(lambda value: value if value is None else value.half(), result)


def kernel(op, *args, **kwargs):
    name, pairs = op._opname, []
    checked = (args[0], args[2:]) if name in MAY_TAKE_HOST_INDICES else (args, kwargs)
    strays = [v for v in tree_leaves(checked) if isinstance(v, torch.Tensor) and v.ndim and not is_pretend(v)]
    if strays and name not in MAY_MIX and name != "_to_copy":
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op} got {NAME}:0 and cpu")
    leaving = torch.device(kwargs.get("device") or DEVICE).type == "cpu" or (name == "copy_" and args[0].is_cpu)

    def down(value):
        if is_pretend(value):
            pairs.append((value, on_host(value)))
            return pairs[-1][1]
        return torch.device("cpu") if isinstance(value, torch.device) else value

    def up(value):
        if leaving or not isinstance(value, torch.Tensor):
            return value
        for tensor, host in pairs:
            if host is value:  # In place, and perhaps resized.
                return (
                    tensor if (tensor.shape, tensor.stride()) == (host.shape, host.stride()) else point_at(tensor, host)
                )
        return point_at(torch._C._acc.create_empty_tensor((0,), value.dtype), value)

    with torch._C._AutoDispatchBelowADInplaceOrView():
        if name in PRODUCTS and args[0].dtype == torch.float16 and "out" not in kwargs:
            op = partial(summing_in_fp32, op)
        return tree_map(up, op(*tree_map(down, args), **tree_map(down, kwargs)))


# CUDA's autocast lists, from aten/src/ATen/autocast_mode.h, as far as vision models meet them.
HALF = "linear matmul mm bmm addmm baddbmm mv einsum conv1d conv2d convolution prelu scaled_dot_product_attention"
FLOAT = """layer_norm group_norm softmax log_softmax sum prod cumsum exp log log1p pow rsqrt reciprocal softplus norm
    linalg_vector_norm cosine_similarity kl_div binary_cross_entropy_with_logits nll_loss mse_loss cdist logsumexp
    upsample_bilinear2d upsample_bicubic2d grid_sampler"""


def autocast_kernel(op, lower, *args, **kwargs):
    dtype = torch.get_autocast_dtype(NAME) if lower else torch.float32
    eligible = lambda v: is_pretend(v) and v.is_floating_point() and v.dtype != torch.float64  # noqa: E731
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)):
        args, kwargs = tree_map(lambda v: v.to(dtype) if eligible(v) else v, (args, kwargs))
        return op(*args, **kwargs)


def register():
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    more = {
        "convolution",
        "convolution_backward",
        "copy_",
        "_to_copy",
        "native_layer_norm",
        "native_layer_norm_backward",
    }
    for full in torch._C._dispatch_get_all_op_names():
        space, _, short = full.partition("::")
        name, _, overload = short.partition(".")
        if space != "aten" or not (has(full, "CPU") or has(full, "AutocastCUDA") or name in more):
            continue
        op = getattr(getattr(aten, name), overload or "default")
        if has(full, "AutocastCUDA") and name in (HALF + " " + FLOAT).split():
            KERNELS.impl(short, partial(autocast_kernel, op, name in HALF.split()), "AutocastPrivateUse1")
        if has(full, "CompositeImplicitAutograd") or name == "_fused_sdp_choice":
            continue
        if has(full, "CPU") and (op.is_view or name == "set_"):  # These only compute strides.
            KERNELS.impl(short, partial(op.redispatch, CPU_KEY), "PrivateUse1")
        elif has(full, "CPU") or name in more:
            KERNELS.impl(short, partial(kernel, op), "PrivateUse1")
    FALLBACKS.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")


register()


def check_strictness():
    there, here = torch.ones(2, 2).to(DEVICE), torch.ones(2, 2)
    faults = [there.numpy, lambda: there + here, lambda: here @ there, lambda: torch.cat([there, here])]
    faults += [lambda: here[there.long()[0]], lambda: torch.nn.Linear(2, 2)(there), lambda: here.add_(there)]
    for fault in faults:
        try:
            fault()
        except (RuntimeError, TypeError):
            continue
        raise AssertionError("the device let a fault pass")
    assert (there * torch.tensor(2.0))[torch.tensor([True, False])].sum().item() == 4
    layer = torch.nn.Linear(2, 2).to(DEVICE)
    with torch.autocast(NAME, torch.float16):
        assert layer(there).dtype == torch.float16 and not layer(1e9 * there).isfinite().any()
    layer(there).sum().backward()
    assert layer.bias.grad.tolist() == [2, 2]


class Accelerator(pl.accelerators.CPUAccelerator):
    def setup_device(self, device):
        pass


def use_in_potstill():
    devices.GPU_TYPE = NAME
    pl.accelerators.AcceleratorRegistry.register(NAME, Accelerator)
    linear_probe._ITERATIONS = 2  # Only for speed: each kernel costs 60 microseconds here.
