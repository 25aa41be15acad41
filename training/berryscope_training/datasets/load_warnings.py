"""Warnings from reading a dataset, aggregated to one line per kind with a count and an example."""

import re
from collections import Counter
from collections.abc import Iterable


class LoadWarnings:
    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._examples: dict[str, object] = {}

    def add(self, template: str, example: object, count: int = 1) -> None:
        """`template` has singular and plural forms in braces, such as `{image has|images have} no labels`."""
        if count:
            self._counts[template] += count
            self._examples.setdefault(template, example)

    def add_all(self, template: str, examples: Iterable[object]) -> None:
        for example in examples:
            self.add(template, example)

    def format_lines(self) -> list[str]:
        return [_format_line(template, count, self._examples[template]) for template, count in self._counts.items()]


def _format_line(template: str, count: int, example: object) -> str:
    text = re.sub(r"\{(.*?)\|(.*?)\}", lambda forms: forms[1 if count == 1 else 2], template)
    return f"{count} {text}{':' if count == 1 else ', such as'} {example}"
