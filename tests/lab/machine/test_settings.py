import pytest

from uws_crop.lab.errors import InputError
from uws_crop.lab.jobs.files import claim, replacing
from uws_crop.lab.machine.settings import load_settings


@pytest.mark.parametrize(
    "text",
    [
        "[uws-crop]\nruns = my runs\ndevice = cpu\nworkers =\n",
        "\ufeff[uws-crop]\r\n\r\nRUNS: my runs  ; a comment\r\nDevice=CPU",
        "[uws-crop]\nruns = \"my runs\"\ndevice = 'cpu'\n",
        "[UWS_Crop]\nruns = my runs\n    device = cpu\nworkers = Auto\nscheduler = none\n",
        "[DEFAULT]\nrepo = mine\nrequirements = numpy\n  torch\n[uws-crop]\nruns = my $KIND\ndevice = cpu\n",
    ],
)
def test_settings_as_people_write_them(tmp_path, monkeypatch, text):
    monkeypatch.setenv("KIND", "runs")
    (tmp_path / "settings.ini").write_bytes(text.encode())
    settings = load_settings(tmp_path)
    assert (settings.runs, settings.device, settings.workers) == (tmp_path.resolve() / "my runs", "cpu", None)
    assert settings.scheduler is None


FOREIGN = [
    b"[DEFAULT]\nrepo = mine\nversion = 0.1\n",
    b"[paths]\ndata = /srv/x\nlogs = /srv/l\n",
    b"[server]\nworkers = 9\n",
    b"DEBUG=1\n",
    b"[app]\nname = caf\xe9\nname = twice\n",
    b"# [uws-crop]\n",
]


@pytest.mark.parametrize("content", FOREIGN)
def test_our_section_is_read_from_among_another_programs(tmp_path, content):
    (tmp_path / "settings.ini").write_bytes(content + b"[uws-crop]\nworkers = 3\n[other]\n" + content)
    assert load_settings(tmp_path).workers == 3


@pytest.mark.parametrize("content", [*FOREIGN, b"", "[app]\n".encode("utf-16")])
def test_another_programs_settings_are_passed_over(tmp_path, content):
    (inner := tmp_path / "project").mkdir()
    (inner / "settings.ini").write_bytes(content)
    (tmp_path / "settings.ini").write_text("[uws-crop]\nworkers = 3\n")
    assert (load_settings(inner).workers, load_settings(inner).runs) == (3, tmp_path.resolve() / "runs")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[uws-crop]\nworker = 2", "Did you mean 'workers'"),
        ("[uws-crop]\nprecision = half", "'bfloat16'"),
        ("[uws-crop]\nruns = a\nruns = b", "already exists"),
        ("\0".join("[uws-crop]\nruns = x"), "UTF-16"),
        ("[uws-crop]\nworkers 2", "Did you mean 'workers'"),
        ("[uws-crop]\nruns = $NO_SUCH_SCRATCH/runs", "NO_SUCH_SCRATCH, which is not set"),
    ],
)
def test_bad_settings_name_the_file_and_the_cause(tmp_path, text, cause):
    (tmp_path / "settings.ini").write_text(text)
    with pytest.raises(InputError, match=rf"settings\.ini.*{cause}"):
        load_settings(tmp_path)


def test_a_failed_write_names_the_file_and_keeps_the_old_one(tmp_path):
    (path := tmp_path / "record.json").write_text("old")
    with pytest.raises(InputError, match="json: No space"), replacing(path) as scratch:
        scratch.write_text("ne")
        raise OSError(28, "No space left on device")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_a_file_is_not_a_folder(tmp_path):
    (tmp_path / "out").touch()
    with pytest.raises(InputError, match="Choose another `out`"), claim(tmp_path / "out"):
        pass
