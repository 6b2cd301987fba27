import pytest
import torch
from sandbox_notebook import Notebook

SETUP = "import atexit, logging, random, signal, warnings; import torch.nn.functional as F"

# A change, and an expression that shows it.
SETTINGS = [
    ("random.random()", "random.getstate()"),
    ("np.random.randn()", "repr(np.random.get_state()[1:])"),
    ("torch.manual_seed(987)", "torch.initial_seed(), torch.get_rng_state().tolist()"),
    ("torch.set_default_dtype(torch.float64)", "torch.ones(1).dtype"),
    ("torch.set_default_device('meta')", "torch.ones(1).device, torch.get_default_device()"),
    ("torch.set_grad_enabled(False)", "torch.is_grad_enabled()"),
    ("mode = torch.inference_mode(); mode.__enter__()", "torch.is_inference_mode_enabled()"),
    ("torch.autograd.set_detect_anomaly(True)", "torch.is_anomaly_enabled()"),
    ("torch.autocast('cpu').__enter__()", "(torch.ones(1, 1) @ torch.ones(1, 1)).dtype"),
    ("torch.set_num_threads(torch.get_num_threads() + 1)", "torch.get_num_threads()"),
    ("torch.use_deterministic_algorithms(True)", "torch.are_deterministic_algorithms_enabled()"),
    ("torch.backends.cudnn.benchmark = True", "torch.backends.cudnn.benchmark"),
    ("torch.backends.cuda.matmul.allow_tf32 = True", "torch.backends.cuda.matmul.allow_tf32"),
    ("torch.set_printoptions(precision=1)", "repr(torch.tensor(0.123))"),
    ("np.set_printoptions(precision=1)", "repr(np.array(0.123))"),
    (
        "torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t * 0).__enter__()",
        "torch.func.vmap(abs)(torch.ones(1, requires_grad=True)).grad_fn._saved_self.item()",
    ),
    (
        "nn.modules.module.register_module_forward_hook(lambda *a: 5)",
        "nn.Identity()(1)",
    ),
    ("F.relu = lambda x: 5", "float(F.relu(torch.ones(())))"),
    ("nn.Identity.forward = lambda self, x: 5", "nn.Identity()(1)"),
    ("torch.Tensor.twice = lambda self: 2", "hasattr(torch.Tensor, 'twice')"),
    ("os.environ['SET_ON_THE_COPY'] = '1'", "dict(os.environ)"),
    ("os.chdir('..')", "os.getcwd()"),
    ("sys.path.append('x'); sys.argv = ['x']", "sys.path[:], sys.argv[:]"),
    ("warnings.simplefilter('error')", "warnings.filters[:]"),
    ("logging.basicConfig(level=5, force=True)", "logging.root.level, logging.root.handlers[:]"),
    (
        "logging.getLogger('new').addHandler(logging.NullHandler())",
        "logging.getLogger('new').handlers[:]",
    ),
    ("logging.disable()", "logging.root.isEnabledFor(50)"),
]


@pytest.mark.parametrize(("change", "shown"), SETTINGS, ids=[change for change, _ in SETTINGS])
def test_a_setting_holds_on_the_copy_only(change, shown):
    notebook = Notebook(SETUP)
    before = notebook[shown]
    assert notebook.rerun(change, f"({shown})") != before
    assert notebook[shown] == before


def test_a_global_hook_works_on_copies_and_survives_its_removal():
    notebook = Notebook(
        "calls = []",
        "handle = nn.modules.module.register_module_forward_hook(lambda *a: calls.append(1))",
    )
    try:
        assert notebook.rerun("nn.Identity()(1); handle.remove(); nn.Identity()(1)", "calls") == [1]
        assert notebook["nn.Identity()(1), calls"] == (1, [1])
    finally:
        notebook.run("handle.remove()")


def test_nothing_is_left_to_run_later():
    notebook = Notebook(SETUP)
    shown = "atexit._ncallbacks(), signal.getsignal(signal.SIGTERM)"
    before = notebook[shown]
    notebook.rerun("atexit.register(print); signal.signal(signal.SIGTERM, print)")
    assert notebook[shown] == before


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_the_gpus_random_stream_is_restored():
    before = torch.cuda.get_rng_state()
    Notebook().rerun("torch.rand(3, device='cuda')")
    assert torch.equal(torch.cuda.get_rng_state(), before)


def test_a_seed_waiting_for_the_gpu_is_restored():
    before = torch.cuda._lazy_seed_tracker.get_calls()
    Notebook().rerun("torch.manual_seed(5)")
    assert torch.cuda._lazy_seed_tracker.get_calls() == before


def test_nothing_is_printed_warned_or_logged(tmp_path, capfd, recwarn):
    notebook = Notebook(
        SETUP,
        f"""
        out, log = sys.stdout, logging.getLogger('muted')
        handler = logging.FileHandler({str(tmp_path / "log")!r}); log.addHandler(handler)
        """,
    )
    notebook.rerun(
        """
        print(1); out.write('2'); sys.stderr.buffer.write(b'3'); os.write(1, b'4')
        warnings.warn('5'); log.error('6'); handler.close()
        """
    )
    notebook.run("print('after'); log.error('after'); log.removeHandler(handler); handler.close()")
    assert tuple(capfd.readouterr()) == ("after\n", "")
    assert ((tmp_path / "log").read_text(), recwarn.list) == ("after\n", [])
