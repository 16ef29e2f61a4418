"""The result of `check` as JUnit XML: a suite for each model, and a case for each method or limit."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from hesscli.api.check import CheckResult, ModelCheck, UnusableModel
from hesscli.text import printable


def render_junit(result: CheckResult) -> bytes:
    root = Element("testsuites", name="hesscli check")
    root.extend(map(_suite, result.models))
    for element in (root, *root):
        for count, tag in (("tests", "testcase"), ("failures", "failure"), ("errors", "error")):
            element.set(count, str(len(list(element.iter(tag)))))
    indent(root)
    return tostring(root, "utf-8", xml_declaration=True) + b"\n"


def _suite(model: ModelCheck | UnusableModel) -> Element:
    """XML cannot hold control characters even when they are escaped, so they are spelt out."""
    path = printable(model.path)
    suite = Element("testsuite", name=path)
    if isinstance(model, UnusableModel):
        _add_problem(
            SubElement(suite, "testcase", classname=path, name="load"), "error", model.cause, model.message
        )
        return suite
    for outcome in model.tests:
        seconds = model.findings.seconds.get(outcome.test, 0)
        case = SubElement(suite, "testcase", classname=path, name=outcome.test, time=f"{seconds:.3f}")
        if outcome.cause is None:
            SubElement(case, "system-out").text = printable(outcome.message)
        else:
            _add_problem(case, "failure", outcome.cause, outcome.message)
    return suite


def _add_problem(case: Element, tag: str, cause: str, message: str) -> None:
    SubElement(case, tag, type=cause, message=printable(message)).text = printable(message)
