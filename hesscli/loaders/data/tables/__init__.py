"""CSV, TSV, Parquet and Excel tables. The libraries that read them are imported only by the modules here."""

from pathlib import Path
from typing import Literal

from hesscli.errors import InputError
from hesscli.loaders.archives import open_zip
from hesscli.loaders.signatures import container_of

TableFormat = Literal["text", "parquet", "workbook"]


def table_format(path: Path) -> TableFormat | None:
    """By its contents. None for a file of arrays."""
    container = container_of(path)
    if container in ("hdf5", "npy"):
        return None
    if container == "zip":
        with open_zip(path) as archive:
            return "workbook" if "xl/workbook.xml" in archive.namelist() else None
    if container != "other" or path.suffix.lower() in (".npz", ".npy", ".h5", ".hdf5", ".xlsx", ".xls"):
        raise InputError(f"{path} does not hold data as CSV, TSV, Parquet, xlsx, .npz, .npy or HDF5")
    with path.open("rb") as file:
        signature = file.read(4)
    if signature.startswith(b"\x1f\x8b"):
        raise InputError(f"{path} is compressed; unpack it with gunzip")
    return "parquet" if signature == b"PAR1" else "text"


def is_table(path: Path) -> bool:
    return table_format(path) is not None
