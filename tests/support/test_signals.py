import signal

from support.cli import catching


def test_signals_are_collected_and_the_handlers_put_back():
    before = signal.getsignal(signal.SIGUSR1)
    with catching(signal.SIGUSR1) as caught:
        signal.raise_signal(signal.SIGUSR1)
    assert caught == [signal.SIGUSR1] and signal.getsignal(signal.SIGUSR1) == before


def test_under_nohup_a_hang_up_stays_ignored():
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with catching(signal.SIGHUP) as caught:
            signal.raise_signal(signal.SIGHUP)
    finally:
        signal.signal(signal.SIGHUP, before)
    assert not caught
