"""The options of a rule, a model or a data set, which its signature declares.

An option's annotation says what it may hold. That is checked wherever the value comes from. Python
does not enforce a bare type, and people write one loosely, so a user's has to state a constraint.
"""

import contextlib
import functools
import inspect
import json
import types
import typing
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field, PydanticUserError, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from fa_runner.errors import SetupError, suggestion

Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
NotNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Whole = Annotated[int, Field(ge=0, le=2**62)]
Count = Annotated[int, Field(ge=1, le=2**62)]
Text = Annotated[str, Field(min_length=1)]
Widths = Annotated[Sequence[Count], Field(examples=["[500,500]"])]
Name = str | int  # of a layer or a column
ImageSize = Annotated[int, Field(ge=1, le=4096)]
Depth = Annotated[int, Field(ge=1, le=2000)]

Schema = dict[str, Any]
_CALLS: ContextVar[list[tuple[Any, dict[str, Any]]] | None] = ContextVar("calls", default=None)


class Incidental:
    """In `Annotated[bool, Incidental]`, it says that an option cannot change a result."""


class Fingerprinted:
    """Says that an option counts only through the fingerprint of the data that it reads."""


@dataclass(frozen=True, eq=False)
class Option:
    annotation: Any
    default: Any  # `inspect.Parameter.empty` if it has to be given
    is_checked: bool

    @property
    def is_incidental(self) -> bool:
        return Incidental in getattr(self.annotation, "__metadata__", ())

    @property
    def is_fingerprinted(self) -> bool:
        return Fingerprinted in getattr(self.annotation, "__metadata__", ())

    @functools.cached_property
    def _adapter(self) -> TypeAdapter[Any] | None:
        """None for a type that no config can hold, such as a module."""
        with contextlib.suppress(PydanticUserError, TypeError):
            adapter: TypeAdapter[Any] = TypeAdapter(self.annotation)
            if adapter.pydantic_complete:
                return adapter
        return None

    def check(self, key: str, value: Any) -> None:
        """`key` names it in the message. Objects, such as functions, are let through."""
        if value is self.default or not self.is_checked:
            return
        try:
            text = json.dumps(value, default=lambda number: number.tolist())  # NumPy's or torch's
        except (AttributeError, TypeError, ValueError):
            return
        if '"_target_"' in text or self._adapter is None:
            return
        try:
            self._adapter.validate_json(text, strict=True)
        except ValidationError:
            with contextlib.suppress(PydanticUserError):  # some of its types have no schema
                raise refusal(key, self._adapter.json_schema(), value) from None


def declared(target: Callable[..., Any]) -> dict[str, Option]:
    """A class also has the options of its ancestors, for as long as it passes `**options` on.

    A function that passes them on names their owner in its attribute `more_options`.
    """
    owners = [target, *filter(None, [getattr(target, "more_options", None)])]
    if isinstance(target, type):
        owners = [it.__init__ for it in target.__mro__[:-1] if "__init__" in vars(it)]  # type: ignore[misc]
    options: dict[str, Option] = {}
    for owner in owners:
        read = _signature_of if isinstance(owner, Hashable) else _signature_of.__wrapped__
        own, passes_on = read(owner, is_method=isinstance(target, type))
        options |= {name: option for name, option in own.items() if name not in options}
        if not passes_on:
            break
    return options


@functools.lru_cache(maxsize=256)
def _signature_of(owner: Any, is_method: bool) -> tuple[dict[str, Option], bool]:
    """Its named parameters, and whether it takes further keywords."""
    options = {}
    takes_more = False
    is_ours = str(getattr(owner, "__module__", "")).startswith("fa_runner.")
    parameters = list(inspect.signature(owner).parameters.values())
    for parameter in parameters[1:] if is_method else parameters:
        if parameter.kind is parameter.VAR_KEYWORD:
            takes_more = True
        elif parameter.kind is not parameter.VAR_POSITIONAL:
            annotation = _annotation(owner, parameter)
            is_checked = is_ours or _has_constraint(annotation)
            options[parameter.name] = Option(annotation, parameter.default, is_checked)
    return options, takes_more


