"""From images to one token a patch, and back."""

import math

import einops
import jax
from flax import linen as nn

from kauldron_lite import kontext
from kauldron_lite._errors import UserError, require_sizes


class PatchifyEmbed(nn.Module):
    """Turns an image into one token for each patch. An edge too narrow for a patch is cut off.

    Attributes:
        patch_size: `(height, width)` of a patch, or one number for both.
        hidden_size: The width of a token.
    """

    patch_size: int | tuple[int, int]
    hidden_size: int

    def __post_init__(self) -> None:
        require_sizes(self, "patch_size", "hidden_size")
        super().__post_init__()

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        """Returns the tokens `[..., patches, hidden_size]`, row by row.

        Args:
            images: `[..., height, width, channels]`.
        """
        h, w = (self.patch_size,) * 2 if isinstance(self.patch_size, int) else self.patch_size
        if images.ndim < 3 or images.shape[-3] < h or images.shape[-2] < w:
            raise UserError(f"No patch of {h}×{w} fits images of shape {list(images.shape)}.")
        images = images[..., : images.shape[-3] // h * h, : images.shape[-2] // w * w, :]
        patches = einops.rearrange(images, "... (y h) (x w) c -> ... (y x) h w c", h=h, w=w)
        dtype = images.dtype if jax.dtypes.issubdtype(images.dtype, jax.numpy.floating) else None
        return nn.DenseGeneral(self.hidden_size, (-3, -2, -1), dtype=dtype, name="patchifier")(
            patches
        )


class VitAutoEncoder(nn.Module):
    """Reconstructs an image from an encoder's tokens. Each gives the next stretch of the pixels.

    Attributes:
        encoder: A module from images to tokens `[..., tokens, width]`.
        image: The key of the images.
    """

    encoder: nn.Module
    image: kontext.Key = kontext.REQUIRED

    @nn.compact
    def __call__(self, image: jax.Array) -> dict[str, jax.Array]:
        """Returns the reconstruction under "image", in the shape of the input.

        Args:
            image: `[..., height, width, channels]`.
        """
        tokens = self.encoder(image)
        size, rest = divmod(math.prod(image.shape[-3:]), tokens.shape[-2])
        if rest:
            raise UserError(
                f"{tokens.shape[-2]} tokens cannot share an image of {list(image.shape[-3:])}."
            )
        return {"image": nn.Dense(size, name="decoder")(tokens).reshape(image.shape)}
