"""The rule by which a process that has died is started again."""

# The least time between two starts of one process, so that one that cannot start takes little CPU.
RESTART_INTERVAL_SECONDS = 0.5
# A bad event costs two deaths before it is set aside. Ten times that is no longer bad luck.
MAX_DEATHS_WITHOUT_COMMIT = 20


class DeathCount:
    """How often one process has died since the last commit."""

    def __init__(self, title: str) -> None:
        self._title, self._deaths = title, 0
        self._commit: object = None

    def add(self, commit: object, cause: str) -> str:
        """Count a death. Returns why the process is not to be started again, or else "".

        `commit` is any value that changes with each commit.
        """
        self._deaths = self._deaths + 1 if commit == self._commit else 1
        self._commit = commit
        if self._deaths < MAX_DEATHS_WITHOUT_COMMIT:
            return ""
        return f"`{self._title}` died {self._deaths} times without a commit ({cause})"
