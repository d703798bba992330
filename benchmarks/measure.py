"""What the benchmarks share: a process for each contender, and the time and memory of a call or a command."""

import multiprocessing
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, NamedTuple

import psutil
import torch

ROOT = Path(__file__).parents[1]


class Cost(NamedTuple):
    seconds: float
    bytes: float | None = None


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    """The function's result, from a new process with one thread."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([name for name in sys.modules if not name.startswith("__")])  # imported only once
    with ProcessPoolExecutor(1, context, torch.set_num_threads, (1,)) as process:
        return process.submit(function, *arguments).result()


def peak_bytes() -> int:
    """The most memory that this process has held so far."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def cost_of(prepare: Callable[..., Callable[[], Any]], *arguments: Any) -> Cost:
    """Of the call that `prepare(*arguments)` returns: its least CPU time in a second of tries, and the peak's rise."""
    call, times = prepare(*arguments), []
    before = peak_bytes()
    while sum(times) < 1:
        start = time.process_time()
        call()
        times.append(time.process_time() - start)
    return Cost(min(times), peak_bytes() - before)


def notebook(name: str, *, env: dict[str, str] | None = None, cwd: Path | None = None, **parameters: Any) -> Cost:
    """`papermill nbs/<name>.ipynb` from start to exit, with the peak memory of all its processes together."""
    options = [word for key, value in parameters.items() for word in ("-p", key, str(value))]
    command = [sys.executable, "-m", "papermill", ROOT / f"nbs/{name}.ipynb", *options]
    start, peak = time.perf_counter(), 0
    with TemporaryFile("w+") as log:
        process = psutil.Popen(command, env=env, cwd=cwd, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, sum(each.memory_info().rss for each in [process, *process.children(recursive=True)]))
            time.sleep(0.1)
        if process.returncode:
            log.seek(0)
            sys.exit(f"{log.read()}\nnbs/{name}.ipynb failed.")
    return Cost(time.perf_counter() - start, peak)
