"""guest.py LIBRARY: runs the library's program, and then depends on Python's own signal handlers."""

import ctypes
import os
import signal
import sys

caught = []
signals = [signal.SIGHUP, signal.SIGINT, signal.SIGUSR1, signal.SIGALRM, signal.SIGPROF]
for number in signals:
    signal.signal(number, lambda number, _: caught.append(number))
status = ctypes.CDLL(sys.argv[1]).Java_Guest_run()

# A signal that the library's thread took would not be left pending.
signal.pthread_sigmask(signal.SIG_BLOCK, signals)
for number in signals:
    os.kill(os.getpid(), number)
assert signal.sigpending() == set(signals)
# All at once, their frames could overflow the small stack that faulthandler gives to handlers.
for number in signals:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
assert sorted(caught) == sorted(signals)
sys.exit(status)
