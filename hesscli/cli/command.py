"""Makes a command of an API function: its flags and help from the options it declares, and its outputs."""

import json
import sys
from collections.abc import Iterable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, TypedDict, get_args

import click

from hesscli.api.outputs import JUNIT, PAGE, require_replaceable, result_of
from hesscli.cli.checkpoints import in_numeric_order
from hesscli.cli.failures import ExitStatus, complain
from hesscli.cli.manual import COMMANDS, WithExamples
from hesscli.cli.process import import_quickly
from hesscli.cli.progress_bar import progress_bars
from hesscli.errors import InputError
from hesscli.files import atomic_output
from hesscli.keywords import REQUIRED, Force, declared_options
from hesscli.loaders.model import model_files
from hesscli.options import Choice, Choices, File, Heading, Names, Number, Option, OutputFile, Switch
from hesscli.spelling import flag, typed_choices, typed_setting

_PATH = click.Path(path_type=Path, readable=False)
_SHORTENING = (
    "rows",
    "layers",
    "sweeps",
)  # the options that a notice of long work names, where there are any
# Other tools' words, which are too unlike ours for click to suggest.
_SYNONYMS = {
    "--lr": "learning_rate",
    "--normalize": "standardize",
    "--normalise": "standardize",
    "--label": "target",
    "--labels": "target",
}


class _Shown(TypedDict):
    """The flags that say how a result is shown. They have no keyword, since a function returns its result."""

    json: Annotated[
        bool, Switch("Print one JSON object instead of the report.", default=False, heading="General")
    ]
    html: Annotated[
        Path, OutputFile("Also write the report as one page with figures.", holds=PAGE, heading="General")
    ]
    force: Force


class _ShownByCheck(_Shown):
    junit: Annotated[Path, OutputFile("Also write JUnit XML: a test for each model and method.", holds=JUNIT)]


