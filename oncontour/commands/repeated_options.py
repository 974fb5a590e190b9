"""Refuses a repeated single-valued option, of which the parser would keep only the last value."""

from collections import Counter
from typing import Any

from typer.core import TyperCommand, TyperOption


class SingleValueCommand(TyperCommand):
    """A command that exits with a usage error if an option that takes one value is given twice."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, occurrences = self.make_parser(ctx).parse_args(args=list(args))
        for option, count in Counter(occurrences).items():
            takes_one_value = isinstance(option, TyperOption) and not (
                option.multiple or option.is_flag or option.count
            )
            if takes_one_value and count > 1:
                ctx.fail(f"{option.opts[0]} takes one value, and was given {count} times.")
        return super().parse_args(ctx, args)
