"""The parts that models are made of."""

from model_executor.core.batch import Batch
from model_executor.core.cache_spec import PAGE_SIZE, Pages, State
from model_executor.kernels.activation import Activation
from model_executor.kernels.packed import Packed
from model_executor.kernels.rope import Rotation
from model_executor.layers.attention import Attention, PagedAttention
from model_executor.layers.base import Layer, parameter, product, upload
from model_executor.layers.decoder import DecoderLayer
from model_executor.layers.delta_net import GatedDeltaNet
from model_executor.layers.dense import MLP, GatedMLP, Linear
from model_executor.layers.encoder import EncoderLayer
from model_executor.layers.gated_attention import GatedAttention
from model_executor.layers.joint_norm_attention import JointNormAttention
from model_executor.layers.latent_attention import LatentAttention
from model_executor.layers.moe import ImageMoE, MultimodalMoE, TextMoE
from model_executor.layers.norms import LayerNorm, OffsetRMSNorm, RMSNorm, WeightlessRMSNorm
from model_executor.layers.pooling import ClsPooler, Dense, LastPooler, MeanPooler, Pooler
from model_executor.layers.positions import LearnedPositions, RotaryEmbedding, RotaryEmbeddings
from model_executor.layers.sandwich import SandwichLayer
from model_executor.layers.scaled_sandwich import ScaledSandwichLayer
from model_executor.layers.vision import PatchEmbedding, VisionBlock, VisionBlocks, VisionLinear, grid_rotation
from model_executor.weights.quantization import Packable
from model_executor.weights.schemes import Scheme
from model_executor.weights.sharding import Shard, keep_slices
from model_executor.weights.slots import Cut
from model_executor.weights.weight_map import WeightMap

__all__ = [
    "MLP",
    "PAGE_SIZE",
    "Activation",
    "Attention",
    "Batch",
    "ClsPooler",
    "Cut",
    "DecoderLayer",
    "Dense",
    "EncoderLayer",
    "GatedAttention",
    "GatedDeltaNet",
    "GatedMLP",
    "ImageMoE",
    "JointNormAttention",
    "LastPooler",
    "LatentAttention",
    "Layer",
    "LayerNorm",
    "LearnedPositions",
    "Linear",
    "MeanPooler",
    "MultimodalMoE",
    "OffsetRMSNorm",
    "Packable",
    "Packed",
    "PagedAttention",
    "Pages",
    "PatchEmbedding",
    "Pooler",
    "RMSNorm",
    "RotaryEmbedding",
    "RotaryEmbeddings",
    "Rotation",
    "SandwichLayer",
    "ScaledSandwichLayer",
    "Scheme",
    "Shard",
    "State",
    "TextMoE",
    "VisionBlock",
    "VisionBlocks",
    "VisionLinear",
    "WeightMap",
    "WeightlessRMSNorm",
    "grid_rotation",
    "keep_slices",
    "parameter",
    "product",
    "upload",
]
