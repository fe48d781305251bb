"""The tutorials and the recipes, done as a reader would: save the files, then run each block."""

import pathlib
import re
import sys
import types

import jax
import numpy as np
import pytest

from kauldron_lite import cli, kd, konfig
from tests import toys
from tests.data.loaders import chats
from tests.docs import pages, setups

FIRST_RUN = pages.DOCS / "tutorials/first-run.md"


@pytest.fixture(autouse=True)
def on_one_device(monkeypatch):
    """As on a reader's laptop. Such programs also compile faster."""
    one_device = jax.devices()[:1]
    monkeypatch.setattr(jax, "devices", lambda *_: one_device)


@pytest.fixture
def follow(capsys, monkeypatch):
    """Follows a page, and gives the names that it has defined and what its commands printed.

    Each line of output that the page shows must be printed.
    With `only_check`, `check` takes the place of `train`, and no other command runs.
    """
    pages.save_files(FIRST_RUN)

    def follow(name, only_check=False):
        page = pages.DOCS / f"{name}.md"
        pages.save_files(page)
        shown = [text for _, text in pages.blocks(page, "text")]
        module, printed, errors = types.ModuleType("example"), "", []
        monkeypatch.setitem(sys.modules, module.__name__, module)
        for lines_above, code in pages.blocks(page, "python", "bash"):
            if (lines_above, code) in pages.blocks(page, "bash"):
                for command, *flags in pages.commands(code):
                    if only_check and command != "train":
                        continue
                    status = cli.main(["check" if only_check else command, *flags])
                    printed += (output := "".join(capsys.readouterr()))
                    errors += [output] if status else []
            elif re.search(r"^cfg\.", code, re.MULTILINE):
                try_in_a_config(page, lines_above, code, module, capsys)
            elif not re.match(r"# \w+\.py\n", code):
                printed += pages.run(page, lines_above, code, vars(module), capsys)
        assert len(errors) == sum(text.startswith("error: ") for text in shown), errors
        if not only_check:
            assert wording("".join(shown)) - {"..."} <= wording(printed)
        return module, printed

    return follow


def wording(output):
    """Its lines, less what differs between machines: numbers, speeds, times and padding."""
    output = re.sub(r"(, \S+ steps/s| after \S+ s \().*|[ ─-]", "", output)
    return set(re.sub(r"\d[\d.,e]*", "0", output).splitlines())


def try_in_a_config(page, lines_above, code, module, capsys):
    """Lines that set `cfg` each get a new one. They are traced, and not trained."""
    first = konfig.ConfigFile("first.py")
    vars(module).update(cfg=first.build({}), kd=first.module.kd, optax=first.module.optax)
    pages.run(page, lines_above, code, vars(module), capsys)
    trainer = konfig.resolve(module.cfg)
    trainer.check()
    if "init_transform =" in code:
        vars(module).setdefault("loaded", []).append(trainer.init_state())


def last(workdir, metric):
    return kd.inspect.read_metrics(workdir)[-1][metric]


def test_every_tutorial_is_followed():
    source = pathlib.Path(__file__).read_text(encoding="utf-8")
    assert [x.stem for x in pages.TUTORIALS if f'follow("{pages.name(x)}"' not in source] == []


def test_the_first_run_and_the_recipes_that_build_on_it(follow):
    page, _ = follow("tutorials/first-run")
    assert (page.found["preds.logits"].argmax(-1) == page.found["batch.label"]).mean() > 0.95
    assert pathlib.Path("loss.png").exists()

    page, _ = follow("recipes")
    early, late = page.early.state.params, page.late.state.params
    halfway = jax.tree.map(lambda a, b: np.mean([a, b], axis=0), early, late)
    toys.assert_close(page.averaged.state.params, halfway)
    distilling, transferred, forked = page.loaded
    toys.assert_same_bits(distilling.params["teacher"], late)
    toys.assert_same_bits(transferred.params["hidden_0"], late["hidden_0"])
    toys.assert_same_bits(forked.params, early)
    assert last("runs/first", "step") == 700


def test_your_own_model(follow):
    page, printed = follow("tutorials/own-model")
    assert "Did you mean 'batch.features'?" in printed
    assert last("runs/wine", "eval/metrics/accuracy") > 0.85
    assert type(page.network).__name__ == "WineNet"


def test_a_language_model(follow):
    """A folder with the model's name stands in for the Hub, and holds a tiny one."""
    chats.save_model(pathlib.Path(chats.SMOLLM2))
    _, printed = follow("tutorials/language-model", only_check=True)
    assert "q_proj.lora.a" in printed


def test_an_image_model(follow):
    """So does this one, and three colours stand in for the animals."""
    toys.colour_folder(pathlib.Path("animals"))
    setups.with_json("dinov2_encoder", pathlib.Path("facebook/dinov2-small"))
    _, printed = follow("tutorials/image-model", only_check=True)
    assert re.search(r"classifier\.bias +\| float32\[3\]", printed)


def test_a_sweep(follow):
    _, printed = follow("tutorials/sweep")
    assert [last(run, "step") for run in pathlib.Path("runs/rates").glob("*seed=*")] == [300] * 6
    assert "±" in printed
    assert pathlib.Path("rates.html").exists()


@pytest.mark.filterwarnings("ignore:invalid value encountered in divide")
def test_a_run_that_went_wrong(follow):
    _, printed = follow("tutorials/went-wrong")
    assert "not finite at step 251" in printed
    assert re.search(r"^ *17 \| +nan ", printed, re.MULTILINE)
    assert last("runs/stream", "step") == 300
    assert last("runs/stream", "train/losses/total") < 0.5
