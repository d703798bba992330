"""Run the project's commands as a user does, in a scratch copy."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

from safetensors import safe_open

ROOT = Path(__file__).parents[1]
BIN = Path(sys.executable).parent


def copy_project(folder):
    for name in ("nbs", "uws_crop"):
        shutil.copytree(ROOT / name, folder / name)
    shutil.copy(ROOT / "settings.ini", folder)
    return folder


def start(project, command, **options):
    """Start a command line in a process group of its own. It imports the copy's `uws_crop`."""
    program, *arguments = shlex.split(command)
    environment = os.environ | {"PYTHONPATH": str(project), "OMP_NUM_THREADS": "1"}
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    # A process that a shell started in the background ignores Ctrl-C, and so would its children.
    options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    return subprocess.Popen(
        [BIN / program, *arguments], cwd=project, env=environment, start_new_session=True, **streams | options
    )


def run(project, command, status=0, **options):
    process = start(project, command, **options)
    output = process.communicate(timeout=600)[0]
    assert process.returncode == status, output
    return output


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


def weights_hash(folder):
    """The file's own bytes will not do: safetensors writes its metadata in any order."""
    with safe_open(folder / "weights.safetensors", "numpy") as file:
        return file.metadata()["sha256"]
