"""A live torch module: its export, for the reader of `.pt2`, and its own outputs and gradient."""

import inspect
import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils import _pytree as pytree  # the order in which `export` flattens inputs and outputs

from hesscli.arrays import Array
from hesscli.errors import InputError, UnsupportedError
from hesscli.live.agreement import TOLERANCES, failing_as
from hesscli.live.batches import as_array, rows_to_export
from hesscli.loaders.checkpoints.optimizers import torch_optimizer
from hesscli.loaders.torch.archive import read_pt2
from hesscli.network.optimizer import FAMILIES, NOT_SIMULATED, Optimizer
from hesscli.network.records import Model
from hesscli.spelling import option


class LiveModule:
    """`model` is what was read of the module, and `rows` are the example's own, for each input."""

    def __init__(self, module: Any, example: Any) -> None:
        self.module = module
        tensors = list(chain(module.parameters(), module.buffers()))
        if not (reals := [x for x in module.parameters() if x.is_floating_point()]):
            raise InputError("the module has no parameters, so it has no Hessian")
        if any(x.is_meta or torch.nn.parameter.is_lazy(x) for x in tensors):
            raise InputError("some of the module's tensors have no values yet; load them, or call it once")
        self._like = reals[0]
        keywords = dict(example) if isinstance(example, Mapping) else {}
        if "use_cache" in inspect.signature(module.forward).parameters:
            keywords.setdefault("use_cache", False)  # a cache among the outputs cannot be exported
        arguments = (
            () if isinstance(example, Mapping) else example if isinstance(example, tuple) else (example,)
        )
        self._leaves, self._structure = pytree.tree_flatten((arguments, keywords))
        self.rows = [leaf for leaf in self._leaves if isinstance(leaf, np.ndarray)]
        if not self.rows or not all(x.ndim and len(x) for x in self.rows):
            raise InputError("the example must be a batch of inputs: a tensor, or a tuple or dict of them")
        with inference_settings(module):
            program = exported(module, *self._call(rows_to_export(self.rows)))
        self.model = read_program(program)
        self.precision = precision_of(program, self._like)
        values = list(program.graph_signature.user_outputs)
        self._output_places = {y.name: values.index(y.tensor.source) for y in self.model.outputs}

    def outputs_and_gradients(
        self, inputs: Sequence[Array], cotangents: Mapping[str, Array]
    ) -> tuple[list[Array], dict[str, Array]]:
        arguments, keywords = self._call(inputs)
        trained = {name: p for name, p in self.module.named_parameters() if p.requires_grad}
        with inference_settings(self.module), failing_as(f"the module fails on {len(inputs[0])} rows"):
            leaves = pytree.tree_leaves(self.module(*arguments, **keywords))
            outputs = [
                _batch_first(leaves[self._output_places[name]], c.shape) for name, c in cotangents.items()
            ]
            gradients = pulled_back(outputs, list(cotangents.values()), list(trained.values()))
        return list(map(as_array, outputs)), dict(zip(trained, gradients, strict=True))

    def _call(self, inputs: Sequence[Array]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the module's arguments for these rows, with real numbers in its own type."""
        rows = iter(inputs)

        def tensor(example: Array) -> Any:
            dtype = self._like.dtype if example.dtype.kind == "f" else torch.tensor(example[:0]).dtype
            return torch.tensor(np.ascontiguousarray(next(rows)), device=self._like.device).to(dtype)

        with torch.inference_mode(False):
            leaves = [tensor(leaf) if isinstance(leaf, np.ndarray) else leaf for leaf in self._leaves]
        return pytree.tree_unflatten(leaves, self._structure)


def optimizer_of(optimizer: Any, module: Any, model: Model) -> Optimizer:
    """Return a copy of its settings and its state, for those of its parameters that are the module's."""
    optimizer = getattr(optimizer, "optimizer", optimizer)  # within a wrapper of Lightning or Accelerate
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise InputError(
            f"{option('optimizer')} takes a torch.optim.Optimizer, not {type(optimizer).__name__}"
        )
    kind = type(optimizer)
    title = kind.__name__ if kind.__module__.startswith("torch.optim") else f"custom {kind.__name__}"
    if title not in FAMILIES:
        return Optimizer(title, refusal=NOT_SIMULATED)
    names = {id(p): name for name, p in module.named_parameters()}
    groups, state = [], dict[int, Any]()
    for group in optimizer.param_groups:
        own = [p for p in group["params"] if id(p) in names]
        groups.append({**group, "params": [id(p) for p in own], "param_names": [names[id(p)] for p in own]})
        state |= {id(p): dict(optimizer.state.get(p, {})) for p in own}
    saved = {"param_groups": groups, "state": state}
    return torch_optimizer(saved, model, lambda tensors: {name: as_array(x) for name, x in tensors.items()})


def unwrapped(module: Any) -> Any:
    """Return the module within those of `torch.compile`, DataParallel and DistributedDataParallel."""
    if not isinstance(module, torch.nn.Module):
        raise InputError(
            f"from_torch takes a torch.nn.Module, not {type(module).__name__}; `load` takes files"
        )
    if isinstance(module, torch.jit.ScriptModule):
        raise UnsupportedError("a TorchScript module cannot be exported; pass the module that was scripted")
    if hasattr(module, "stateless_call"):
        raise InputError("it is a Keras model; pass it to `hesscli.from_keras`")
    if isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    return unwrapped(module._orig_mod) if "_orig_mod" in module._modules else module


@contextmanager
def inference_settings(module: Any, others: Sequence[Any] = ()) -> Iterator[None]:
    """Within this the module is in eval mode, and `differentiable`. Afterwards it is as it was.

    The flags are set directly, since an overridden `train` may change weights, as LoRA's merging does. The
    attributes of any `others` are restored too.
    """
    attributes = [(vars(each), dict(vars(each))) for each in (*module.modules(), *others)]
    try:
        for own, _ in attributes:
            own["training"] = False
        with differentiable(next(module.parameters())):
            yield
    finally:
        for own, saved in attributes:
            own.clear()
            own.update(saved)


@contextmanager
def differentiable(parameter: Any) -> Iterator[None]:
    """Within this torch records gradients, uncompiled and with no autocast, whatever the caller set."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(parameter.device.type, enabled=False),
        sdpa_kernel(SDPBackend.MATH),  # the fused kernel's backward is wrong for a query that sees no key
        torch.compiler.set_stance("force_eager"),
        torch.random.fork_rng(devices=[]),
    ):
        yield


def exported(module: Any, arguments: tuple[Any, ...], keywords: dict[str, Any], dynamic: bool = True) -> Any:
    """Return the `ExportedProgram`, without the ops that no output needs."""
    if torch.__version__ < "2.9":  # a TorchVersion, which compares by number
        raise UnsupportedError(f"a live model needs torch 2.9 or later, and this is {torch.__version__}")
    sizes = torch.export.ShapesCollection()
    for leaf in pytree.tree_leaves((arguments, keywords)):
        if isinstance(leaf, torch.Tensor):
            sizes[leaf] = {0: torch.export.Dim.AUTO}
    what = (
        "torch.export fails; the model must take any number of the example's rows, and not branch on values"
    )
    with failing_as(what), warnings.catch_warnings(action="ignore"):
        program = torch.export.export(module, arguments, keywords, dynamic_shapes=sizes if dynamic else None)
    program.graph.eliminate_dead_code(lambda node: node.is_impure() and "._assert" not in str(node.target))
    return program


def read_program(program: Any) -> Model:
    with failing_as("torch.export cannot save the model"), warnings.catch_warnings(action="ignore"):
        torch.export.save(program, archive := io.BytesIO())
    model = read_pt2(Path("the exported model"), archive.getvalue())
    return replace(model, origin=model.origin.replace(".pt2", "live"))


def precision_of(program: Any, parameter: Any) -> str:
    """Return the narrowest type that the graph computes in. A GPU may round float32 to TensorFloat-32."""
    values = pytree.tree_leaves([node.meta.get("val") for node in program.graph.nodes])
    types = {str(x.dtype).removeprefix("torch.") for x in values if isinstance(x, torch.Tensor)}
    narrowest = max(types & TOLERANCES.keys(), key=TOLERANCES.__getitem__)
    return "tensorfloat32" if narrowest == "float32" and not parameter.is_cpu else narrowest


def pulled_back(
    outputs: Sequence[Any], cotangents: Sequence[Array], parameters: Sequence[Any]
) -> list[Array]:
    """Return J^T c for each parameter, without touching its `grad`."""
    total: Any = sum((y * torch.tensor(c).to(y)).sum() for y, c in zip(outputs, cotangents, strict=True))
    if not (parameters and total.requires_grad):
        return [np.zeros(p.shape) for p in parameters]
    gradients = torch.autograd.grad(total, parameters, allow_unused=True, materialize_grads=True)
    return list(map(as_array, gradients))


def _batch_first(y: Any, shape: tuple[int, ...]) -> Any:
    """Return an output in the network's shape. Its batch may lie on a later axis, or be merged with steps."""
    moved = (y.movedim(axis, 0) for axis in range(y.ndim))
    return next((each for each in moved if each.shape == shape), y).reshape(shape)
