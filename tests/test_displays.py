"""What IPython shows of a config, a trainer and a state."""

from xml.etree import ElementTree

import jax
import ml_collections
import numpy as np
import pytest
from IPython.core.formatters import DisplayFormatter

from kauldron_lite import kd, konfig
from tests import toys

MARKUP = "<script>1 & 2</script>"


def show(value):
    """The plain text, and the text that a browser would show."""
    bundle, _ = DisplayFormatter().format(value)
    page = ElementTree.fromstring(bundle["text/html"].replace("<details open>", "<details>"))
    assert page.find(".//script") is None
    return bundle["text/plain"], "".join(page.itertext())


def test_a_config_reads_as_it_was_written():
    with konfig.mock_modules():
        cfg = kd.nn.Mlp([32], inputs=MARKUP, dropout=np.float32)
    cfg.num_classes = cfg.ref.width
    cfg[MARKUP] = ml_collections.ConfigDict({"mean": np.full((300, 2), 0.125)})
    for text in show(cfg):
        assert text.startswith("kd.nn.Mlp(")
        for part in "[32]", f"inputs='{MARKUP}'", "numpy.float32", "num_classes=cfg.ref.width":
            assert part in text
        assert f"{MARKUP}={{'mean': float64[300, 2]}}" in text


def test_a_config_without_end_is_cut_short():
    cfg = konfig.ConfigDict(numbers=list(range(10_000)), words="a" * 10_000)
    for text in show(cfg):
        assert "99,\n" in text
        assert text.count("…") == 2
        assert len(text) < 2000
    cfg = konfig.ConfigDict()
    cfg.itself = cfg
    assert all("{'itself': {…}}" in text for text in show(cfg))


def test_a_trainer_shows_what_was_chosen(tmp_path):
    trainer = toys.trainer(
        seed=7,
        workdir=tmp_path,
        model=toys.Mlp(width=5),
        eval_ds=toys.pipeline(),
        evals={"test": kd.evals.Evaluator(run=kd.evals.EveryNSteps(3))},
        aux={MARKUP: jax.numpy.full((40, 2), 0.125)},
    )
    for text in show(trainer):
        assert "model=Mlp(width=5)" in text
        assert "Evaluator(name='test', run=EveryNSteps(n=3))" in text
        assert f"{{'{MARKUP}': float32[40, 2]}}" in text
        assert text.count("seed=7") == text.count(repr(str(tmp_path))) == 1
        assert not any(part in text for part in ("trainstep", "log_metrics_every", " at 0x"))


def test_a_resolved_trainer_shows_its_config():
    with konfig.imports():
        import optax

        from kauldron_lite import kd

    cfg = kd.train.Trainer(model=toys.Mlp(), train_ds=toys.pipeline(), optimizer=optax.sgd(0.25))
    for text in show(konfig.resolve(cfg).replace(seed=3)):
        assert "optimizer=optax.sgd(0.25)" in text
        assert "seed=3" in text


def test_a_state_shows_shapes_and_no_values():
    params = {MARKUP: np.full((30, 40), 0.125, np.float32), "head": {"bias": np.zeros(3, np.int8)}}
    state = kd.train.TrainState(
        step=jax.numpy.int32(9), params=params, collections={}, opt_state=None
    )
    text, page = show(state)
    assert text == "<TrainState at step 9; params: 1,203 values in 2 arrays>"
    assert MARKUP in page
    assert "float32[30, 40]" in page
    assert "head.biasint8[3]" in page
    assert "0.125" not in page
    assert DisplayFormatter().format((state, 1))[0]["text/plain"] == f"({text}, 1)"


@pytest.mark.parametrize("kind", ["specs", "donated"])
def test_a_state_without_values_can_be_shown(kind):
    trainer = toys.scalar_trainer([1.0])
    state = trainer.state_specs if kind == "specs" else trainer.init_state()
    if kind == "donated":
        trainer.trainstep.step(state, next(iter(trainer.train_ds)))
    for text in show(state):
        assert "params: 1 value in 1 array" in text
        assert ("donated to a step" in text) == (kind == "donated")
