"""Takes from this process what Python lacks on Windows, and refuses what Windows refuses."""

import os
import signal
import socket
import subprocess
import sys
import warnings

import psutil

# Killing works on Windows too, without the signal's name.
subprocess.Popen.kill = psutil.Process.kill = lambda process: process.send_signal(9)

MISSING = {
    os: "fork forkpty nice sched_getaffinity sched_setaffinity setsid killpg getpgid mkfifo",
    signal: "SIGPROF SIGCHLD SIGKILL SIGHUP SIGALRM SIGUSR1 setitimer ITIMER_PROF alarm",
    socket: "send_fds recv_fds",
}
for module, names in MISSING.items():
    for name in names.split():
        delattr(module, name)
sys.modules["uvloop"] = None
sys.modules["torchao"] = None  # it imports a part of torch that goes by `sys.platform`

subprocess.CREATE_NEW_PROCESS_GROUP = NEW_GROUP = 0x200
start = subprocess.Popen.__init__


def start_as_on_windows(self, args, *more, creationflags=0, **options):
    assert not options.get("pass_fds") and not options.get("preexec_fn")
    options["start_new_session"] = bool(creationflags & NEW_GROUP)
    if args[0] == sys.executable:  # a virtual environment's python.exe starts the real one
        launcher = "import subprocess, sys; sys.exit(subprocess.call(sys.argv[1:]))"
        args = [sys.executable, "-S", "-c", launcher, *args]
    start(self, args, *more, **options)


subprocess.Popen.__init__ = start_as_on_windows


def refuse(event, arguments):
    if event in ("os.rename", "os.remove"):
        paths = {os.path.realpath(one) for one in arguments[: 1 + (event == "os.rename")]}
        held = paths & {file.path for file in psutil.Process().open_files()}
        # filelock has other code for Windows.
        if any(not path.endswith(".lock") for path in held):
            raise PermissionError(13, f"{held} is open")
    elif event == "open" and not isinstance(arguments[0], int) and os.path.isdir(arguments[0]):
        caller = sys._getframe().f_back
        if caller and caller.f_globals["__name__"].startswith("constrained_gen"):
            raise PermissionError(13, "A folder cannot be opened")


sys.addaudithook(refuse)
# The default encoding is not UTF-8 there.
warnings.filterwarnings("ignore", category=EncodingWarning)
warnings.filterwarnings("error", category=EncodingWarning, module="constrained_gen")
