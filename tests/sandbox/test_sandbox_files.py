"""A re-run may read files. It is stopped before it changes any."""

import tempfile
from pathlib import Path

import pytest
from sandbox_notebook import Notebook

from ipy_inplace.sandbox.outcomes import RefusedError

SETUP = """
import csv, glob, gzip, io, shutil, sqlite3, tarfile, tempfile, zipfile
import pandas as pd, safetensors.torch
from os import remove
from pathlib import Path
os.makedirs('runs/old')
Path('log.txt').write_text('first')
torch.save(torch.ones(1), 'old.pt')
script = torch.jit.script(nn.ReLU())
"""
WRITES = [
    "Path('log.txt').write_text('a')",
    "open('log.txt', 'a')",
    "open('log.txt', 'r+')",
    "io.FileIO('log.txt', 'w')",
    "os.truncate('log.txt', 2)",
    "Path('log.txt').touch()",
    "os.chmod('log.txt', 0o600)",
    "remove('log.txt')",
    "sys.modules[os.name].remove('log.txt')",
    "os.replace('log.txt', 'other.txt')",
    "os.makedirs('runs/new')",
    "os.link('log.txt', 'link')",
    "shutil.rmtree('runs')",
    "shutil.copy2('log.txt', 'runs')",
    "shutil.make_archive('a', 'zip', 'runs')",
    "sys.audit('_winapi.CopyFile2', 'log.txt', 'copy.txt', 0)",  # `shutil.copy2` on Windows
    "tempfile.NamedTemporaryFile()",
    "tempfile.mkdtemp()",
    "torch.save(torch.ones(1), 'old.pt')",
    "script.save('a.ts')",
    "torch.from_file('log.txt', shared=True, size=1)",
    "np.savez('a', x=[1])",
    "np.ones(1).tofile('b')",
    "np.savetxt('c.txt', [1])",
    "np.memmap('log.txt', mode='r+')",
    "pd.DataFrame({'a': [1]}).to_csv('log.txt')",
    "gzip.open('a.gz', 'w')",
    "tarfile.open('a.tar', 'w')",
    "sqlite3.connect('a.db')",
    "safetensors.torch.save_file({'a': torch.ones(1)}, 'a')",
    "log.write('x'); log.flush()",
    "rows.writerow([1])",
    "print(1, file=log)",
    "os.write(descriptor, b'x')",
    "os.ftruncate(descriptor, 0)",
    "os.close(descriptor)",
]
READS = [
    "Path('log.txt').read_text()",
    "sorted(glob.glob('*')), os.makedirs('runs/old', exist_ok=True)",
    "torch.load('old.pt').item(), torch.load('old.pt', mmap=True).item()",
    "open(os.devnull, 'w').write('a')",
    "torch.save(torch.ones(1), io.BytesIO())",
    "sqlite3.connect(':memory:').execute('select 1').fetchall()",
    "pd.read_csv('log.txt').columns.tolist()",
    "source.read()",
]


@pytest.fixture
def notebook(tmp_path, monkeypatch):
    for name in ("work", "temporary"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    notebook = Notebook(
        SETUP,
        "log, source = open('log.txt', 'a'), open('log.txt'); rows = csv.writer(log)",
        "descriptor = os.open('log.txt', os.O_WRONLY)",
    )
    yield notebook
    notebook.run("log.close(); source.close(); os.close(descriptor)")


def on_disk():
    stats = {path: path.stat() for path in Path("..").resolve().glob("*/**/*")}
    return {path: (s.st_mode, s.st_size, s.st_mtime_ns) for path, s in stats.items()}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_no_write_reaches_the_disk(notebook):
    before = on_disk()
    for cell in WRITES:
        with pytest.raises(RefusedError):
            notebook.rerun(cell)
        assert on_disk() == before, cell


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_reading_gives_what_it_gives_for_real(notebook):
    for expression in READS:
        assert notebook.rerun("", f"({expression})") == notebook[expression]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_memory_map_becomes_plain_memory(notebook):
    notebook.run("votes = np.memmap('votes', mode='w+', shape=1)")
    assert notebook.rerun("votes += 1; votes.flush()", "votes.tolist()") == [1]
    assert Path("votes").read_bytes() == b"\0"
