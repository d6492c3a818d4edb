"""The one background task. Ctrl-C, forks and exit are tested through runs, studies and the Tuner."""

import pickle
import threading
import weakref

from workbench._training.task import Task


def test_it_runs_from_when_it_is_made_until_its_work_ends():
    go_on = threading.Event()
    task = Task(go_on.wait, on_stop=go_on.set)
    assert task.running
    task.start(background=True)
    assert not task.join(0.01)
    assert not pickle.loads(pickle.dumps(task)).running
    task.stop()
    task.wait()
    assert (task.running, task.stopping, task.interrupted) == (False, True, False)


def test_every_part_is_attempted_and_the_first_error_is_kept():
    done = []
    parts = [lambda: 1 / 0, lambda: [][0], lambda: done.append("last")]
    task = Task(lambda: [task.attempt(part) for part in parts])
    task.start(background=False)
    assert done == ["last"]
    assert isinstance(pickle.loads(pickle.dumps(task)).error, ZeroDivisionError)


def test_once_ended_it_holds_nothing_of_its_owner():
    owner = threading.Event()
    task, watched = Task(owner.set, view=owner, on_stop=owner.clear), weakref.ref(owner)
    del owner
    task.start(background=False)
    assert watched() is None
