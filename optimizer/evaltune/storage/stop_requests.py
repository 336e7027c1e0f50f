"""A request to stop is a file in the folder, so it reaches a process on any machine."""

from contextlib import suppress

from evaltune.storage.file_store import FileStore, StorageError

STOP = ".stop"


class StopRequests:
    """Those to one process. A process that resumes later is another, and does not see them."""

    def __init__(self, store: FileStore, folder: str, process: str) -> None:
        self._store, self._folder, self._prefix = store, f"{folder}/{STOP}", f"{process}."

    def send(self, run_id: str, sender: str) -> None:
        self._store.write(f"{self._folder}/{self._prefix}{run_id}", sender.encode())

    def received(self) -> dict[str, str]:
        """The senders, by the id of the run or sweep that is to stop."""
        with suppress(StorageError):
            return {
                name.removeprefix(self._prefix): (self._store.read(f"{self._folder}/{name}") or b"").decode(
                    errors="replace"
                )
                for name in self._store.names(self._folder)
                if name.startswith(self._prefix)
            }
        return {}

    def clear(self) -> None:
        with suppress(StorageError):
            if self._store.names(self._folder):
                self._store.remove([self._folder], recursive=True)
