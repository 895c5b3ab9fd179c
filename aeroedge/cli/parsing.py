"""Where our command line differs from Typer's own."""

import inspect
from itertools import pairwise
from pathlib import Path
from typing import Any, get_type_hints

from typer.core import TyperCommand, TyperGroup

from aeroedge.core.errors import InputError
from aeroedge.core.option_names import named_as_flags
from aeroedge.core.redaction import scrubbed, shown


class Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        """A usage error quotes what was typed, which may be a camera's address with its password."""
        try:
            with named_as_flags():
                return super().invoke(ctx)
        except Exception as error:
            if message := getattr(error, "message", None):
                vars(error)["message"] = without_typed_secrets(message, ctx.meta[__name__])
            raise

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.meta[__name__] = list(args)  # for `invoke`
        return super().parse_args(ctx, args)


def without_typed_secrets(message: str, arguments: list[str]) -> str:
    for argument in arguments:
        value = argument.partition("=")[2] if argument.startswith("-") else argument
        message = message.replace(value, shown(value))
    return scrubbed(message)


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Of two files or folders given to one option, Typer would drop the first and say nothing."""
        words = []
        for argument in args:  # --output=x is read as --output x
            words += argument.split("=", 1) if argument.startswith("--") else [argument]
        assert self.callback
        annotations = get_type_hints(inspect.unwrap(self.callback))
        for option in self.params:
            takes_one_path = annotations.get(option.name or "") in (Path, Path | None)
            given = {value for flag, value in pairwise(words) if flag.startswith("-") and flag in option.opts}
            if takes_one_path and len(given) > 1:
                raise InputError(f"{option.opts[0]} is given more than once, and takes one path. Keep one of them.")
        return super().parse_args(ctx, args)
