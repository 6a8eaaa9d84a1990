"""The parts that models are made of."""

from model_executor.layers.base import Layer
from model_executor.layers.decoder import Attention, DecoderLayer
from model_executor.layers.dense import GatedMLP, Linear, RMSNorm
from model_executor.layers.moe import ImageMoE, MultimodalMoE, TextMoE
from model_executor.layers.rope import RotaryEmbedding
from model_executor.layers.weight_map import WeightMap

__all__ = [
    "Attention",
    "DecoderLayer",
    "GatedMLP",
    "ImageMoE",
    "Layer",
    "Linear",
    "MultimodalMoE",
    "RMSNorm",
    "RotaryEmbedding",
    "TextMoE",
    "WeightMap",
]
