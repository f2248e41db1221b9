import argparse
import collections
import datetime
import http
import io
import os
import pathlib
import pickle
import tarfile
import zipfile

import numpy as np
import pytest
import torch

from trainops import DamagedCheckpointError
from trainops.storage import _pickles
from trainops.storage._files import read_file
from trainops.storage._pickles import UntrustedError


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


ORDINARY = [
    torch.__version__,
    np.array(["cat", "hund"]),
    np.float32(0.5),
    np.random.get_state()[1][:4],
    np.arange(6).reshape(2, 3).T,
    collections.defaultdict(float, loss=0.5),
    collections.deque([1, 2], 5),
    argparse.Namespace(data=pathlib.Path("/data"), sizes=range(3)),
    datetime.datetime(2026, 1, 2, tzinfo=datetime.UTC),
    (frozenset({1}), {2}, b"\xff", 2**5000, 1j, torch.bfloat16, torch.device("cpu")),
    torch.nn.Parameter(torch.ones(2)),
    torch.eye(2).to_sparse(),
]


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_what_scripts_save_loads_in_every_format(tmp_path, is_zip, protocol):
    options = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": is_zip}
    torch.save(ORDINARY, tmp_path / "file", **options)
    assert repr(read_file(tmp_path / "file")) == repr(ORDINARY)


@pytest.mark.parametrize("is_zip", [True, False])
def test_no_code_runs_unless_asked(tmp_path, is_zip):
    file, witness = tmp_path / "file", tmp_path / "ran"
    for content in MakesFolder(witness), np.array([{"a": 1}]):
        torch.save(content, file, _use_new_zipfile_serialization=is_zip)
        with pytest.raises(UntrustedError, match=r"mkdir|Python objects"):
            read_file(file)
    file.write_bytes(pickle.dumps(MakesFolder(witness)))  # in the place of the old format's header
    with pytest.raises(UntrustedError, match="mkdir"):
        read_file(file)
    assert not witness.exists()
    torch.save(MakesFolder(witness), file, _use_new_zipfile_serialization=is_zip)
    read_file(file, trusted=True)
    assert witness.exists()


def test_a_file_cannot_change_an_allowed_class(tmp_path):
    state = pickle.dumps((None, {"changed": 1}), 2)[2:-1]
    (tmp_path / "file").write_bytes(b"\x80\x02cargparse\nNamespace\n" + state + b"b.")
    with pytest.raises(UntrustedError, match="a change to Namespace"):
        read_file(tmp_path / "file")
    assert not hasattr(argparse.Namespace, "changed")


def test_formats_that_pass_the_unpickler_by_are_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "script", "w") as archive:
        archive.writestr("model/constants.pkl", b"")
    with tarfile.open(tmp_path / "tar", "w") as archive:
        archive.addfile(tarfile.TarInfo("storages"), io.BytesIO())
    for name, says in ("script", "TorchScript"), ("tar", "tar archive"):
        with pytest.raises(UntrustedError, match=says):
            read_file(tmp_path / name)


def test_a_class_that_the_user_allows(tmp_path):
    torch.save(torch.nn.ReLU(), tmp_path / "file")
    with torch.serialization.safe_globals([torch.nn.ReLU]):
        assert read_file(tmp_path / "file")(torch.tensor(-1)) == 0


def test_with_weights_only_forced_on_torch(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_WEIGHTS_ONLY_LOAD", "1")
    torch.save(torch.ones(2), tmp_path / "file")
    assert read_file(tmp_path / "file").tolist() == [1, 1]


def test_a_zeroed_page_is_damage(tmp_path):
    torch.save(torch.ones(4096), file := tmp_path / "file")
    content = file.read_bytes()
    for damaged in content[:4096] + bytes(4096) + content[8192:], content[:-100], b"", b"<html>":
        file.write_bytes(damaged)
        with pytest.raises(DamagedCheckpointError, match="cut short or damaged"):
            read_file(file)


class Attribute:
    def __init__(self, *arguments):
        self.arguments = arguments

    def __reduce__(self):
        return getattr, self.arguments


def test_getattr_gives_the_members_of_an_allowed_enum_and_nothing_else():
    def read(*arguments):
        return _pickles.load(io.BytesIO(pickle.dumps(Attribute(*arguments))))

    with torch.serialization.safe_globals([http.HTTPStatus]):
        assert read(http.HTTPStatus, "OK") is http.HTTPStatus.OK
        for arguments in (http.HTTPStatus, "__new__"), (dict, "__subclasses__"), ([], "pop", 0):
            with pytest.raises(UntrustedError, match="getattr"):
                read(*arguments)
    with pytest.raises(UntrustedError, match="HTTPStatus"):
        read(http.HTTPStatus, "OK")
