"""The parts that models are made of."""

from model_executor.layers.base import Layer
from model_executor.layers.decoder import Attention, DecoderLayer
from model_executor.layers.dense import GatedMLP, Linear, RMSNorm
from model_executor.layers.encoder import EncoderLayer
from model_executor.layers.moe import ImageMoE, MultimodalMoE, TextMoE
from model_executor.layers.pooling import ClsPooler, Dense, LastPooler, MeanPooler, Pooler
from model_executor.layers.rope import RotaryEmbedding
from model_executor.layers.weight_map import WeightMap

__all__ = [
    "Attention",
    "ClsPooler",
    "DecoderLayer",
    "Dense",
    "EncoderLayer",
    "GatedMLP",
    "ImageMoE",
    "LastPooler",
    "Layer",
    "Linear",
    "MeanPooler",
    "MultimodalMoE",
    "Pooler",
    "RMSNorm",
    "RotaryEmbedding",
    "TextMoE",
    "WeightMap",
]
