import os
import socket
import traceback

import optuna
import pytest
from optuna.storages.journal import JournalFileBackend

from cluster.pool import ClusterError
from cluster.studies import StudyStorage, WorkerStorage
from tests.test_cluster.machines import require


@pytest.fixture(params=["journal", "postgres"])
def location(request, tmp_path):
    if request.param == "journal":
        return tmp_path / "run" / "journal.log"
    url = os.environ.get("EVALTUNE_TEST_POSTGRES")
    require(url, "needs EVALTUNE_TEST_POSTGRES; .ci/postgres prints one")
    return url


def as_another_program_opens(location):
    if isinstance(location, str):
        return location
    return optuna.storages.JournalStorage(JournalFileBackend(str(location)))


def test_a_study_is_shared_and_replaced(location, capfd):
    storage, name = StudyStorage(location), f"wave-{os.getpid()}"
    storage.new_study(name).ask()
    study = storage.new_study(name)
    running, ended = study.ask(), study.ask()
    study.tell(ended, 0.5)
    tallies = {storage.trial_id(trial): {"jobs": 3} for trial in (ended, running)}
    storage.append(WorkerStorage().annotate(storage.url, "worker:far", tallies))
    study.tell(running, 0.25)
    storage.close()

    seen = optuna.load_study(study_name=name, storage=as_another_program_opens(location))
    assert [(t.value, t.user_attrs) for t in seen.trials] == [(0.25, {"worker:far": {"jobs": 3}}), (0.5, {})]
    assert seen.direction == optuna.study.StudyDirection.MINIMIZE
    assert capfd.readouterr().err == ""


def test_what_a_killed_run_left_is_not_in_the_way(tmp_path):
    journal = tmp_path / "journal.log"
    journal.write_text('{"op_code":0,"worker')
    (tmp_path / "journal.log.lock").symlink_to(journal)
    StudyStorage(journal).new_study("wave").ask()
    assert len(optuna.load_study(study_name="wave", storage=as_another_program_opens(journal)).trials) == 1


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://me:hunter2@127.0.0.1:{port}/db",
        "postgres://127.0.0.1:{port}/db?user=me&password=hunter2",
        "postgresql://me:hunter2@127.0.0.1:noport/db",
        "postgresql://me:a?hunter2@127.0.0.1:{port}/db",
        "postgresql://me:a/hunter2@127.0.0.1:{port}/db",
        "postgresql://me:a@hunter2@127.0.0.1:{port}/db",
        "postgresql+missing://me:hunter2@127.0.0.1:{port}/db",
        "not a scheme://me:hunter2@127.0.0.1/db",
    ],
)
def test_errors_keep_the_password(url):
    with socket.socket() as unused, pytest.raises(ClusterError, match="study storage") as caught:
        unused.bind(("127.0.0.1", 0))
        StudyStorage(url.format(port=unused.getsockname()[1])).new_study("wave")
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))
