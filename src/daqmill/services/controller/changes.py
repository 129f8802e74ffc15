"""The controller's part in changing parameters during a run."""

import logging
import time
from collections import deque
from collections.abc import Callable
from functools import partial

from daqmill.components.model.changes import Change, changes_text, read_changes
from daqmill.components.planning.changes import check_changes
from daqmill.engine.service import Command, Outbox, ignore
from daqmill.errors import ConfigError, RunError, explain
from daqmill.runs.ledger import Ledger, RunRecord
from daqmill.services.context import ServiceContext
from daqmill.services.run_options import apply_run_options

log = logging.getLogger(__name__)

# A write to the ledger, and what is to follow it. No slice is cut in between.
LedgerWrite = tuple[Callable[[], None], Callable[[], None]]


class ParameterChanges:
    """The changes of one run. Each request is checked, given a key, recorded, and then answered."""

    def __init__(
        self, context: ServiceContext, ledger: Ledger, entry: RunRecord, outbox: Outbox
    ) -> None:
        self._context, self._ledger, self._run, self._outbox = context, ledger, entry.number, outbox
        self._made = read_changes(entry.changes)  # by run control, in this run
        self._requests: deque[Command] = deque()
        self._busy = self._checked = False  # both are about the first request
        self.text = changes_text([*context.plan.changes, *self._made])  # for the slices

    def request(self, command: Command) -> None:
        self._requests.append(command)
        self._check_next()

    @property
    def made(self) -> list[Change]:
        """The changes that run control has made in this run."""
        return [*self._made]

    @property
    def is_ready(self) -> bool:
        """Whether a change has been checked, and waits for its key."""
        return self._checked

    def next_write(self, free_key: int) -> LedgerWrite:
        """Record the change that is ready. No slice depends on the keys from `free_key`."""
        self._checked, command = False, self._requests.popleft()
        key = max([free_key, *(change.key for change in self._made[-1:])])
        change = Change(key, tuple(command.terms.settings), time.time())
        text = changes_text([*self._made, change])

        def write() -> None:
            try:
                self._ledger.record_changes(self._run, text)
            except RunError as error:
                command.answer(None, error)
                raise

        def written() -> None:
            self._made.append(change)
            self.text = changes_text([*self._context.plan.changes, *self._made])
            log.info("from key %d on: %r", key, list(change.settings))
            self._outbox.work("answer", partial(command.answer, key, None), ignore)
            self._busy = False
            self._check_next()

        return write, written

    def refuse_waiting(self) -> None:
        """No further slice will be cut, so a change would apply to no event."""
        self._checked = False
        while self._requests:
            self._refuse(RunError("cannot change: the run is ending"))

    def _check_next(self) -> None:
        if self._requests and not self._busy:
            self._busy = True
            check = partial(self._refusal_of, self._requests[0], [*self._made])
            self._outbox.work("check", check, self._on_checked)

    def _refusal_of(self, command: Command, made: list[Change]) -> Exception | None:
        plan, settings = self._context.plan, tuple(command.terms.settings)
        key = made[-1].key if made else 0
        try:
            check_changes(plan.graph, [*plan.changes, *made, Change(key, settings)])
            apply_run_options(plan.given, command.terms)
        except Exception as error:
            return error if isinstance(error, ConfigError) else RunError(explain(error))
        return None

    def _on_checked(self, refusal: Exception | None) -> None:
        if self._requests and refusal is None:
            self._checked = True
        elif self._requests and refusal is not None:
            self._refuse(refusal)
            self._busy = False
            self._check_next()

    def _refuse(self, refusal: Exception) -> None:
        self._outbox.work("answer", partial(self._requests.popleft().answer, None, refusal), ignore)
