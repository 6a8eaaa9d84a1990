"""Writes tests/data/quantized with the libraries that define the formats: `python -m tests.support.makers`.

It needs compressed-tensors 0.21, gptqmodel 7.6 and nvidia-modelopt 0.49, which the tests do not. Each file holds a tiny
random model's quantised matrices, the library's `quantization_config`, and a digest of the weights that it makes of
them. Arguments choose some of the files.
"""

import hashlib
import json
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn

from tests.support import tiny

FOLDER = Path(__file__).parents[1] / "data" / "quantized"
#: ERNIE's first layer is dense, and its second has routed and shared experts.
SIZES = {"num_hidden_layers": 2, "intermediate_size": 64, "moe_intermediate_size": 32, "moe_num_experts": 2}
PER_TOKEN = {"strategy": "token", "dynamic": True}
FP4 = {"type": "float", "num_bits": 4}
NVFP4 = {**FP4, "strategy": "tensor_group", "group_size": 16, "scale_dtype": torch.float8_e4m3fn}
COMPRESSED = {  # the weights' options, and the activations'
    "int4": ({"num_bits": 4, "group_size": 32}, None),
    "int4-zeros": ({"num_bits": 4, "group_size": 32, "symmetric": False}, None),
    "int8": ({"group_size": 32}, None),
    "w8a8": ({"strategy": "channel"}, PER_TOKEN),
    "fp8-tensor": ({"type": "float", "strategy": "tensor"}, {"type": "float", "strategy": "tensor"}),
    "fp8-channel": ({"type": "float", "strategy": "channel"}, {"type": "float", **PER_TOKEN}),
    "fp8-block": ({"type": "float", "strategy": "block", "block_structure": [32, 32]}, {"type": "float", **PER_TOKEN}),
    "mxfp4": ({**FP4, "strategy": "group", "group_size": 32, "scale_dtype": torch.uint8}, None),
    "nvfp4": (NVFP4, {**NVFP4, "dynamic": "local"}),
}
MODELOPT = {"nvfp4": "NVFP4_DEFAULT_CFG", "fp8": "FP8_DEFAULT_CFG"}
#: The library unpacks these only to bfloat16.
ROUNDED = ("compressed-nvfp4",)
GPTQ = {
    "int4": {"bits": 4, "group_size": 32, "sym": False, "format": "gptq"},
    "int4-v2": {"bits": 4, "group_size": 32, "sym": True, "format": "gptq_v2"},
    "int8": {"bits": 8, "group_size": -1, "sym": True, "format": "gptq"},
}


def digest(weights):
    values = (weights[name].float().add(0.0).contiguous().numpy().tobytes() for name in sorted(weights))  # no -0.0
    return hashlib.sha256(b"".join(values)).hexdigest()


def linears_of(tensors):
    """A Linear for each projection, also for each expert's, under its name in the checkpoint."""
    root, linears = nn.Module(), {}
    for key in filter(lambda key: key.endswith(("_proj.weight", "gate.weight")), tensors):
        name, parent = key.removesuffix(".weight"), root
        *path, last = name.split(".")
        for word in path:
            if not hasattr(parent, word):
                parent.add_module(word, nn.Module())
            parent = getattr(parent, word)
        linears[name] = nn.Linear(*reversed(tensors[key].shape), bias=False, dtype=torch.bfloat16)
        linears[name].weight.data = tensors[key].bfloat16()
        parent.add_module(last, linears[name])
    return root, {name: linear for name, linear in linears.items() if name.endswith("_proj")}


def by_compressed_tensors(tensors, weights, activations):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    root, linears = linears_of(tensors)
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    apply_quantization_config(root, QuantizationConfig(config_groups={"group_0": group}, ignore=["re:.*gate$"]))
    for linear in linears.values():
        rows, columns = shape = (1, 1) if linear.weight_scale.dim() == 1 else linear.weight_scale.shape
        blocks = linear.weight.unflatten(0, (rows, -1)).unflatten(2, (columns, -1))
        overall = None
        if hasattr(linear, "weight_global_scale"):
            overall = linear.weight_global_scale.copy_(generate_gparam(blocks.min(), blocks.max()))
            linear.input_global_scale.fill_(100)
        lowest, highest = blocks.amin((1, 3)), blocks.amax((1, 3))
        scales, zeros = calculate_qparams(lowest, highest, linear.quantization_scheme.weights, overall)
        linear.weight_scale.copy_(scales.view(shape).view_as(linear.weight_scale))
        if hasattr(linear, "weight_zero_point"):
            linear.weight_zero_point.copy_(zeros.view_as(linear.weight_zero_point))
        if hasattr(linear, "input_scale"):
            linear.input_scale.fill_(0.01)
    compressor = ModelCompressor.from_pretrained_model(root)
    compressor.compress_model(root)
    stored = {key: value.clone() for key, value in root.state_dict().items() if "_proj." in key}
    with tempfile.TemporaryDirectory() as folder:
        compressor.update_config(folder)
        config = json.loads(Path(folder, "config.json").read_text())["quantization_config"]
    for linear in linears.values():
        linear.weight_scale.data = linear.weight_scale.float()
    compressor.decompress_model(root)
    return stored, config, {f"{name}.weight": linear.weight for name, linear in linears.items()}


