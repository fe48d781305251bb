"""What the kill test does to its run, for refused updates and both kinds of rewind."""

import jax

from kauldron_lite import kd

PERIOD = 500


def digits_with_a_bad_image():
    digits = kd.data.loaders.Digits(split="train")()
    image, label = digits["image"].astype("float32"), digits["label"].copy()
    image[0], label[0] = image[0] * 300, (label[0] + 1) % 10
    return {"image": image, "label": label}


class Troubles(kd.callbacks.Callback):
    """Once in each period it ruins the weights, and once it asks to go back."""

    when = kd.callbacks.EveryNSteps(10)

    def on_step_end(self, ctx):
        is_new = all(rewind.from_step < ctx.step for rewind in ctx.rewinds)
        if is_new and ctx.step % PERIOD == 230:
            params = jax.tree.map(lambda x: -10 * x, ctx.state.params)
            ctx.replace_state(ctx.state.replace(params=params))
        elif is_new and ctx.step % PERIOD == 470:
            ctx.request_rewind(ctx.step - 70, skip_batches=3)
