"""A run needs each token before the next mask, so a grammar gets ahead of its request's reply."""

from typing import Any


class Ahead:
    """Shows SGLang the grammar as it stood after the tokens that the reply has so far."""

    def __init__(self, grammar: Any) -> None:
        self.grammar, self.finished = grammar, grammar.finished
        self._lead, self._stuck = 0, False

    def run_ahead(self, token: int) -> None:
        if self._stuck or self.grammar.is_terminated():
            return
        try:
            self.grammar.accept_token(token)
            self._lead += 1
        except ValueError:
            self._stuck = True  # it is raised again when the reply gets this far

    def accept_token(self, token: int) -> None:
        if self._lead:
            self._lead -= 1
        else:
            self.grammar.accept_token(token)

    def is_terminated(self) -> bool:
        return not self._lead and self.grammar.is_terminated()