def _has_constraint(annotation: Any) -> bool:
    if typing.get_origin(annotation) is Literal:
        return True
    if any(isinstance(it, FieldInfo) for it in getattr(annotation, "__metadata__", ())):
        return True
    return any(map(_has_constraint, typing.get_args(annotation)))


def _annotation(owner: Callable[..., Any], parameter: inspect.Parameter) -> Any:
    if not isinstance(parameter.annotation, str):
        return Any if parameter.annotation is parameter.empty else parameter.annotation
    # One at a time, since another may name what is imported only under TYPE_CHECKING.
    alone = types.SimpleNamespace(__annotations__={"option": parameter.annotation})
    names = getattr(inspect.unwrap(owner), "__globals__", {})
    try:
        return typing.get_type_hints(alone, names, include_extras=True)["option"]
    except (NameError, AttributeError, TypeError, SyntaxError):
        return Any


def check_options(target: Callable[..., Any], values: Mapping[str, Any], prefix: str = "") -> None:
    """Those that it does not declare are left to the call."""
    options = declared(target)
    for name, value in values.items():
        if name in options:
            options[name].check(f"{prefix}{name}", value)


def checking_options(function: Callable[..., None]) -> Callable[..., None]:
    @recording_options
    @functools.wraps(function)
    def checked(*arguments: Any, **options: Any) -> None:
        check_options(function, options)
        function(*arguments, **options)

    return checked


def recording_options(function: Callable[..., None]) -> Callable[..., None]:
    """For `set_by_subclass`."""

    @functools.wraps(function)
    def recorded(*arguments: Any, **options: Any) -> None:
        if (calls := _CALLS.get()) is not None:
            calls.append((function, options))
        function(*arguments, **options)

    return recorded


def set_by_subclass(kind: type) -> dict[str, Any]:
    """The options that a class gives its ancestors unasked, as with `options.setdefault`.

    No signature shows them, so it is built once. Each `__init__` has to be `recording_options`.
    """
    calls: list[tuple[Any, dict[str, Any]]] = []
    token = _CALLS.set(calls)
    with contextlib.suppress(Exception):  # it may need an option
        kind()
    _CALLS.reset(token)
    given: dict[str, Any] = {}
    named: set[str] = set()
    for function, options in calls:
        own = declared(function).keys() - named
        given |= {name: value for name, value in options.items() if name in own}
        named |= own
    return given


def refusal(key: str, schema: Schema, value: Any) -> SetupError:
    kinds = schema.get("anyOf", [schema])
    choices = [it for kind in kinds for it in kind.get("enum", ()) if isinstance(it, str)]
    hint = suggestion(value, choices) if choices else ""
    hint = f" {hint}" if hint.startswith("Did") else ""
    return SetupError(f"{key} must be {_in_words(schema)}, not {value!r}.{hint}")


def _in_words(schema: Schema, example: str = "") -> str:
    example = f" such as {schema['examples'][0]}" if "examples" in schema else example
    if "properties" in schema:
        return f"a mapping with the keys {', '.join(schema['properties'])}"
    if "description" in schema:
        return schema["description"]
    if "anyOf" in schema:
        return ", or ".join(_in_words(option, example) for option in schema["anyOf"])
    if "const" in schema:
        return str(schema["const"])
    if "enum" in schema:
        return f"one of {', '.join(map(str, schema['enum']))}"
    if schema.get("type") == "array":
        each = f", each {_in_words(schema['items'])}" if schema.get("items") else ""
        return f"a list{example}{each}"
    nouns = {"integer": "a whole number", "number": "a number", "object": f"a mapping{example}"}
    nouns |= {"boolean": "true or false", "string": "text", "null": "null"}
    return nouns.get(schema.get("type", ""), "anything") + _bounds(schema)


def _bounds(schema: Schema) -> str:
    least = schema.get("minimum")
    above = schema.get("exclusiveMinimum")
    most = schema.get("maximum")
    below = schema.get("exclusiveMaximum")
    if above is not None:
        if below is not None:
            return f" between {above:g} and {below:g}"
        return f" above {above:g}" if most is None else f" above {above:g} and up to {most:g}"
    if below is not None:
        return f" from {least} to below {below}"
    if most is not None and most < 2**62:
        return f" from {least} to {most}"
    return "" if least is None else f" of {least} or more"
