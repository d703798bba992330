import json
import shutil
import subprocess

import nbformat
import numpy as np
import pytest
from commands import ROOT, copy_project, run, start, wait_until
from scipy import stats

from uws_crop.lab.errors import InputError
from uws_crop.lab.records import read_record
from uws_crop.lab.sweeps.study import find_study, record_path
from uws_crop.lab.sweeps.sweep import Sweep


@pytest.fixture
def project(tmp_path):
    shutil.copy(ROOT / "tests/testbed/sums.py", copy_project(tmp_path))
    return tmp_path


def test_a_study_in_the_working_directory_with_its_own_arm_and_variations(project):
    options = '-p arms control,sums:started -p vary "window=12,16 tau=0.2" -p out out -p workers 1'
    assert "should take under a minute on 1 worker" in run(
        project, f"papermill nbs/study.ipynb -p study sums {options}"
    )

    def margins(arm):
        records = [read_record(record_path(project / "out", f"{arm} window=12", seed)) for seed in (0, 1)]
        assert all((record["config"]["window"], record["config"]["tau"]) == (12, 0.2) for record in records)
        return np.array([record["result"]["final"]["span_margin"] for record in records])

    interval = stats.ttest_rel(margins("sums:started"), margins("control")).confidence_interval()
    outputs = [out for cell in nbformat.read(project / "out/study.ipynb", 4).cells for out in cell.get("outputs", [])]
    tables = [out["data"]["text/html"] for out in outputs if "text/html" in out.get("data", {})]
    assert "sums:started window=12 − control window=12" in tables[-1]
    assert f"[{interval.low:z.3f}, {interval.high:z.3f}]".replace("-", "−") in tables[-1]
    assert sum("application/vnd.plotly.v1+json" in out.get("data", {}) for out in outputs) == 2


def test_a_cluster_is_sent_the_users_modules(project, tmp_path_factory):
    pytest.importorskip("distributed")
    elsewhere, quiet = copy_project(tmp_path_factory.mktemp("worker")), {"stdout": subprocess.DEVNULL}
    loopback = "--host 127.0.0.1 --no-dashboard --dashboard-address 127.0.0.1:0"
    cluster = [start(elsewhere, f"dask scheduler {loopback} --port 0 --scheduler-file cluster.json", **quiet)]
    try:
        file = elsewhere / "cluster.json"
        address = json.loads(wait_until(lambda: file.exists() and file.read_text()))["address"]
        cluster.append(start(elsewhere, f"dask worker {address} {loopback} --nthreads 1 --no-nanny", **quiet))
        command = f"papermill nbs/study.ipynb -p study sums -p arms sums:started -p seeds 0 -p scheduler {address}"
        run(project, command)
        assert read_record(project / "runs/sums/sums_started-s0.json")["config"]["policy"] == "sums:started"

        (project / "sums.py").write_text((project / "sums.py").read_text().replace("first == 0", "first <= 1"))
        assert "its policy differs" in run(project, command, status=1)
    finally:
        for process in cluster:
            process.kill()
            process.wait()


def test_variations_cross_every_arm_with_every_combination():
    varied = Sweep(arms="all,all-short,whole", vary="window = 32, 48  tied=true").applied_to(find_study("crop"))
    assert {name: (arm.policy, arm.window, arm.tied) for name, arm in varied.arms.items()} == {
        f"{policy} window={window}": (policy, window, True) for window in (32, 48) for policy in ("all", "whole")
    }


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"vary": "window 32"}, "Cannot read 'window'"),
        ({"vary": "windw=32"}, "Did you mean 'window'"),
        ({"vary": "window=2"}, "Bad `window`"),
        ({"vary": "tau=1 tau=2"}, "twice"),
        ({"vary": "steps=1,2", "steps": 3}, "twice"),
        ({"vary": "seed=1,2"}, "Give `seeds`"),
        ({"vary": "window=" + ",".join(map(str, range(6, 100)))}, "the most is"),
        ({"arms": "nowhere:started"}, "Cannot load"),
        ({"arms": "os:getcwd", "study": "planted"}, "no arm `all`"),
    ],
)
def test_a_slip_is_refused(parameters, message):
    sweep = Sweep(**parameters)
    with pytest.raises(InputError, match=message):
        sweep.applied_to(find_study(sweep.study))


def test_a_module_that_is_no_study_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "unfinished.py").write_text("arms = seeds = {}")
    with pytest.raises(InputError, match="has no `run`"):
        find_study("unfinished")
    with pytest.raises(InputError, match="Did you mean 'unfinished'"):
        find_study("unfinishd")
