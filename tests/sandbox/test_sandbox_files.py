import os
import tempfile
from pathlib import Path

import pytest
from sandbox_notebook import Notebook

from ipy_inplace.sandbox import RefusedError

SETUP = """
import csv, glob, gzip, shutil, sqlite3, tarfile, tempfile, zipfile
from os import remove
from pathlib import Path
os.makedirs('runs/old/deep')
Path('log.txt').write_text('first\\n')
Path('runs/old/deep/a.txt').write_text('a')
def tree():
    walked = [Path(top, name) for top, dirs, files in os.walk('.') for name in dirs + files]
    assert sorted(walked) == sorted(Path().rglob('*'))
    return {p: p.suffix == '.txt' and p.read_text() for p in walked}
def write(path, text='text'):
    Path(path).write_text(str(text))
"""
posix_only = pytest.mark.skipif(os.name == "nt", reason="needs POSIX")

CELLS = {
    "overwrite": "write('log.txt')",
    "append": "with open('log.txt', 'a') as f: f.write(f.name)",
    "update": "with open('log.txt', 'r+') as f: f.write(f.read(2))",
    "discard": "write(os.devnull)",
    "truncate": "os.truncate('log.txt', 2)",
    "touch": "Path('new.txt').touch(); Path('log.txt').touch(); os.chmod('log.txt', 0o600)",
    "imported name": "remove('log.txt')",
    "replace": "write('t'); os.replace('t', 'log.txt')",
    "rotate": "os.rename('log.txt', 'log1.txt'); open('log.txt', 'x').close()",
    "numbered folder": """
        os.makedirs('runs', exist_ok=True)
        os.makedirs(f'runs/{len(os.listdir("runs"))}/plots')""",
    "rmtree": "shutil.rmtree('runs'); os.makedirs('runs/old'); write('runs/old/b.txt')",
    "move": "write('runs/old/b.txt'); shutil.move('runs/old', 'new'); remove('new/deep/a.txt')",
    "copy a tree": "shutil.copytree('runs', 'backup'); shutil.copy2('log.txt', 'backup')",
    "chdir": "os.mkdir('a'); os.chdir('a'); write('../up.txt', Path.cwd().name); os.chdir('..')",
    "glob": "write('b.txt'); write('found.txt', sorted(glob.glob('*.txt')))",
    "temporary": """
        with tempfile.NamedTemporaryFile('w') as f:
            f.write('t'); f.flush(); shutil.copy(f.name, 't.txt')""",
    "temporary here": """
        with tempfile.NamedTemporaryFile(dir='.') as f:
            write('t.txt', os.path.exists(f.name))""",
    "temporary folder": """
        with tempfile.TemporaryDirectory() as d:
            write(f'{d}/a'); shutil.move(f'{d}/a', 'a.txt'); shutil.move('runs', d)""",
    "torch": "torch.save(torch.ones(1), 'a.pt'); write('a.txt', torch.load('a.pt'))",
    "mapped": "torch.save(torch.ones(1), 'a.pt'); write('a.txt', torch.load('a.pt', mmap=True))",
    "jit": "torch.jit.script(nn.ReLU()).save('a.ts'); torch.jit.load('a.ts')",
    "NumPy": """
        np.savez('a', x=[1]); np.load('a.npz')['x'].tofile('b')
        np.savetxt('c.txt', np.fromfile('b', int)); write('d.txt', np.loadtxt('c.txt'))""",
    "memmap": "m = np.memmap('log.txt', mode='r+'); m[0] = 70; m.flush(); del m",
    "pandas": "import pandas as pd; pd.DataFrame({'a': [1]}).to_csv('log.txt', mode='a')",
    "archives": """
        gzip.open('a.gz', 'w').close(); tarfile.open('a.tar', 'w').close()
        shutil.make_archive('a', 'zip', 'runs')""",
    "sqlite": "db = sqlite3.connect('a.db'); db.execute('create table t (a)'); db.close()",
    "safetensors": """
        import safetensors.torch as st
        st.save_file({'a': torch.ones(1)}, 'a'); write('a.txt', st.load_file('a'))""",
    "symlink": pytest.param(
        "os.symlink('runs/old', 'latest'); write('latest/b.txt'); remove('latest')",
        marks=posix_only,
    ),
}


@pytest.fixture
def notebook(tmp_path, monkeypatch):
    for name in ("work", "temporary"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    return Notebook(SETUP)


def on_disk():
    stats = {path: path.stat() for path in Path("..").resolve().glob("*/**/*")}
    return {path: (s.st_mode, s.st_size, s.st_mtime_ns) for path, s in stats.items()}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("cell", CELLS.values(), ids=CELLS)
def test_the_copy_sees_its_changes_and_the_disk_does_not(notebook, cell):
    before = on_disk()
    seen = notebook.rerun(cell, "tree()")
    assert on_disk() == before
    notebook.run(cell)
    assert notebook["tree()"] == seen


@pytest.mark.parametrize(
    ("cell", "error"),
    [
        ("open('missing/a', 'w')", FileNotFoundError),
        ("open('log.txt', 'x')", FileExistsError),
        ("open('new', 'r+')", FileNotFoundError),
        ("remove('log.txt'); open('log.txt')", FileNotFoundError),
        ("os.mkdir('runs')", FileExistsError),
        ("os.rmdir('runs')", OSError),
        ("os.rename('missing', 'a')", FileNotFoundError),
    ],
)
def test_mistakes_fail_as_they_do_on_disk(notebook, cell, error):
    with pytest.raises(error):
        notebook.rerun(cell)


def test_open_files_are_reopened(notebook):
    notebook.run(
        """
        log = open('log.txt', 'a', newline=''); rows = csv.writer(log, lineterminator='\\n')
        log.write('unflushed')
        source = open('runs/old/deep/a.txt')
        votes = np.memmap('votes', mode='w+', shape=1)
        """
    )
    seen = notebook.rerun(
        "rows.writerow([1, 2]); log.close(); votes += 1; votes.flush()",
        "Path('log.txt').read_text(), source.read(), votes.tolist()",
    )
    assert seen == ("first\n1,2\n", "a", [1])
    assert notebook.notes == ["Writes to 1 file went to a scratch folder."]
    assert (Path("log.txt").read_text(), Path("votes").read_bytes()) == ("first\n", b"\0")
    assert notebook["source.read(), log.closed"] == ("a", False)
    notebook.run("log.close(); source.close()")


@pytest.mark.parametrize(
    "cell",
    [
        "import io; io.FileIO('log.txt', 'w')",
        "sys.modules[os.name].remove('log.txt')",
        "os.write(descriptor, b'x')",
        "os.ftruncate(descriptor, 0)",
        "os.close(descriptor)",
        "open('log.txt', 'a')",
    ],
)
def test_a_write_that_cannot_be_diverted_declines(notebook, cell, monkeypatch):
    monkeypatch.setattr(overlay, "LARGEST_COPY", 1)
    notebook.run("descriptor = os.open('log.txt', os.O_WRONLY)")
    before = on_disk()
    with pytest.raises(RefusedError):
        notebook.rerun(cell)
    notebook.run("os.close(descriptor)")
    assert on_disk() == before