class Command(WithExamples):
    """The command of a name in `COMMANDS`. One with flags or steps of its own is a subclass."""

    shown: type = _Shown
    allow_extra_args = True  # so that `parse_args` can say where they belong

    def __init__(self, name: str) -> None:
        page = COMMANDS[name]
        self.function = getattr(import_quickly(f"hesscli.api.{name}"), name)
        self.report = import_quickly(f"hesscli.report.{name}")
        self.keywords = declared_options(self.function)
        self.options = self.keywords | declared_options(self.shown)
        self.options.pop("figures", None)  # a page implies them
        argument = click.Argument(
            ["paths"],
            metavar=page.argument,
            type=_PATH,
            nargs=-1 if page.argument.endswith("...") else 1,
            required=not page.argument.startswith("["),
        )
        parameters = [argument, *map(_click_option, self.options.values())]
        super().__init__(name, params=parameters, help=page.description, epilog=page.examples)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        is_repeated = sum(word.partition("=")[0] == "--data" for word in args) > 1
        if is_repeated and "data" in self.options and not ctx.resilient_parsing:
            ctx.fail("--data takes one file or folder; targets in a file of their own go after --target.")
        try:
            extra = super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            if (name := _SYNONYMS.get(error.option_name)) in self.options:
                ctx.fail(f"No such option {error.option_name!r}. Did you mean {flag(str(name))!r}?")
            raise
        if extra and not ctx.resilient_parsing:
            advice = "; the rows go after --data" if "data" in self.options else ""
            ctx.fail(f"{self.name} takes one file, and {extra[0]!r} is a second{advice}.")
        return extra

    def invoke(self, ctx: click.Context) -> None:
        paths = ctx.params["paths"]
        given = {name: ctx.params[name] for name in self.options if ctx.params[name] not in (None, ())}
        if "html" in given and not all(map(find_spec, ("jinja2", "matplotlib"))):
            raise InputError("--html needs Matplotlib and Jinja2: pip install 'hesscli[report]'")
        self.require_safe_outputs(paths if isinstance(paths, tuple) else [paths], given)
        keywords = {name: value for name, value in given.items() if name in self.keywords}
        if "figures" in self.keywords:
            keywords["figures"] = "html" in given
        for typed, is_setting in ((typed_setting, True), (typed_choices, False)):
            ctx.call_on_close(partial(typed.reset, typed.set([*self.repeated_flags(given, is_setting)])))
        with progress_bars([flag(name) for name in _SHORTENING if name in self.keywords]):
            result = self.run(paths, keywords)
        self.show(result, given)

    def repeated_flags(self, given: dict[str, Any], of_setting: bool) -> Iterator[str]:
        """Yield the flags that any next command repeats, or else those that only this one again would.

        Another command is about the whole model, so `--layers` is of the second kind. Outputs are of neither.
        """
        for name, values in given.items():
            option = self.options[name]
            if isinstance(option, OutputFile) or name in ("json", "force"):
                continue
            is_own = name == "layers" or (option.heading in ("Options", "General") and name != "seed")
            if is_own != of_setting:
                for value in values if isinstance(values, tuple) else [values]:
                    yield flag(name, int(value) if isinstance(value, float) and value.is_integer() else value)

    def run(self, paths: Any, keywords: dict[str, Any]) -> Any:
        return self.function(in_numeric_order(paths) if isinstance(paths, tuple) else paths, **keywords)

    def require_safe_outputs(self, paths: Iterable[Path], given: dict[str, Any]) -> None:
        """Refuse an output that would replace another output, an input or a file of the user's."""
        files = {name: path for name, path in given.items() if isinstance(self.options[name], File)}
        outputs = {name: each for name, each in self.options.items() if isinstance(each, OutputFile)}
        inputs = [file for path in paths for file in model_files(path)]
        inputs += [*(files[name] for name in files.keys() - outputs), *given.get("target", ())]
        inputs += given.get("sample_weight", ())
        taken: dict[Path, str] = {}
        for name in filter(given.get, outputs):
            path, kind = given[name], outputs[name].holds or result_of(str(self.name))
            if (other := taken.setdefault(path.resolve(), name)) != name:
                raise InputError(f"{flag(other)} and {flag(name)} both name {path}")
            require_replaceable(path, kind, inputs, "force" in given)

    def show(self, result: Any, given: dict[str, Any]) -> None:
        if "json" in given:
            print(json.dumps(result.to_dict(), allow_nan=False), flush=True)
        else:
            from hesscli.report.terminal import render_for

            print(render_for(sys.stdout, self.report.document(result)), end="", flush=True)
        if "html" in given:
            from hesscli.report.page import render_page

            _write(given["html"], render_page(self.report.document(result)).encode())

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """List the options that most runs need, then its own, and then the shared ones under headings."""
        records = {
            str(parameter.name): record
            for parameter in self.get_params(ctx)
            if isinstance(parameter, click.Option) and (record := parameter.get_help_record(ctx))
        }
        common = [records.pop(name) for name in COMMANDS[str(self.name)].common.split() if name in records]
        rows: dict[str, list[tuple[str, str]]] = {"Common options": common}
        rows |= {heading: [] for heading in get_args(Heading)}
        for name, record in records.items():
            rows[self.options[name].heading if name in self.options else "General"].append(record)
        for heading in filter(rows.get, rows):
            with formatter.section("More options" if heading == "Options" else heading):
                formatter.write_dl(rows[heading], col_max=formatter.width // 3)


class Check(Command):
    shown = _ShownByCheck

    def run(self, paths: Any, keywords: dict[str, Any]) -> Any:
        return self.function(*paths, **keywords)

    def require_safe_outputs(self, paths: Iterable[Path], given: dict[str, Any]) -> None:
        from hesscli.api.check import models_to_check

        super().require_safe_outputs([] if "self_test" in given else models_to_check(list(paths)), given)

    def show(self, result: Any, given: dict[str, Any]) -> None:
        super().show(result, given)
        if "junit" in given:
            from hesscli.report.junit import render_junit

            _write(given["junit"], render_junit(result))
        unusable = [model for model in result.models if model.cause == "unusable"]
        for model in unusable:
            complain(model.message if model.path in model.message else f"{model.path}: {model.message}")
        if not result.passed:
            click.get_current_context().exit(ExitStatus.UNUSABLE if unusable else ExitStatus.GATE_FAILED)


def command_named(name: str) -> Command:
    return (Check if name == "check" else Command)(name)


def _click_option(option: Option) -> click.Option:
    """Return the flag, which gives None or () if it is absent. `Option.parse` checks its text."""
    flags = flag(option.name)
    settings: dict[str, Any] = {"metavar": option.metavar, "multiple": isinstance(option, Names | Choices)}
    if isinstance(option, Switch):
        if option.annotation is bool:
            flags, settings = flag(option.name, not option.default), {"flag_value": not option.default}
        else:
            flags += f"/{flag(option.name, False)}"
        settings |= {"is_flag": True, "default": None}
    elif isinstance(option, Choice):
        settings["type"] = click.Choice(option.choices)
    elif isinstance(option, Number):
        settings["type"] = _number_or_text
    elif isinstance(option, File):
        settings |= {"type": _PATH, "metavar": option.metavar or "FILE"}
    return click.Option(
        [*filter(None, [option.short]), flags, option.name],
        help=_help(option),
        required=option.default is REQUIRED,
        **settings,
    )


def _number_or_text(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text


def _help(option: Option) -> str:
    default = option.by_default or option.default
    if type(default) in (int, float):
        default = f"{default:g}"
    return f"{option.help}  [default: {default}]" if isinstance(default, str) else option.help


def _write(path: Path, content: bytes) -> None:
    with atomic_output(path) as temporary:
        temporary.write_bytes(content)
