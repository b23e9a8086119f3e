"""The modules that an export leaves as they are."""

import fnmatch
import re
from collections.abc import Iterable


class Exclusions:
    """The patterns of an `exclude=` argument, which remember whether they have matched."""

    def __init__(self, exclude: str | Iterable[str]) -> None:
        patterns = [exclude] if isinstance(exclude, str) else exclude
        self._regexes = {pattern: _compile(pattern) for pattern in patterns}
        self._unused = set(self._regexes)

    def match(self, module: str) -> bool:
        """Returns whether a pattern matches `module` or a module around it, and notes which."""
        parts = module.split(".")
        enclosing = [".".join(parts[: i + 1]) for i in range(len(parts))]
        matched = {p for p, regex in self._regexes.items() if any(map(regex.fullmatch, enclosing))}
        self._unused -= matched
        return bool(matched)

    def check_all_matched(self) -> None:
        """Refuses a pattern that has matched nothing, which is likely misspelled."""
        if self._unused:
            raise ValueError(
                f"exclude={min(self._unused)!r} matches nothing that would be "
                "quantized; name a layer such as 'model.layers.0', or all its experts: "
                "'model.layers.0.mlp.experts'"
            )


def _compile(pattern: str) -> re.Pattern[str]:
    """Compiles a name or a glob, or the regex that follows "re:"."""
    if not isinstance(pattern, str):
        raise TypeError(f"exclude holds {pattern!r}; pass names, globs or regexes, as strings")
    try:
        return re.compile(pattern[3:] if pattern.startswith("re:") else fnmatch.translate(pattern))
    except re.error as error:
        raise ValueError(f"exclude={pattern!r} is not a valid regex: {error}") from None
