"""Plugins are pydantic models, whose fields are their options."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Self, TypeVar, cast

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from patchlens.contracts import sources
from patchlens.errors import PatchlensError, unknown

T = TypeVar("T")


def option(default: T, help: str, **limits: Any) -> T:
    """An option with its line of help. `limits` are pydantic's, such as `ge=1`."""
    return cast(T, Field(default, description=help, **limits))


def required(help: str) -> Any:
    """An option without a default, or a column of a row, with its line of help."""
    return Field(description=help)


def split_commas(value: object) -> object:
    if isinstance(value, str):
        text = value.strip()
        is_bracketed = text.startswith("[") and text.endswith("]")  # `subject[-1]` keeps its bracket.
        return [part.strip() for part in (text[1:-1] if is_bracketed else text).split(",") if part.strip()]
    return [value] if isinstance(value, int | float) else value


# A list that can be typed as `1,2,3`.
Listed = Annotated[tuple[T, ...], BeforeValidator(split_commas)]


@dataclass(frozen=True)
class Resolved:
    """Marks an option that the host resolves before validation: `resolve(value, lab)` gives a plain value."""

    resolve: Callable[[Any, Any], Any]


class Plugin(BaseModel):
    """The base of methods, tasks, model sources, trainers and studies. The docstring is the help text."""

    model_config = ConfigDict(
        extra="forbid",
        arbitrary_types_allowed=True,
        protected_namespaces=(),
        defer_build=True,
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
        validate_default=True,
    )
    name: ClassVar[str]

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        super().__pydantic_init_subclass__(**kwargs)
        if "name" not in vars(cls):
            cls.name = words(cls.__name__, "-")
        sources.remember(cls.__module__)

    def unused_options(self) -> Mapping[str, str]:
        """The options that the others leave without effect, each with what it needs. Setting one is refused."""
        return {}

    @model_validator(mode="after")
    def _refuse_unused_options(self) -> Self:
        for name, needs in self.unused_options().items():
            if getattr(self, name) != type(self).model_fields[name].default:
                raise ValueError(f"the option {name} would have no effect, since it needs {needs}")
        return self

    @classmethod
    def configure(cls, options: Mapping[str, Any]) -> Self:
        """Validate options as a user gave them."""
        for key in options:
            if key not in cls.model_fields:
                raise unknown(f"{cls.name} option", key, cls.model_fields)
        try:
            return cls(**options)
        except ValidationError as error:
            raise PatchlensError(f"Bad options for {cls.name}: {explain(error)}") from None


def explain(error: ValidationError) -> str:
    problems = []
    for problem in error.errors():
        where = ".".join(str(part) for part in problem["loc"])
        given = f" (got {problem['input']!r:.80})" if where and problem["type"] != "missing" else ""
        problems.append(f"{where}{': ' if where else ''}{problem['msg'].removeprefix('Value error, ')}{given}")
    return "; ".join(problems)


def words(camel_case: str, separator: str) -> str:
    """`HeadDrop` as `head_drop` or `head-drop`."""
    return "".join(separator + c.lower() if c.isupper() else c for c in camel_case).lstrip(separator + "_")


def summary(thing: object) -> str:
    """The first paragraph of a docstring, on one line."""
    return " ".join(inspect.cleandoc(thing.__doc__ or "").split("\n\n")[0].split())
