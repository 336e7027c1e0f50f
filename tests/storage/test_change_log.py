"""Whatever happens to the writers, a reader finds every change that was confirmed."""

from uuid import uuid4

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evaltune.errors import InputError
from evaltune.storage import change_log
from evaltune.storage.change_log import ChangeLog, TakenOverError
from evaltune.storage.file_store import FileStore, StorageError


class Unreliable(FileStore):
    """Its next `create` can fail before or after it has taken effect, and it can ignore the condition."""

    fault, ignores_condition = None, False

    def create(self, name, content):
        fault, self.fault = self.fault, None
        if fault == "before":
            raise StorageError(fault)
        if self.ignores_condition:
            self.write(name, content)
        created = self.ignores_condition or super().create(name, content)
        if fault:
            raise StorageError(fault)
        return created


def claimed(store):
    log = ChangeLog(store, "run")
    log.read(settled=True)
    log.claim()
    return log


def change(number):
    return ["ledger.sqlite", ["decide", [f"é{number}", b'{"blob": "\xc3\xa9"}']]]


@settings(max_examples=40)
@given(
    st.lists(st.sampled_from(["write"] * 4 + ["before", "after", "takeover", "checkpoint", "handover"]), max_size=30),
    st.booleans(),
)
def test_confirmed_changes_are_read_in_order_and_earlier_writers_are_shut_out(steps, ignores_condition):
    store = Unreliable(f"memory://{uuid4().hex}")
    store.ignores_condition = ignores_condition
    log, earlier, confirmed = claimed(store), [], []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(change_log, "_ENTRIES_TO_MERGE", 3)
        for number, step in enumerate(steps):
            if step == "takeover":
                earlier.append(log)
                log = claimed(store)
            elif step == "handover":
                log.checkpoint(release=True)
                confirmed.clear()
                log = claimed(store)
            elif step == "checkpoint":
                log.checkpoint(release=False)
                confirmed.clear()
            else:
                if step != "write":
                    store.fault = step
                    with pytest.raises(StorageError):
                        log.append([change(number)])
                log.append([change(number)])
                confirmed.append(change(number))
    for shut_out in earlier:
        with pytest.raises(TakenOverError):
            shut_out.append([change(-1)])
    assert ChangeLog(store, "run").read(settled=True) == confirmed


def test_of_two_jobs_that_start_together_one_gets_the_folder(tmp_path):
    store = FileStore(f"file://{tmp_path}")
    first, second = ChangeLog(store, "run"), ChangeLog(store, "run")
    first.claim()
    with pytest.raises(TakenOverError):
        second.claim()


def test_jobs_that_close_the_log_do_not_make_it_grow_and_a_late_claim_still_fails(tmp_path):
    store = FileStore(f"file://{tmp_path}")
    claimed(store).checkpoint(release=True)
    (late := ChangeLog(store, "run")).read(settled=True)
    for _ in range(5):
        claimed(store).checkpoint(release=True)
    assert len(store.names("run/.log")) == 2
    with pytest.raises(TakenOverError):
        late.claim()


def test_only_a_writers_last_entry_may_be_torn(tmp_path):
    store = FileStore(f"file://{tmp_path}")
    log = claimed(store)
    for number in range(3):
        log.append([change(number)])
    _, middle, _, last = sorted((tmp_path / "run/.log").iterdir())
    last.write_bytes(last.read_bytes()[:20])
    claimed(store)
    assert ChangeLog(store, "run").read(settled=True) == [change(0), change(1)]
    middle.write_bytes(b"")
    with pytest.raises(InputError, match="damaged"):
        ChangeLog(store, "run").read(settled=True)
