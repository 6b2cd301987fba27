import importlib.util
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output
from sandbox_notebook import Notebook

from ipy_inplace.sandbox.outcomes import RefusedError
from ipy_inplace.sandbox.run import Sandbox

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def on_disk():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def test_progress_bars_are_silent_and_keep_their_count(capsys):
    notebook = Notebook("from tqdm import tqdm; bar = tqdm(total=9, mininterval=0)")
    capsys.readouterr()
    cell = (
        "for _ in tqdm(range(3)): bar.update(); bar.set_postfix(a=1)\ntqdm.write('a'); bar.close()"
    )
    assert notebook.rerun(cell, "bar.n") == 3
    assert tuple(capsys.readouterr()) == ("", "")
    assert notebook["bar.n, bar.postfix, bar.disable, bar in tqdm._instances"] == (
        0,
        None,
        False,
        True,
    )
    notebook.run("bar.close()")


def refused(notebook, cell):
    """Whether the re-run was stopped; either way, it is what comes after that counts."""
    try:
        notebook.rerun(cell)
    except RefusedError:
        return True
    return False


def test_plotting_changes_no_figure():
    notebook = Notebook(
        "import matplotlib.pyplot as plt; figure, axes = plt.subplots(); figure.canvas.draw()"
    )
    shown = "len(axes.lines), plt.get_fignums(), plt.gcf() is figure, plt.rcParams['font.size']"
    before = notebook[shown]
    for cell in ("plt.rcParams['font.size'] = 30", "axes.plot([1])", "plt.figure()", "plt.close()"):
        refused(notebook, cell)
    assert refused(notebook, "figure.savefig('a.png')")
    assert (notebook[shown], on_disk()) == (before, {})
    notebook.run("plt.plot([1]); plt.savefig('b.png'); plt.close('all')")


def test_tensorboard_gets_no_second_event():
    notebook = Notebook(
        """
        from torch.utils.tensorboard import SummaryWriter
        writer = SummaryWriter('old'); writer.add_scalar('loss', 1, 0); writer.flush()
        """
    )
    before, threads = on_disk(), threading.active_count()
    for cell in ("writer.add_scalar('loss', 2, 1)", "writer.close()", "SummaryWriter('new')"):
        refused(notebook, cell)
    notebook.run("writer.flush()")
    assert (on_disk(), threading.active_count()) == (before, threads)
    notebook.run("writer.add_scalar('loss', 3, 1); writer.close()")
    assert on_disk() != before


@pytest.mark.slow
def test_wandb_gets_no_second_row(monkeypatch, tmp_path):
    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    notebook = Notebook("import wandb; run = wandb.init(config={'lr': 1}); run.log({'loss': 1})")
    try:
        assert notebook.rerun("", "wandb.config.lr") == 1
        for cell in ("wandb.log({'loss': 3})", "run.summary['best'] = 1", "wandb.finish()"):
            refused(notebook, cell)
        state = "wandb.run is run, run.step, 'best' in run.summary.keys()"
        assert notebook[state] == (True, 1, False)
    finally:
        notebook.run("run.finish(); wandb.teardown()")


def test_tables_are_computed_with_and_not_written():
    notebook = Notebook("import pandas as pd; table = pd.DataFrame({'a': ['x', 'y'], 'b': [1, 2]})")
    expression = "table[table.a.str.upper() == 'Y'].groupby('a').b.sum().to_dict()"
    assert notebook.rerun("", expression) == {"y": 2}
    if importlib.util.find_spec("pyarrow"):
        notebook.run("table.to_parquet('old.parquet'); table.to_feather('old.feather')")
        before = on_disk()
        for cell in ("table[:1].to_parquet('old.parquet')", "table[:1].to_feather('old.feather')"):
            assert refused(notebook, cell)
        assert on_disk() == before


