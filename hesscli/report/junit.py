"""The result of `check` as JUnit XML: a suite for each model, and a case for each method or limit."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from hesscli.api.check import CheckResult, ModelCheck, UnusableModel
from hesscli.gate.blocks import Outcome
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
    """Return a model's cases. XML cannot hold control characters, even escaped, so they are spelt out."""
    if isinstance(model, UnusableModel):
        outcomes, seconds, tag = [Outcome("load", model.message, model.cause)], {}, "error"
    else:
        outcomes, seconds, tag = model.tests, model.findings.seconds, "failure"
    path = printable(model.path)
    suite = Element("testsuite", name=path)
    for outcome in outcomes:
        message, time = printable(outcome.message), f"{seconds.get(outcome.test, 0):.3f}"
        case = SubElement(suite, "testcase", classname=path, name=outcome.test, time=time)
        if outcome.cause is None:
            SubElement(case, "system-out").text = message
        else:
            SubElement(case, tag, type=outcome.cause, message=message).text = message
    return suite
