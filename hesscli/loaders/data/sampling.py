"""The last step of preparing rows: `--rows`, `--standardize` and `--scale`, with the record of them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from hesscli.loaders.data.inputs import fit_input
from hesscli.loaders.data.options import DataOptions
from hesscli.loaders.data.records import FoundData, Preparation, PreparedData
from hesscli.loaders.data.rows import Rows
from hesscli.loaders.data.scaling import Scaling, multiplying, standardizing
from hesscli.loaders.data.shapes import squeezed
from hesscli.loaders.data.targets import FittedTarget
from hesscli.network.graph import NetworkInput
from hesscli.network.records import Input


def sampled_and_scaled(
    found: FoundData,
    inputs: Sequence[Rows],
    ends: Sequence[NetworkInput],
    targets: Sequence[FittedTarget | None],
    options: DataOptions,
    seed: int,
    packed: Mapping[int, Scaling] | None = None,
) -> PreparedData:
    """Statistics are those of all the rows, so that `--rows` changes nothing but which rows count."""
    scalings, scaling_notes = _scalings(found, inputs, ends, options)
    scalings = {**(packed or {}), **scalings}
    chosen, sample_notes = _sample(len(inputs[0].values), options.rows, seed)
    kept = [Rows(rows.values[chosen], rows.origin) for rows in inputs]
    scaled = [scalings[i].applied(rows) if i in scalings else rows for i, rows in enumerate(kept)]
    notes = [
        *found.notes,
        *(
            f"Rows of shape {before.shape} are read as {after.shape}."
            for before, after in zip(found.inputs, inputs, strict=True)
            if squeezed(before.shape) != squeezed(after.shape)
        ),
        *(note for target in targets if target for note in target.notes),
        *scaling_notes,
        *sample_notes,
    ]
    return PreparedData(
        tuple(rows.values for rows in scaled),
        tuple(None if target is None else target.rows.values[chosen] for target in targets),
        found.source,
        tuple(dict.fromkeys(notes)),
        _recorded(found.preparation, options, targets, scalings),
    )


def _scalings(
    found: FoundData, inputs: Sequence[Rows], ends: Sequence[NetworkInput], options: DataOptions
) -> tuple[dict[int, Scaling], list[str]]:
    numeric = [index for index, x in enumerate(ends) if x.vocabulary is None or not x.vocabulary.all()]
    if not numeric:
        options.refuse("standardize", "scale", to="token ids")
    if found.preparation.scalings:
        options.refuse("standardize", "scale", to="rows that were scaled when they were packed")
    if options.standardize:
        options.refuse("scale", to="standardized columns")
        if found.training_inputs:
            inputs = [
                fit_input(rows, Input(x.name, x.shape), options.reshape)
                for rows, x in zip(found.training_inputs, ends, strict=True)
            ]
        basis = f"{len(inputs[0].values):,} {'training rows' if found.training_inputs else 'rows'}"
        notes = [f"Each input column is standardized by its mean and deviation over {basis}."]
        scalings = {index: standardizing(inputs[index]) for index in numeric}
    elif options.scale is not None:
        notes = [f"The inputs are multiplied by {options.scale}."]
        scalings = {index: multiplying(inputs[index], options.scale) for index in numeric}
    else:
        return {}, []
    if any(x.vocabulary is not None for x in ends):
        notes.append("Token ids are not scaled.")
    return {index: scaling.sparing(ends[index].vocabulary) for index, scaling in scalings.items()}, notes


def _sample(total: int, wanted: int | None, seed: int) -> tuple[slice | np.ndarray, list[str]]:
    if wanted is None:
        return slice(None), []
    if wanted >= total:
        return slice(None), [f"--rows {wanted} leaves all {total:,} rows."]
    chosen = np.sort(np.random.default_rng(seed).choice(total, wanted, replace=False, shuffle=False))
    return chosen, [f"A random subsample of {wanted:,} of the {total:,} rows is used, from seed {seed}."]


def _recorded(
    before: Preparation,
    options: DataOptions,
    targets: Sequence[FittedTarget | None],
    scalings: Mapping[int, Scaling],
) -> Preparation:
    classes = {index: target.classes for index, target in enumerate(targets) if target and target.classes}
    return replace(
        before,
        reshape=options.reshape or before.reshape,
        classes={**before.classes, **classes},
        scalings={**before.scalings, **scalings},
    )
