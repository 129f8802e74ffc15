"""The addresses of a process's services on the broker. Each belongs to one process at a time."""

import secrets
import time
from collections.abc import Sequence

from daqmill.engine.amqp import NameTaken
from daqmill.engine.amqp_session import BrokerSession
from daqmill.errors import RunError

# A process that has an address is asked this often whether it is alive.
_QUESTION_SECONDS = 0.25
# After so many questions without an answer, which take 3 s, it has vanished.
# One that has only lost its node of the broker is back by then.
_MOST_QUESTIONS = 12
# A process that answers may be a predecessor that finishes its work, and gets this long for that.
_HANDOVER_SECONDS = 40


class Addresses:
    """The names at which a process receives. It takes them over only from one that is silent."""

    grace_seconds = 0

    def __init__(self, names: Sequence[str], broadcast_key: str | None = None) -> None:
        self.owner, self._broadcast_key = secrets.token_hex(8), broadcast_key
        self._names = self.echoed = names
        self._refused_since: float | None = None  # when another process first answered

    @property
    def are_refused(self) -> bool:
        """Whether another process has answered at one of the names since they were last taken."""
        return self._refused_since is not None

    async def take(self, session: BrokerSession) -> None:
        silent_owner = False
        for name in self._names:
            while not await session.take(name):
                # The addresses of one process fall silent together, so only the first is awaited.
                if not await self._outwait(session, name, 1 if silent_owner else _MOST_QUESTIONS):
                    break
                silent_owner = True
                await session.delete([name])
            await session.forward(name, to=name)
        if self._broadcast_key:
            await session.forward(self._broadcast_key, to=self._names[0])
        self._refused_since = None

    async def release(self, session: BrokerSession) -> None:
        """The broker deletes the addresses with the session's queue."""

    async def _outwait(self, session: BrokerSession, name: str, questions: int) -> bool:
        """Return True if the owner of `name` is silent, or False if the name has been taken here.

        Silence counts only while the session's own echoes show that the broker passes messages on.
        """
        while questions:
            await session.ask(name)
            session.send_echo(session.name)
            await session.pause(_QUESTION_SECONDS)
            if await session.take(name):
                return False
            if name in session.answers or self._refused_since is not None:
                raise self._refusal(name)
            questions -= not session.unanswered_echoes
            if session.unanswered_echoes > _MOST_QUESTIONS:
                raise NameTaken(f"it cannot tell whether another process serves {name}")
        return True

    def _refusal(self, name: str) -> Exception:
        now, reason = time.monotonic(), f"another process serves {name}"
        self._refused_since = self._refused_since or now
        if now > self._refused_since + _HANDOVER_SECONDS:
            return RunError(f"{reason}; give each builder its own `partition`")
        return NameTaken(reason)


class StandbyAddresses:
    """A process's names on a standby route. They belong to whoever has its main addresses."""

    grace_seconds = 0

    def __init__(
        self, owner: str, names: Sequence[str], broadcast_key: str | None, suffix: str
    ) -> None:
        self.owner, self._main_names = owner, names
        self.echoed: Sequence[str] = [name + suffix for name in names]
        self._broadcast_key = broadcast_key and broadcast_key + suffix

    async def take(self, session: BrokerSession) -> None:
        for name in self._main_names:
            if not await session.declare(name):
                raise NameTaken(f"another process serves {name}")
        for name in self.echoed:
            while not await session.take(name):
                await session.delete([name])
            await session.forward(name, to=name)
        if self._broadcast_key:
            await session.forward(self._broadcast_key, to=self.echoed[0])

    async def release(self, session: BrokerSession) -> None:
        """The broker deletes the addresses with the session's queue."""
