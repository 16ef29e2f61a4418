"""`check --json`."""

from typing import Any

from hesscli.analysis.gate.blocks import UNVERIFIED, Status, block_labels, entry_labels
from hesscli.analysis.gate.outcomes import Discrepancy
from hesscli.analysis.gate.verdict import Findings
from hesscli.api.check import CheckResult, ModelCheck, UnusableModel
from hesscli.network.layout import Layout
from hesscli.report.curvature import curvature_keys
from hesscli.report.opening import setting_keys

_FROM_THE_RESULT = (
    "worst_block",
    "worst_entry",
    "unresolved_blocks",
    "factor",
    "max_discrepancy",
    "max_relative_discrepancy",
)
_BLOCK_KEYS = {
    "unresolved": UNVERIFIED,
    "zero": (Status.ZERO,),
    "confirmed": (Status.CONFIRMED,),
    "wrong": (Status.WRONG,),
}


def json_keys(result: CheckResult) -> dict[str, Any]:
    return {
        "passed": result.passed,
        "max_discrepancy": result.max_discrepancy,
        "max_relative_discrepancy": result.max_relative_discrepancy,
        "tol": result.settings.tol,
        "eps": result.settings.eps,
        "models": [_model_keys(model) for model in result.models],
    }


def _model_keys(model: ModelCheck | UnusableModel) -> dict[str, Any]:
    verdict = {"path": model.path, "passed": model.passed, "cause": model.cause, "message": model.message}
    if isinstance(model, UnusableModel):
        return verdict | dict.fromkeys(("data_source", *_FROM_THE_RESULT))
    figures = {name: getattr(model, name) for name in _FROM_THE_RESULT}
    tests = [
        {"name": each.test, "passed": each.passed, "cause": each.cause, "message": each.message}
        for each in model.tests
    ]
    return setting_keys(model.setting) | verdict | figures | {"tests": tests} | _findings_keys(model.findings)


def _findings_keys(findings: Findings) -> dict[str, Any]:
    layout, plan, sweep, matrix = findings.layout, findings.plan, findings.sweep, findings.matrix
    return {
        "blocks": {
            key: [block_labels(layout, block) for block in findings.blocks.having(*statuses)]
            for key, statuses in _BLOCK_KEYS.items()
        },
        "discrepancies": [_discrepancy_keys(each, layout) for each in findings.discrepancies],
        "asymmetries": [_discrepancy_keys(each, layout) for each in findings.asymmetries],
        "methods": [
            {"name": run.method, "whole": run.whole, "steps": run.steps, "limited_by": run.limited_by}
            for run in findings.runs
        ],
        "crossings": findings.crossings,
        "coverage": {
            "rows": plan.rows,
            "cropped_to": findings.cropped_to,
            "tensors": len(layout.tensors),
            "directions": plan.groups * plan.probes,
            "tensor_groups": plan.groups,
            "grouped_blocks": len(findings.blocks.having(Status.GROUPED)),
            "exact_matrix": findings.forms_exact,
            "matrix": matrix
            and {
                "rows": matrix.rows,
                "layers": matrix.layers,
                "cropped_to": matrix.cropped_to,
                "confirmed": matrix.confirmed,
            },
        },
        "sweep": sweep and {"steps": sweep.steps, **sweep.errors},
        "curvature": findings.curvature and curvature_keys(findings.curvature),
        "timings": findings.seconds,
    }


def _discrepancy_keys(discrepancy: Discrepancy, layout: Layout) -> dict[str, Any]:
    return {
        "between": (discrepancy.first, discrepancy.second),
        "absolute": discrepancy.absolute,
        "relative": discrepancy.relative,
        "entry": entry_labels(layout, discrepancy.entry),
        "entries": discrepancy.entries,
    }
