"""Models that are recognised and not read. Each gets its cause, and the lines that export a `.pt2`."""

from collections.abc import Collection
from pathlib import Path

from hesscli.errors import InputError, UnsupportedError
from hesscli.loaders.archives import read_file
from hesscli.loaders.json_values import read_json
from hesscli.spelling import option

_EXPORT = (
    "batch = ({0: torch.export.Dim.DYNAMIC},)",
    "program = torch.export.export(model.eval(), (x[:2].clone(),), dynamic_shapes=batch)",
    'torch.export.save(program, "model.pt2")',
)
_OLD_TORCH_SAVE = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")  # the number that its first pickle holds
# An ONNX file opens with field 1, a small ir_version, and goes on with one of ModelProto's other fields.
_ONNX_SECOND_TAGS = b"\x12\x1a\x22\x28\x32\x3a\x42"


def export_advice(*loading: str) -> str:
    """Return the end of a message: the lines that write model.pt2, after any that load the model."""
    what = "" if loading else "`model` the torch.nn.Module and "
    lines = "\n  ".join([*loading, *_EXPORT])
    return f"In torch 2.9 or later, with {what}`x` some input rows, this writes model.pt2:\n  {lines}"


def needs_export(cause: str, *loading: str) -> UnsupportedError:
    return UnsupportedError(f"{cause}. {export_advice(*loading)}")


def data_as_model(path: Path, what: str) -> InputError:
    """Return the error for data in the model's place: the two were swapped, or the option was left out."""
    return InputError(
        f"{path} holds {what}, not a model; name the model first, and add {option('data', str(path))}"
    )


def refuse_by_suffix(path: Path) -> None:
    """Refuse a file whose contents are no model's, if its name tells what it is."""
    if path.suffix.lower() in (".csv", ".tsv", ".parquet", ".xlsx"):
        raise data_as_model(path, "a table")
    if path.suffix.lower() in (".py", ".ipynb"):
        raise needs_export("it is source code, which hesscli never runs. From Keras, use `model.save`")


def refuse_by_leading_bytes(path: Path) -> None:
    head = read_file(path, 32)
    if head[0] == 0x80 and _OLD_TORCH_SAVE in head:
        raise needs_export(
            "it is in the format that `torch.save` wrote before torch 1.6, which is not read; load it"
            " in torch, and save its state dict again or export the model"
        )
    if len(head) > 2 and head[0] == 0x08 and head[1] < 32 and head[2] in _ONNX_SECOND_TAGS:
        raise needs_export(
            "it is an ONNX file, which is not read: exporters fold, untie and drop weights, and that changes"
            " the Hessian. Use the model that it came from, which from Keras is a .keras file"
        )


def refuse_by_members(names: Collection[str]) -> None:
    inner = {name.partition("/")[2] for name in names}  # torch puts all in one folder
    if "constants.pkl" in inner or any(name.startswith("code/") and "data.pkl" in inner for name in inner):
        raise needs_export("it is a TorchScript file, which holds code; export the module that was scripted")
    if "serialized_exported_program.json" in names or "data/weights/model.pt" in inner:
        raise needs_export("it is a .pt2 from torch 2.8 or earlier, in which the weights are pickled")


def refuse_hugging_face(folder: Path, names: Collection[str]) -> None:
    if "config.json" not in names or any(name.startswith("model.weights.") for name in names):
        return
    cause = "it is a Hugging Face folder, which holds weights (a state dict) and no architecture"
    match read_json(folder / "config.json"):
        case {"architecture": str()}:
            loading = f"timm.create_model({f'local-dir:{folder}'!r}, pretrained=True)"
            raise needs_export(cause, "import timm, torch", f"model = {loading}")
        case {"model_type": str()} as config:
            match config.get("architectures"):
                case [str(name), *_] if name.isidentifier():
                    pass
                case _:
                    name = "AutoModel"
            loading = f"transformers.{name}.from_pretrained({str(folder)!r})"
            raise needs_export(
                cause, "import torch, transformers", f"model = {loading}", "model.config.use_cache = False"
            )
