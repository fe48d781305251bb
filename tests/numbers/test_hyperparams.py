"""A setting that the optimizer keeps in its state follows the config, and can be written in one."""

import optax
import pytest

from kauldron_lite import kd, konfig
from kauldron_lite._errors import UserError
from tests import toys

sgd = optax.inject_hyperparams(optax.sgd)


def launch(optimizer, steps, workdir=None, state=None, **fields):
    fields |= {"optimizer": optimizer, "num_train_steps": steps, "workdir": workdir}
    return toys.scalar_trainer([1], **fields).train(state=state)[0]


def halve(ctx):
    old = ctx.state.opt_state
    halved = {"learning_rate": old.hyperparams["learning_rate"] / 2}
    ctx.replace_state(ctx.state.replace(opt_state=old._replace(hyperparams=halved)))


def warnings(capsys):
    return [line for line in capsys.readouterr().out.splitlines() if line.startswith("Warning")]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: x,
        lambda x: kd.optim.partial_updates(kd.optim.named_chain(sgd=x), kd.optim.select("w")),
        lambda x: optax.inject_hyperparams(lambda scale: optax.chain(x, optax.scale(scale)))(1.0),
    ],
    ids=["alone", "wrapped", "nested"],
)
def test_a_changed_config_wins_on_a_resume(wrap, tmp_path, capsys):
    launch(wrap(sgd(0.5)), 1, tmp_path)
    assert launch(wrap(sgd(0.1)), 2, tmp_path).params["w"] == pytest.approx(0.4)
    assert not warnings(capsys)


def test_it_also_wins_over_a_state_in_hand():
    assert launch(sgd(0.1), 2, state=launch(sgd(0.5), 1)).params["w"] == pytest.approx(0.4)


def test_what_a_callback_has_set_resumes_until_the_config_changes(tmp_path, capsys):
    callbacks = {"halve": toys.callback(kd.callbacks.Once(1), on_step_end=halve)}
    launch(sgd(0.5), 1, tmp_path, callbacks=callbacks)
    assert launch(sgd(0.5), 2, tmp_path).params["w"] == 0.25
    assert not warnings(capsys)
    assert launch(sgd(0.125), 3, tmp_path).params["w"] == 0.125
    assert warnings(capsys) == [
        "Warning: `opt_state.hyperparams.learning_rate` was 0.5 in the config and 0.25 in the run. "
        "It is now the config's 0.125."
    ]


def test_a_schedule_goes_on_from_its_count(tmp_path, capsys):
    optimizer = sgd(optax.linear_schedule(0.5, 0.0, 4))
    launch(optimizer, 2, tmp_path)
    assert launch(optimizer, 3, tmp_path).params["w"] == 1 - 0.5 - 0.375 - 0.25
    assert not warnings(capsys)


def test_a_value_of_unknown_origin_stays_and_is_pointed_out(tmp_path, capsys):
    launch(sgd(0.5), 1, tmp_path)
    loader = kd.ckpts.PartialKauldronLoader(workdir=tmp_path, new_to_old={"opt_state": "opt_state"})
    assert launch(sgd(0.1), 1, init_transform=loader).params["w"] == 0.5
    assert "is 0.1 in the config, but stays at the state's 0.5" in warnings(capsys)[0]


def config():
    with konfig.imports():
        import optax

    cfg = konfig.ConfigDict(lr=0.5)
    cfg.optimizer = optax.inject_hyperparams(optax.adam)(cfg.ref.lr, b1=0.25)
    return cfg


def settings(cfg):
    found = konfig.resolve(cfg)["optimizer"].init({}).hyperparams
    return [found[name] for name in ("learning_rate", "b1", "b2")]


def test_it_is_written_shown_saved_and_overridden_like_any_call():
    cfg = config()
    assert settings(cfg) == [0.5, 0.25, 0.999]
    assert repr(cfg.optimizer) == "optax.inject_hyperparams(optax.adam)(cfg.ref.lr, b1=0.25)"
    saved = cfg.to_json()
    assert settings(konfig.ConfigDict.from_json(saved)) == settings(cfg)
    texts = {"optimizer.learning_rate": "0.125", "optimizer.b1": "0.5", "optimizer.b2": "0.75"}
    konfig.apply_overrides(cfg, {path: konfig.FlagText(x) for path, x in texts.items()})
    assert settings(cfg) == [0.125, 0.5, 0.75]
    assert ("optimizer.b1", "0.25", "0.5") in konfig.differences(saved, cfg.to_json())


def test_mistakes_in_it_are_named():
    cfg = config()
    with pytest.raises(UserError, match=r"Did you mean 'cfg\.optimizer\.eps_root'"):
        konfig.apply_overrides(cfg, {"optimizer.eps_rot": 0.1})
    cfg.optimizer.eps_rot = 0.1
    with pytest.raises(
        UserError, match=r"\(optax\.adam\) has no argument 'eps_rot'\. Did you mean"
    ):
        konfig.resolve(cfg)
    with pytest.raises(UserError, match="A dict in a config cannot be called"):
        cfg()
