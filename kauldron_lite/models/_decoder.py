"""A language model of any family that `from_pretrained` knows."""

import pathlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax import traverse_util

from kauldron_lite import kontext
from kauldron_lite._errors import UserError
from kauldron_lite.models import _decoder_layout
from kauldron_lite.models._architecture import Architecture
from kauldron_lite.models._block import (
    Block,
    Places,
    drop,
    make_norm,
    matrix_init,
    split_by_row,
    turns_at,
)
from kauldron_lite.models._hub_model import HubModel
from kauldron_lite.models._kernels import compute_dtype, keep_gradients_apart, slots_from
from kauldron_lite.models._tensors import Tensors
from kauldron_lite.nn import Identity

AUTO = "auto"
_NO_WINDOW = np.iinfo(np.int32).max


class Decoder(HubModel):
    """Predicts each next token. `kd.nn.from_pretrained` makes one, and describes its fields.

    One block is compiled and scanned, so its weights have a first axis of layers.
    """

    arch: Architecture
    fused_attention: bool = True
    tokens: kontext.Key = kontext.REQUIRED
    segment_ids: kontext.Key = None

    def __kontext_keys__(self) -> dict[str, Any]:
        if self.segment_ids == AUTO:
            return {"tokens": self.tokens, "batch": "batch"}
        return {"tokens": self.tokens, "segment_ids": self.segment_ids}

    @nn.compact
    def __call__(
        self,
        tokens: jax.Array,
        segment_ids: jax.Array | None = None,
        *,
        batch: Any = None,
        start: Any = 0,
        cache_size: int = 0,
    ) -> dict[str, jax.Array]:
        """The `logits`, and the `hidden` states and `head` whose product they are.

        Args:
            tokens: Integers `[batch, length]`, or `[batch, n, length]` for groups such as pairs.
            segment_ids: Of that shape too. Each run of one number is a text of its own.
            batch: If it has `segment_ids`, they are used. The trainer passes it.
            start: How many tokens came before, in every row or in each.
            cache_size: If not 0, the collection "cache" holds up to this many tokens a row.
        """
        arch, dtype = self.arch, compute_dtype() or jnp.float32
        if batch is not None:
            segment_ids = kontext.get_by_path(batch, "segment_ids", None)
        self._check(tokens, segment_ids, cache_size)
        shape = tokens.shape
        tokens, segment_ids = jax.tree.map(
            lambda x: x.reshape(-1, shape[-1]), (tokens, segment_ids)
        )
        positions = slots_from(start, tokens.shape[1])
        is_known = (tokens >= 0) & (tokens < arch.vocab_size)
        if cache_size:
            is_known &= (positions >= 0) & (positions < cache_size)
        if segment_ids is not None:
            positions = _positions_in(segment_ids)

        # A compiled step cannot raise. It stops at the first NaN, and names the layer.
        poison = Identity(name="tokens_are_in_the_vocabulary")(jnp.where(is_known, 0, jnp.nan))
        embed = self._table(arch.vocab_size, arch.name("embed_tokens"))
        x = embed(tokens).astype(jnp.float32) + poison[..., None]
        if arch.is_gemma:
            x *= arch.hidden_size**0.5
        if arch.is_gpt2:
            x += self._table(arch.max_positions, "wpe")(positions)
        x = drop(self, x, arch.embedding_dropout)

        layers = self._scanned_block()(
            arch,
            dtype,
            self.fused_attention,
            segment_ids is not None,
            cache_size,
            name=arch.name("layers"),
        )
        windows = np.array([window or _NO_WINDOW for window in arch.windows], np.int32)
        kinds = sorted(set(arch.frequencies))
        ropes = np.array([kinds.index(kind) for kind in arch.frequencies], np.int32)
        x, _ = layers(x, Places(start, positions, turns_at(positions, kinds)), windows, ropes)

        hidden = make_norm(arch, dtype, arch.name("norm"))(split_by_row(x)).reshape(*shape, -1)
        head = embed if arch.tied_head else self._table(arch.vocab_size, "lm_head")
        logits = head.attend(hidden)
        return {"logits": logits, "hidden": hidden, "head": head.embedding}

    @nn.nowrap
    def _scanned_block(self) -> Any:
        # A scan keeps every intermediate for the backward pass, casts of its weights included.
        # So even without `remat`, only the outputs of the dense layers are kept.
        policy = None if self.remat else jax.checkpoint_policies.dots_with_no_batch_dims_saveable
        return nn.scan(
            nn.remat(Block, prevent_cse=False, policy=policy),
            variable_axes={True: 0},
            split_rngs={True: True},
            in_axes=(nn.broadcast, 0, 0),
            metadata_params={nn.PARTITION_NAME: None},
            check_constancy_invariants=False,
        )

    @nn.nowrap
    def _table(self, rows: int, name: str) -> nn.Embed:
        shape = (rows, self.arch.hidden_size)
        return nn.Embed(
            *shape,
            param_dtype=self.arch.param_dtype,
            embedding_init=matrix_init(self.arch.init_std, shape, split_axis=0),
            promote_dtype=keep_gradients_apart,  # type: ignore[arg-type]
            name=name,
        )

    @nn.nowrap
    def _check(self, tokens: Any, segment_ids: Any, cache_size: int) -> None:
        arch, name, ranks = self.arch, self.origin.source, (2,) if cache_size else (2, 3)
        if tokens.ndim not in ranks or not jnp.issubdtype(tokens.dtype, jnp.integer):
            shape = f"{tokens.dtype}{list(tokens.shape)}"
            raise UserError(f"{name} takes integers [batch, length], not {shape}.")
        if segment_ids is not None and segment_ids.shape != tokens.shape:
            shapes = f"{list(segment_ids.shape)}, and its tokens {list(tokens.shape)}"
            raise UserError(f"The segment_ids of {name} are {shapes}. They must match.")
        if segment_ids is not None and cache_size:
            raise UserError("A cache holds one text a row, so it takes no segment_ids.")
        if arch.is_gpt2 and (length := max(tokens.shape[-1], cache_size)) > arch.max_positions:
            raise UserError(f"{length} tokens are more than the {arch.max_positions} of {name}.")
        if not isinstance(tokens, jax.core.Tracer):
            values = np.asarray(tokens)
            if (wrong := values[(values < 0) | (values >= arch.vocab_size)]).size:
                size = arch.vocab_size
                raise UserError(f"The token {wrong[0]} is not in {name}'s vocabulary of {size}.")

    @property
    def stop_tokens(self) -> tuple[int, ...]:
        """The tokens at which the model's own files say that a text ends."""
        return self.origin.stop_tokens

    @nn.nowrap
    def _variables_in(self, tensors: Tensors, specs: Any) -> dict[str, Any]:
        return {"params": _decoder_layout.load(self.arch, tensors, specs["params"])}

    @nn.nowrap
    def export_params(self, params: Any, layout: str) -> dict[str, np.ndarray]:
        """The tensors of the family's class in `transformers`."""
        return _decoder_layout.to_tensors(self.arch, params)

    @nn.nowrap
    def export_files(self, layout: str) -> dict[str, str | bytes]:
        """The config, and the source's tokenizer, chat template and settings for generation."""
        return self.origin.files(self.arch.param_dtype)

    @nn.nowrap
    def import_params(self, tensors: Any, layout: str, folder: pathlib.Path) -> dict[str, Any]:
        """The weights in another folder, by dotted path."""
        specs = jax.eval_shape(self.clone().init, jax.random.key(0), np.zeros((1, 1), np.int32))
        params = self._variables_in(Tensors.of_model(folder), nn.unbox(specs))["params"]
        return traverse_util.flatten_dict(params, sep=".")

    @nn.nowrap
    def hub_modules(self, layer: str) -> list[str]:
        """The modules of `transformers` that make up the layer at a dotted path."""
        return _decoder_layout.modules(self.arch, layer)

    @property
    def peft_config(self) -> dict[str, Any]:
        """What the config of PEFT's adapters says of their base model."""
        return super().peft_config | {"fan_in_fan_out": self.arch.is_gpt2}


def _positions_in(segment_ids: jax.Array) -> jax.Array:
    """How far each token is from the last change of `segment_ids`."""
    slots = jnp.arange(segment_ids.shape[1])
    is_first = segment_ids != jnp.roll(segment_ids, 1, axis=1)
    return slots - jax.lax.cummax(jnp.where(is_first, slots, 0), axis=1)
