"""The commands that a report leads to, written out so that they can be pasted."""

from hesscli.api.problem import Setting
from hesscli.network.optimizer import FAMILIES
from hesscli.report.document import Listing, Note, Section
from hesscli.spelling import command_for, flag, typed_setting

_QUESTIONS = {
    "spectrum": "How sharp is the loss, and in which layer?",
    "stability": "Which learning rate is safe? Name your optimiser.",
    "prune": "How many weights can be pruned?",
    "posterior": "How sure are the predictions?",
}


def decisions(setting: Setting) -> list[str]:
    """Return the commands that act on the curvature. `stability` knows only some optimisers."""
    is_known = setting.stored_optimizer in (None, *FAMILIES)
    return ["stability", "prune", "posterior"] if is_known else ["prune", "posterior"]


def next_sections(
    setting: Setting, commands: list[str] | None = None, packed: str | None = None
) -> list[Section]:
    """Return the section "Next", or none if the setting already advises how to mend the data.

    The commands are on the `packed` file, if there is one.
    """
    if setting.advice or setting.loss is None:
        return []
    if setting.data_source == "synthetic":
        advice = f"These rows are made up. Give your own with {flag('data')} before you act on the figures."
        return [Section("Next", [Note(advice, "warn")])]
    lines: list[str] = []
    for name in commands or decisions(setting):
        question, options = _QUESTIONS[name], {}
        if name == "stability" and setting.stored_optimizer:
            question = f"Is the learning rate of {setting.stored_optimizer} too high?"
        elif name == "stability":
            options = {"optimizer": "sgd"}
        flags = () if packed else typed_setting.get()
        lines += [f"# {question}", command_for(name, packed or setting.path, flags, **options)]
    return [Section("Next", [Listing(lines)])]
