"""A report claims only what happened, and says why when it has no fix."""

import re

import pytest
from needs import require

pytestmark = pytest.mark.slow

LEAF = "w = torch.ones(3, requires_grad=True)"


def test_unseeded_choice_between_two_writers(kernel):
    """A line that did not run is never blamed, although a re-run may choose otherwise."""
    kernel.ok(f"%config InplaceMagics.fixes = False\nimport numpy as np\n{LEAF}")
    kernel.ok("""
        def brighten(image):
            image *= 1.2
            return image

        def darken(image):
            image *= 0.8
            return image
    """)
    named = 0
    for _ in range(20):
        kernel.ok("rng = np.random.default_rng()")
        kernel.run("""
            gain = rng.random()
            augment = brighten if rng.random() < 0.5 else darken
            augment((w * gain).sigmoid()).mean().backward()
        """)
        ran = "image *= 1.2" if kernel.value("augment is brighten") else "image *= 0.8"
        candidates = [site["code"] for site in kernel.report()["findings"][0]["candidates"]]
        assert kernel.written() == ran or (kernel.written() is None and ran in candidates)
        named += kernel.written() == ran
    assert named >= 10  # after a report without the line, the next run is tracked


def test_save_that_backward_has_used_is_no_conflict(kernel):
    """The trace marks the save that the step spoiled, not one that backward had finished with."""
    kernel.ok(f"%config InplaceMagics.widget = 'off'\n{LEAF}\no = torch.optim.SGD([w], lr=0.1)")
    run = kernel.run("""
        %%gradcheck
        late = (w * w).sum()
        early = (w**3).sum()
        early.backward()
        o.step()
        late.backward()
    """)
    rows = [
        re.sub("<.*?>", "", row) for row in re.findall("<tr.*?</tr>", run.shown("text/html"), re.S)
    ]
    marked = [row for row in rows if "saved !" in row]
    assert any("late =" in row for row in marked)
    assert not any("early =" in row for row in marked)


def test_strict_stop_before_any_backward(kernel):
    """When `--strict` stops at the write, the report does not say that backward read anything."""
    run = kernel.run(
        f"%%gradcheck --strict\n{LEAF}\ny = w.exp()\ny.data.mul_(3)\ny.sum().backward()"
    )
    assert kernel.written() == "y.data.mul_(3)" and kernel.value("w.grad is None")
    assert not re.search("backward read|raised no error", run.text)


def test_no_later_error_is_claimed_for_code_that_runs(kernel, monkeypatch, tmp_path):
    """The verdict does not say that the fixed code ends in an error when it trains to the end."""
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    require("keras")
    cell = """
        class Gate(keras.layers.Layer):
            def build(self, shape):
                self.dense = keras.layers.Dense(shape[-1], activation="sigmoid")
                self.dense.build(shape)

            def call(self, x):
                gate = self.dense(x)
                gate *= x
                return gate

        head = keras.layers.Dense(1, activation="sigmoid")
        model = keras.Sequential([keras.Input((4,)), Gate(), head])
        model.compile("adam", "binary_crossentropy", metrics=["accuracy"])
    """
    fit = "history = model.fit(x, y, epochs=2, batch_size=32, verbose=0)"
    kernel.ok("import keras\nx, y = torch.rand(64, 4).numpy(), torch.randint(2, (64,)).numpy()")
    kernel.ok(cell, "model")
    kernel.run(fit, "fit")
    check = kernel.report()["fixes"][0]["check"]
    kernel.ok(cell.replace("gate *= x", "gate = gate * x"), "model")
    kernel.ok(fit, "fit")
    assert not re.search(r"\w+Error", check)


def test_verified_fix_runs(kernel):
    """An edited line that raises also skips its write, so right gradients alone verify nothing."""
    kernel.ok(LEAF)
    cells = [
        "scores = w.tanh()\nloss = scores.sum()",
        "centred = scores.detach().numpy()\ncentred -= 0.5",
        "loss.backward()",
    ]
    runs = [kernel.ok(f"%%gradcheck\n{cell}") for cell in cells]
    verified = [fix for fix in kernel.report()["fixes"] if fix["verdict"] == "verified"]
    assert verified
    for fix in verified:
        edited = {edit["cell"]: edit["source"] for edit in fix["edits"]}
        errors = [kernel.run(edited.get(run.number, run.code)).error for run in runs]
        assert not any(errors), fix["title"]


def test_declined_effect_after_the_failing_line(kernel):
    """A process started after the failing line still leaves a verified fix."""
    kernel.run(
        f"{LEAF}\ny = w.exp()\ny += 1\ny.sum().backward()\nsubprocess.run([sys.executable, '-V'])"
    )
    assert kernel.report()["fixes"][0]["verdict"] == "verified"


def test_thirteen_faulty_sites(kernel):
    """A cell with many faulty writes gets one fix for them all."""
    kernel.ok(f"%config InplaceMagics.budget = 90\n{LEAF}")
    kernel.run("p = w\n" + "p = p.sigmoid()\np += 1\n" * 13 + "p.sum().backward()")
    assert kernel.report()["fixes"][0]["verdict"] == "verified"


# What comes before the write, the write, and what follows it.
ERRORS = {
    "view-of-no-grad-view": ("with torch.no_grad(): row = h[0]", "row[:1].mul_(2)", ""),
    "view-of-inference-view": ("with torch.inference_mode(): row = h[0]", "row[:1].mul_(2)", ""),
    "detached-after-save": ("y = h.sin()", "h.detach_()", "y.sum().backward()"),
    "out-argument": ("buffer = torch.empty(2, 2)", "torch.mul(h, 2, out=buffer)", ""),
    "negative-slope": ("", "nn.functional.leaky_relu_(h, -0.1)", "h.sum().backward()"),
    "inference-flag": ("with torch.inference_mode(): x = torch.ones(3)", "x.requires_grad_()", ""),
    "captured-by-func-grad": (
        "def f(row):",
        "    total.add_(row)",
        "    return total.sum()\ntorch.func.grad(f)(total + 1)",
    ),
}


@pytest.mark.parametrize("name", ERRORS)
def test_less_common_in_place_error(kernel, name):
    """Each of torch's in-place errors gets a report that names the write."""
    kernel.ok("h, total = torch.randn(2, 2, requires_grad=True) * 2, torch.zeros(3)")
    assert kernel.run("\n".join(ERRORS[name])).error.startswith("RuntimeError")
    assert kernel.value("ipy_inplace.last_report() is not None")
    assert kernel.written() == ERRORS[name][1].strip()


def test_watch_gives_no_all_clear_after_an_error(kernel):
    """A `watch()` block that ended in an error has no all-clear."""
    run = kernel.run(f"""
        {LEAF}
        with ipy_inplace.watch() as watched:
            w.exp().sum().backward()
            w @ torch.ones(5)
    """)
    assert run.error
    assert kernel.value("watched.report.to_dict()['all_clear']") is None
