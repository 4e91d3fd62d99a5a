import os
import signal
import threading
import time

import pytest

from tierserve.serving.servers.processes import ProcessGroup


def test_a_signal_that_another_thread_takes_ends_the_wait():
    """Linux may hand a process's signal to any thread, such as one that answers a scrape of the metrics."""

    def take_signal():
        time.sleep(0.2)
        signal.pthread_kill(threading.get_ident(), signal.SIGUSR1)

    group = ProcessGroup(["sleep", "20"], os.environ, take_line=print)
    former_handler = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Thread(target=take_signal).start()
            group.wait()
        assert not group.wait(0)
    finally:
        signal.signal(signal.SIGUSR1, former_handler)
        group.kill()