def by_gptqmodel(tensors, options):
    from gptqmodel import QuantizeConfig
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    config, stored, plain = QuantizeConfig(**options, desc_act=False, offload_to_disk=False), {}, {}
    levels = 2**config.bits
    for name, linear in linears_of(tensors)[1].items():
        outputs, inputs = linear.float().weight.shape
        size = inputs if config.group_size == -1 else config.group_size
        scales = (linear.weight.unflatten(1, (-1, size)).abs().amax(2) * 2 / levels).half().float()
        # Random zeros include 0, which borrows from its neighbour when it is stored less one.
        zeros = torch.full_like(scales, levels // 2) if config.sym else torch.randint_like(scales, levels)
        module = TorchLinear(config.bits, config.group_size, config.sym, False, inputs, outputs)
        module.pack_original(linear, scales, zeros, torch.arange(inputs, dtype=torch.int32) // size)
        parts = {kind: getattr(module, kind).clone() for kind in ("qweight", "scales", "g_idx")}
        module.scales = module.scales.float()
        plain[f"{name}.weight"] = module.dequantize_weight().T.clone()
        if options["format"] == "gptq":
            convert_gptq_v2_to_v1_format_module(module, config)
        stored |= {f"{name}.{kind}": part for kind, part in (parts | {"qzeros": module.qzeros}).items()}
    return stored, {key: value for key, value in config.to_dict().items() if key != "meta"}, plain


def by_modelopt(tensors, recipe):
    """Its exporter does not know ERNIE, so it gets each matrix by itself."""
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export.convert_hf_config import convert_hf_quant_config_format
    from modelopt.torch.export.quant_utils import from_quantized_weight, get_quant_config
    from modelopt.torch.export.unified_export_hf import _export_quantized_weight
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    root, linears = linears_of(tensors)
    mtq.quantize(
        root, getattr(mtq, recipe), lambda _: [x(torch.randn(4, x.in_features).bfloat16()) for x in linears.values()]
    )
    own_file, plain = get_quant_config(root), {}
    for name, linear in linears.items():
        shape = linear.weight.shape
        _export_quantized_weight(linear, torch.bfloat16)
        if hasattr(linear, "weight_scale_2"):
            scales = {"scale": linear.weight_scale, "double_scale": linear.weight_scale_2, "block_sizes": {-1: 16}}
            plain[f"{name}.weight"] = NVFP4QTensor(shape, torch.float32, linear.weight).dequantize(**scales)
        else:
            plain[f"{name}.weight"] = from_quantized_weight(linear.weight, linear.weight_scale, "fp8", torch.float32)
    stored = {key: value for key, value in root.state_dict().items() if "_proj." in key and "quantizer" not in key}
    (FOLDER / f"hf_quant_config-{recipe.split('_')[0].lower()}.json").write_text(json.dumps(own_file, indent=2) + "\n")
    return stored, convert_hf_quant_config_format(own_file), plain


@torch.no_grad()
def main():
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        tiny.build("ernie-moe", **SIZES).save_pretrained(folder)
        tensors = {key: value.clone() for key, value in load_file(Path(folder, "model.safetensors")).items()}
    makers = {f"compressed-{name}": partial(by_compressed_tensors, tensors, *x) for name, x in COMPRESSED.items()}
    makers |= {f"gptq-{name}": partial(by_gptqmodel, tensors, options) for name, options in GPTQ.items()}
    makers |= {f"modelopt-{name}": partial(by_modelopt, tensors, recipe) for name, recipe in MODELOPT.items()}
    FOLDER.mkdir(exist_ok=True)
    for name in sys.argv[1:] or makers:
        stored, config, plain = makers[name]()
        notes = {"quantization_config": json.dumps(config), "digest": digest(plain)}
        save_file({key: value.contiguous() for key, value in stored.items()}, FOLDER / f"{name}.safetensors", notes)


if __name__ == "__main__":
    main()
