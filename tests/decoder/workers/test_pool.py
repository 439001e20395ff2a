"""Real workers, with jobs that do nothing but take time or memory, or die."""

import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from harness import ROOT
from harness.servers import wait_for
from tests.decoder.workers import loads
from weir_decoder.workers.jobs import Limit, OverLimit
from weir_decoder.workers.pool import PooledJobs, WorkerPool
from weir_protocol.errors import Abandoned, WeirError
from weir_protocol.keys import Key

AMPLE = Limit("the job", "run", 60, "max_s", 64, "field")
OURS = loads.Resident("ours")


@pytest.fixture(scope="module")
def pool():
    """Two quick lanes and two slow ones."""
    pool = WorkerPool(64, cores=1)
    pool.start([OURS], loads.residents, ())
    yield pool
    pool.close()


@pytest.fixture
def request_of(pool):
    made = []

    def make(key=""):
        made.append(PooledJobs(pool, Key(name=key), lambda: None))
        return made[-1]

    yield make
    for jobs in made:
        jobs.end()


def start(jobs, job, *args):
    return jobs.submit(jobs.run, job, *args, limit=AMPLE)


def marked(mark):
    return [*map(int, Path(mark).read_text().split())] if Path(mark).exists() else []


def running(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def test_a_job_runs_in_another_process_which_is_used_again(request_of):
    first, second = (request_of().run(os.getpid, limit=AMPLE) for _ in range(2))
    assert first == second != os.getpid()


def test_a_jobs_own_error_comes_back_whole(request_of):
    with pytest.raises(WeirError) as refusal:
        request_of().run(loads.refuse, limit=AMPLE)
    assert refusal.value.written() == "[too_large field] no"


def test_a_bug_is_a_server_error_whose_text_stays_out_of_the_log(request_of, caplog):
    with pytest.raises(WeirError, match=r"could not be prepared: KeyError$") as failure:
        request_of().run(loads.quote_a_prompt, limit=AMPLE)
    assert failure.value.code == "server_error"
    assert ("quote_a_prompt" in caplog.text, "SECRET" in caplog.text) == (True, False)


@pytest.mark.parametrize(
    ("job", "args", "error"),
    [
        (loads.stuck_in_c, (), "[invalid_request field] the job takes over 0.05 s to run (max_s)"),
        (
            loads.allocate,
            (100,),
            "[invalid_request field] the job takes too much memory to run (max_prepare_mb)",
        ),
        (loads.die, (signal.SIGSEGV,), "[invalid_request field] the job is too deep or too large to run"),
        (loads.die, (signal.SIGKILL,), "[server_error] the request's worker ended with status -9"),
    ],
)
def test_a_job_past_a_limit_or_with_a_dead_worker_fails_alone(request_of, tmp_path, job, args, error):
    other = start(request_of(), loads.spin, tmp_path / "mark", tmp_path / "go")
    wait_for(lambda: marked(tmp_path / "mark"))
    with pytest.raises(WeirError) as failure:
        request_of().run(job, *args, limit=AMPLE._replace(seconds=0.05))
    assert failure.value.written().startswith(error)
    (tmp_path / "go").touch()
    other.result(60)
    assert len(marked(tmp_path / "mark")) == 1
    assert request_of().run(loads.allocate, 40, limit=AMPLE) == 40


def test_a_job_stops_when_its_client_leaves(request_of, tmp_path):
    future = start(jobs := request_of(), loads.spin, mark := tmp_path / "mark")
    wait_for(lambda: marked(mark))
    jobs.end()
    assert isinstance(future.exception(60), Abandoned)
    wait_for(lambda: not psutil.pid_exists(marked(mark)[0]))


def test_a_slow_job_gets_a_low_priority_and_the_next_one_does_not(request_of, tmp_path):
    future = start(request_of(), loads.spin, mark := tmp_path / "mark", tmp_path / "go")
    wait_for(lambda: marked(mark) and psutil.Process(marked(mark)[0]).nice() > os.nice(0))
    (tmp_path / "go").touch()
    assert future.result(60) > request_of().run(os.nice, 0, limit=AMPLE) == os.nice(0)


def test_a_quick_job_passes_any_number_of_slow_ones_which_all_finish(request_of, tmp_path):
    mark, go = tmp_path / "mark", tmp_path / "go"
    slow = [start(request_of(), loads.spin, mark, go) for _ in range(40)]
    wait_for(lambda: len(marked(mark)) >= 5)
    before = len(marked(mark))
    request_of().run(os.getpid, limit=AMPLE)
    assert len(marked(mark)) - before < 10
    assert not any(each.done() for each in slow)
    go.touch()
    assert [each.exception(60) for each in slow] == [None] * 40


def test_a_key_takes_a_slow_lane_from_one_that_has_them_all(request_of, pool, tmp_path):
    theirs, mine = tmp_path / "theirs", tmp_path / "mine"
    endless = [start(request_of("greedy"), loads.spin, theirs) for _ in range(3)]
    wait_for(lambda: len(marked(theirs)) == 3 and sum(map(running, marked(theirs))) == 2)
    future = start(request_of("other"), loads.spin, mine, tmp_path / "go")
    # It has proved slow and was killed, and runs again.
    wait_for(lambda: len(marked(mine)) == 2)
    (tmp_path / "go").touch()
    future.result(60)
    assert not any(each.done() for each in endless)


def test_the_pool_goes_on_when_its_idle_workers_or_its_fork_server_are_killed(request_of):
    for victim in os.getpid, os.getppid:
        worker, pid = (request_of().run(job, limit=AMPLE) for job in (os.getpid, victim))
        family = psutil.Process(pid).children()
        os.kill(pid, signal.SIGKILL)
        wait_for(lambda pids=(pid, *(each.pid for each in family)): not any(map(running, pids)))
        assert request_of().run(os.getpid, limit=AMPLE) != worker


def test_a_busy_worker_does_not_outlive_a_killed_decoder(tmp_path):
    program = f"""
from tests.decoder.workers import loads
from weir_decoder.workers.jobs import Limit
from weir_decoder.workers.pool import *
(pool := WorkerPool(64)).start([], loads.residents, ())
jobs = PooledJobs(pool, Key(), lambda: None)
jobs.run(loads.spin, {str(tmp_path / "mark")!r}, limit=Limit("", "", 600, "", 64))
"""
    with subprocess.Popen(
        [sys.executable, "-c", program], env=os.environ | {"PYTHONPATH": str(ROOT)}
    ) as decoder:
        try:
            wait_for(lambda: marked(tmp_path / "mark"), seconds=40)
            family = [each.pid for each in psutil.Process(decoder.pid).children(recursive=True)]
        finally:
            decoder.kill()
    assert len(family) >= 2
    wait_for(lambda: not any(map(running, family)))


def test_a_gate_holds_back_only_its_own_key(request_of):
    entered = threading.Event()

    def enter(jobs):
        with jobs.gate("tower", 1):
            entered.set()

    with request_of("a").gate("tower", 1):
        waiting = (same := request_of("a")).submit(enter, same)
        assert not entered.wait(0.1)
        with request_of("b").gate("tower", 1):
            pass
    waiting.result(60)


def test_requests_share_a_host_which_keeps_its_state_and_ends_after_the_last(request_of, pool):
    first, second = request_of(), request_of()
    host = first.host("shared", OURS.rename, "set up", limit=AMPLE)
    assert second.host("shared", OURS.rename, "again", limit=AMPLE) is host
    assert (host.run(OURS.rename, "", limit=AMPLE), OURS.name) == ("set up", "ours")
    pid = host.run(os.getpid, limit=AMPLE)
    for jobs, stays in (first, True), (second, False):
        jobs.end()
        pool.hosts.trim(float("inf"))
        assert host.worker.alive is stays
    wait_for(lambda: not running(pid))


@pytest.mark.parametrize("job", [loads.stuck_in_c, loads.sleep])
def test_a_host_that_is_stuck_is_killed_and_the_next_request_gets_a_new_one(request_of, job):
    host = request_of().host(job, os.getpid, limit=AMPLE)
    for each in job, os.getpid:
        with pytest.raises(OverLimit):
            host.run(each, limit=AMPLE._replace(seconds=0.02))
    assert request_of().host(job, os.getpid, limit=AMPLE).run(os.getpid, limit=AMPLE)


def test_no_key_can_take_all_the_hosts(request_of, pool, monkeypatch):
    pool.hosts.trim(float("inf"))
    monkeypatch.setattr(pool.hosts, "most", 4)
    (first := request_of("a")).host(1, os.getpid, limit=AMPLE)
    request_of("a").host(2, os.getpid, limit=AMPLE)
    with pytest.raises(WeirError, match="too many") as refusal:
        request_of("a").host(3, os.getpid, limit=AMPLE)
    assert refusal.value.code == "overloaded"
    request_of("b").host(4, os.getpid, limit=AMPLE)
    first.end()
    request_of("c").host(5, os.getpid, limit=AMPLE)
