"""Architectures with their weight layouts, LoRA and generation. They are public as `kd.nn.*`."""

from kauldron_lite.models._chatbot import Chatbot as Chatbot
from kauldron_lite.models._classifiers import ConvNet as ConvNet
from kauldron_lite.models._classifiers import Mlp as Mlp
from kauldron_lite.models._gpt2 import Gpt2 as Gpt2
from kauldron_lite.models._lora import Lora as Lora
from kauldron_lite.models._patches import PatchifyEmbed as PatchifyEmbed
from kauldron_lite.models._patches import VitAutoEncoder as VitAutoEncoder
from kauldron_lite.models._pretrained import from_pretrained as from_pretrained
from kauldron_lite.models._sampler import Sampler as Sampler
from kauldron_lite.models._tokenizers import Detokenize as Detokenize
from kauldron_lite.models._tokenizers import Tokenize as Tokenize
from kauldron_lite.models._transformer import (
    ImprovedMultiHeadDotProductAttention as ImprovedMultiHeadDotProductAttention,
)
from kauldron_lite.models._transformer import LearnedEmbedding as LearnedEmbedding
from kauldron_lite.models._transformer import ParallelAttentionBlock as ParallelAttentionBlock
from kauldron_lite.models._transformer import PostNormBlock as PostNormBlock
from kauldron_lite.models._transformer import PreNormBlock as PreNormBlock
from kauldron_lite.models._transformer import TransformerMLP as TransformerMLP
from kauldron_lite.models._vit import Vit as Vit
from kauldron_lite.models._vit import VitEncoder as VitEncoder