LOADER = """
from torch.utils.data import DataLoader, Dataset
class Noisy(Dataset):
    def __len__(self): return 8
    def __getitem__(self, i): return i + torch.rand(()) + np.random.rand()
torch.manual_seed(0)
loader = DataLoader(Noisy(), batch_size=2, {})
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the workers need fork")
@pytest.mark.parametrize("options", ["num_workers=2, shuffle=True", "num_workers=1, timeout=9"])
def test_a_loader_gives_what_its_workers_would(options):
    notebook = Notebook(LOADER.format(options))
    shown = "[batch.tolist() for batch in loader], torch.rand(1).item()"
    assert notebook.rerun("", shown) == notebook[shown]


@pytest.mark.parametrize("options", ["shuffle=False", "shuffle=True"])
@pytest.mark.parametrize("taken", [0, 1])
def test_a_loaders_iterator_goes_on_where_it_was(options, taken):
    notebook = Notebook(LOADER.format(options), "batches = iter(loader)", "next(batches)" * taken)
    shown = "[batch.tolist() for batch in batches]"
    on_copy = notebook.rerun("", shown)
    assert (len(on_copy), on_copy) == (4 - taken, notebook[shown])


def test_a_transformers_model_trains_as_it_does_for_real():
    notebook = Notebook(
        """
        from transformers import LlamaConfig, LlamaForCausalLM, StaticCache
        config = LlamaConfig(vocab_size=9, hidden_size=8, intermediate_size=8,
                             num_hidden_layers=1, num_attention_heads=2)
        model, tokens = LlamaForCausalLM(config), torch.randint(9, (1, 3))
        cache = StaticCache(config=config, max_cache_len=8)
        with torch.no_grad(): earlier = model(tokens, past_key_values=cache)
        """
    )
    cell = "model(tokens, labels=tokens, past_key_values=cache).loss.backward()"
    shown = "model.lm_head.weight.grad.tolist(), earlier.logits.tolist()"
    on_copy = notebook.rerun(cell, shown)
    assert (notebook["model.lm_head.weight.grad"], on_disk()) == (None, {})
    notebook.run(cell)
    assert notebook[shown] == on_copy


def test_a_shells_displays_and_widgets_are_muted():
    main = sys.modules["__main__"]
    shell = InteractiveShell.instance()
    shell.ask_exit = pytest.fail
    cell = """
display(1); slider.value = 5; display(ipywidgets.Button())
for _ in tqdm(range(2)): pass
exit()
"""
    try:
        shell.run_cell(
            "import ipywidgets; from tqdm.notebook import tqdm; slider = ipywidgets.IntSlider()"
        )
        registry = sys.modules["ipywidgets.widgets.widget"]
        widgets = vars(registry).get("_instances") or registry.Widget.widgets
        before = dict(widgets)

        def job(stage):
            ending = stage.attempt(lambda: exec(cell, shell.user_ns))
            return type(ending), shell.user_ns["slider"].value

        with capture_output() as output:
            outcome = Sandbox(shell.user_ns).run(job, seconds=60)
        assert outcome == (SystemExit, 5)
        assert (output.outputs, output.stdout, on_disk()) == ([], "", {})
        assert (shell.ev("slider.value"), widgets) == (0, before)
    finally:
        InteractiveShell.clear_instance()
        sys.modules["__main__"] = main


RANK = """
import sys, torch
from sandbox_notebook import Notebook
from ipy_inplace.display.wording.endings import because
from ipy_inplace.sandbox.outcomes import RefusedError
store, rank, world = sys.argv[1:]
notebook = Notebook(f'''
import torch.distributed as dist, torch.distributed._functional_collectives as functional
dist.init_process_group('gloo', init_method={store!r}, rank={rank}, world_size={world})
model, x = nn.parallel.DistributedDataParallel(nn.Linear(1, 1)), torch.ones(1)
''')
for cell in [
    'model.module(x).sum().backward()', 'model(x).sum().backward()', 'dist.all_reduce(x)',
    'dist.barrier()', 'functional.all_reduce(x, "sum", dist.group.WORLD) + 1',
    'dist.destroy_process_group()',
] * (rank == '0'):
    try:
        notebook.rerun(cell)
        print('ran')
    except RefusedError as declined:
        print('declined' if 'torch.distributed' in because(declined.reason) else declined)
print(notebook['model.module.weight.grad'])
notebook.run('model(x).sum().backward(); dist.all_reduce(x); dist.destroy_process_group()')
print(notebook['x.item()'])
"""


@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
@pytest.mark.parametrize(
    ("world", "expected"),
    [(1, "ran " * 5 + "declined None 1.0"), (2, "ran " * 2 + "declined " * 4 + "None 2.0")],
)
def test_no_collective_is_entered_that_another_rank_would_miss(tmp_path, world, expected):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    if sys.platform == "linux":
        environment["GLOO_SOCKET_IFNAME"] = "lo"
    command = [sys.executable, "-c", RANK, (tmp_path / "store").as_uri()]
    ranks = [
        subprocess.Popen([*command, str(rank), str(world)], env=environment, stdout=subprocess.PIPE)
        for rank in range(world)
    ]
    try:
        outputs = [rank.communicate(timeout=120)[0].decode() for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    lines = [line for line in outputs[0].splitlines() if not line.startswith("[Gloo]")]
    assert lines == expected.split()
