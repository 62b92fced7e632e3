"""Matching of stop strings in text that is still growing."""

from bisect import bisect_left


class StopStrings:
    """A request's stop strings. The `Detokenizer` asks this where to cut or hold back text."""

    def __init__(self, strings: tuple[str, ...]) -> None:
        self._strings = tuple(sorted(set(strings) - {""}))

    def __bool__(self) -> bool:
        return bool(self._strings)

    def __contains__(self, text: str) -> bool:
        return text in self._strings

    def find(self, text: str, checked: int) -> tuple[int, str] | None:
        """The start of the first stop to be complete after `checked` characters, and that stop."""
        for end in range(checked + 1, len(text) + 1):
            if text.endswith(self._strings, 0, end):
                stop = max((each for each in self._strings if text.endswith(each, 0, end)), key=len)
                return end - len(stop), stop
        return None

    def safe_length(self, text: str) -> int:
        """The length of the part that no continuation can turn into a stop."""
        for start in range(len(text)):
            tail = text[start:]
            index = bisect_left(self._strings, tail)
            if index < len(self._strings) and self._strings[index].startswith(tail):
                return start
        return len(text)
