"""The report of `pack`."""

from typing import Any

from hesscli.api.pack import PackResult
from hesscli.report.document import Document, Facts, Note, Part, Section
from hesscli.report.next_steps import decisions, next_sections
from hesscli.report.opening import opening, setting_keys, subject


def document(result: PackResult) -> Document:
    parts: list[Part] = [
        Facts([("File", str(result.output)), ("Size", f"{result.size_bytes:,} bytes")]),
        Note("It holds the model, the loss and the prepared rows, so it needs no flags."),
    ]
    sections = [opening(result.setting), Section("Written", parts)]
    sections += next_sections(result.setting, ["spectrum", *decisions(result.setting)], str(result.output))
    return Document("pack", subject(result.setting), sections)


def json_keys(result: PackResult) -> dict[str, Any]:
    return {**setting_keys(result.setting), "output": result.output, "size_bytes": result.size_bytes}
