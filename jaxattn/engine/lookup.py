"""Prompt lookup for a text that grows, without searching all of it in each step."""

_LONGEST_MATCH = 4


class LookupIndex:
    """Gives the drafts that `serving.lookup_drafts` would. Tokens may be appended to the list between calls."""

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens
        self._follower: dict[tuple[int, ...], int] = {}  # for each short run of tokens, the place after its latest use
        self._indexed = 0

    def drafts(self, count: int) -> list[int]:
        tokens, length = self._tokens, len(self._tokens)
        for place in range(self._indexed, length):
            for run in self._runs_before(place):
                self._follower[run] = place
        self._indexed = length
        for run in self._runs_before(length):
            if start := self._follower.get(run):
                # A match near the end means that the text is repeating, so what follows it goes round and round.
                return [tokens[start + i % (length - start)] for i in range(count)]
        return []

    def _runs_before(self, place: int) -> list[tuple[int, ...]]:
        """The longest first."""
        longest = tuple(self._tokens[max(place - _LONGEST_MATCH, 0) : place])
        return [longest[skipped:] for skipped in range(len(longest))]
