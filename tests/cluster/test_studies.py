import asyncio
import os
import socket
import traceback

import optuna
import pytest
from optuna.storages.journal import JournalFileBackend
from optuna.trial import TrialState, create_trial

from evaltune_cluster.errors import ClusterError
from evaltune_cluster.studies import StudyStorage
from tests.cluster.machines import require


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


def running(x):
    distributions = {"x": optuna.distributions.FloatDistribution(0, 1)}
    return create_trial(state=TrialState.RUNNING, params={"x": x}, distributions=distributions)


def test_a_study_is_shared_and_replaced(location):
    driver, name = StudyStorage(location), f"wave-{os.getpid()}"
    worker = StudyStorage(driver.url or driver.sync_journal)

    async def main():
        await driver.add_trial(await driver.new_study(name, "loss"), running(0.9))
        trial = await driver.add_trial(await driver.new_study(name, "loss"), running(0.3))
        assert await worker.params(trial) == {"x": 0.3}
        await worker.update(trial, {"worker:far": {"jobs": 3}}, step=(12, 0.5))
        for _ in range(2):
            await driver.update(trial, {}, end=(TrialState.PRUNED, 0.5))

    asyncio.run(main())
    driver.close(), worker.close()
    seen = optuna.load_study(study_name=name, storage=as_another_program_opens(location))
    [trial] = seen.trials
    assert (trial.state, trial.value, trial.intermediate_values) == (TrialState.PRUNED, 0.5, {12: 0.5})
    assert (trial.user_attrs, seen.metric_names) == ({"worker:far": {"jobs": 3}}, ["loss"])


def test_what_a_killed_run_left_is_not_in_the_way(tmp_path):
    journal = tmp_path / "journal.log"
    journal.write_text('{"op_code":0,"worker')
    (tmp_path / "journal.log.lock").symlink_to(journal)
    asyncio.run(StudyStorage(journal).new_study("wave", "loss"))
    assert optuna.get_all_study_names(as_another_program_opens(journal)) == ["wave"]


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
        asyncio.run(StudyStorage(url.format(port=unused.getsockname()[1])).new_study("wave", "loss"))
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))
