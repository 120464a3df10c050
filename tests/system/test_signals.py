import os
import signal
from unittest import mock

import pytest

from hpcopt.system import signals


@pytest.mark.parametrize("number", signals.STOP_SIGNALS)
def test_a_start_up_that_outlasts_a_signal_ends_before_slurms_kill(number):
    with mock.patch("threading.Timer") as timer, mock.patch("os._exit") as leave:
        before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
        with signals.from_the_start():
            os.kill(os.getpid(), number)
            assert signals.received() == number.name
            seconds, give_up = timer.call_args.args
            give_up()
            with signals.while_training():
                give_up()
        signal.signal(signal.SIGHUP, before)
    assert 10 <= seconds < 30
    leave.assert_called_once_with(75)


def test_under_nohup_a_lost_terminal_stops_nothing():
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with signals.from_the_start():
        os.kill(os.getpid(), signal.SIGHUP)
        assert signals.received() is None
    signal.signal(signal.SIGHUP, before)
