"""Whole networks for images, sound and sequences, against PyTorch, and quantised ones against ONNX Runtime.

It needs scripts/requirements-exports.txt. With TELEGPU_TEST_SEEDED=1 nothing is downloaded, and all weights are seeded.
"""

import copy
import json
import os

import numpy as np
import onnx
import onnxruntime
import pytest
import timm
import torch
import torchvision
import transformers
from conftest import Refused, sample
from huggingface_hub import hf_hub_download
from onnxruntime import quantization
from torch import nn

IS_SEEDED = bool(os.environ.get("TELEGPU_TEST_SEEDED"))
TOKENS = 1000

pytestmark = pytest.mark.filterwarnings("ignore")


class First(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x)[0]


def from_the_hub(kind, name, config):
    return kind(config) if IS_SEEDED else kind.from_pretrained(name)


def with_statistics(model, images):
    """Gives seeded batch norms the statistics of real activations, without which those would fade."""
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
    model.train()(images)
    return model


def block(channels, filters, stride=1, activation=nn.ReLU):
    return nn.Sequential(nn.Conv2d(channels, filters, 3, stride, 1, bias=False), nn.BatchNorm2d(filters), activation())


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.top, self.middle = block(3, 16), block(16, 32)
        self.bottom = nn.Sequential(nn.Conv2d(32, 64, 3, padding=2, dilation=2), nn.GroupNorm(8, 64), nn.SiLU())
        self.up, self.joined = nn.ConvTranspose2d(64, 32, 2, 2), block(64, 32, activation=nn.LeakyReLU)
        last = nn.Conv2d(48, 16, 3, padding=1, padding_mode="reflect")
        self.head = nn.Sequential(last, nn.InstanceNorm2d(16, affine=True), nn.PReLU(16), nn.Conv2d(16, 3, 1))

    def forward(self, x):
        top = self.top(x)
        middle = self.middle(nn.functional.max_pool2d(top, 2))
        joined = self.joined(torch.cat([self.up(self.bottom(nn.functional.avg_pool2d(middle, 2))), middle], 1))
        return self.head(torch.cat([nn.functional.interpolate(joined, scale_factor=2.0, mode="bilinear"), top], 1))


class Detector(nn.Module):
    """Gives a box and four scores for each cell of two grids, as YOLO does."""

    def __init__(self):
        super().__init__()
        self.fine = nn.Sequential(*(block(*widths, 2, nn.SiLU) for widths in [(3, 16), (16, 32), (32, 32)]))
        self.coarse = block(32, 32, 2, nn.SiLU)
        self.heads = nn.ModuleList(nn.Conv2d(64, 8, 1) for _ in range(2))

    def forward(self, x):
        fine = self.fine(x)
        coarse = self.coarse(fine)
        pyramid = torch.cat([coarse, nn.functional.max_pool2d(coarse, 5, 1, 2)], 1)
        merged = torch.cat([nn.functional.interpolate(coarse, scale_factor=2.0), fine], 1)
        found = []
        for head, features, stride in zip(self.heads, [merged, pyramid], [8, 16], strict=True):
            rows, columns = (torch.arange(extent) for extent in features.shape[2:])
            cells = torch.stack(torch.meshgrid(columns, rows, indexing="xy")).to(x.dtype)
            offsets, sizes, scores = head(features).sigmoid().split([2, 2, 4], 1)
            centers, halves = (cells + offsets) * stride, (2 * sizes) ** 2 * stride
            found.append(torch.cat([centers - halves, centers + halves, scores], 1).flatten(2))
        return torch.cat(found, 2).transpose(1, 2)


class Detections(nn.Module):
    def __init__(self, detector):
        super().__init__()
        self.detector = detector

    def forward(self, x):
        boxes, scores = self.detector(x)[0].split(4, 1)
        scores, labels = scores.max(1)
        found = torch.cat([boxes, scores[:, None], labels[:, None].to(x.dtype)], 1)[scores > 0.6]
        return found[torchvision.ops.nms(found[:, :4], found[:, 4], 0.3)]


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(TOKENS, 32), nn.Linear(24, 5)
        self.lstm, self.gru = nn.LSTM(32, 48, 2, batch_first=True, bidirectional=True), nn.GRU(96, 24, batch_first=True)

    def forward(self, x):
        return self.head(self.gru(self.lstm(self.table(x))[0])[0])


def resnet():
    model = timm.create_model("resnet18.a1_in1k", pretrained=not IS_SEEDED, zero_init_last=False)
    return model, torch.randn(2, 3, 160, 160)


def vit():
    model = from_the_hub(
        transformers.ViTForImageClassification, "google/vit-base-patch16-224", transformers.ViTConfig()
    )
    return First(model), torch.randn(2, 3, 224, 224)


def whisper():
    model = from_the_hub(transformers.WhisperModel, "openai/whisper-tiny", transformers.WhisperConfig())
    return First(model.encoder), torch.randn(2, 80, 3000) / 2


def mobilenet():
    images = torch.randn(4, 3, 128, 128)
    return with_statistics(torchvision.models.mobilenet_v3_large(), images), images


def unet():
    images = torch.randn(2, 3, 48, 64)
    return with_statistics(UNet(), images), images


def detector():
    images = torch.randn(2, 3, 160, 128)
    return with_statistics(Detector(), images), images


def deberta():
    sizes = {
        "vocab_size": TOKENS,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
    }
    positions = {
        "relative_attention": True,
        "position_buckets": 16,
        "pos_att_type": ["p2c", "c2p"],
        "position_biased_input": False,
    }
    config = transformers.DebertaV2Config(**sizes, **positions, conv_kernel_size=3, norm_rel_ebd="layer_norm")
    return First(transformers.DebertaV2Model(config)), torch.randint(TOKENS, (2, 40))


def lstm():
    return Tagger(), torch.randint(TOKENS, (2, 30))


def export(model, example, folder, exporter="torchscript", opset=None):
    axes = {0: "batch"} if example.is_floating_point() else {0: "batch", 1: "tokens"}
    options = {"dynamic_shapes": [axes]} if exporter == "dynamo" else {"dynamic_axes": {"x": axes}, "dynamo": False}
    path = folder / "model.onnx"
    torch.onnx.export(model, (example,), path, input_names=["x"], output_names=["y"], opset_version=opset, **options)
    return path


def distance(result, expected):
    assert result.shape == expected.shape
    return np.linalg.norm(result.astype(np.float64) - expected) / np.linalg.norm(expected)


NETWORKS = [resnet, vit, whisper, mobilenet, unet, detector, deberta, lstm]
# PyTorch's newer exporter takes several times as long. It unrolls an LSTM for one length.
EXPORTS = [(network, "torchscript") for network in NETWORKS] + sample(
    [(network, "dynamo") for network in NETWORKS[:-1]], 2
)


@pytest.mark.parametrize(("network", "exporter"), EXPORTS)
def test_f32_is_as_pytorch_and_f16_within_twice_its_error(desk, network, exporter):
    torch.manual_seed(0)
    model, example = network()
    path = export(model.eval().requires_grad_(False), example, desk.folder, exporter)
    x = example[:1] if example.is_floating_point() else torch.cat([example, example[:1]])[:, 3:]
    expected = model(x).numpy()
    for flags in [[], ["--no-fuse"]]:
        assert distance(desk.run(path, {"x": x.numpy()}, *flags)["y"], expected) < 5e-5
    theirs = copy.deepcopy(model).half()(x.half() if x.is_floating_point() else x).numpy()
    assert distance(desk.run(path, {"x": x.numpy()}, "--precision=f16")["y"], expected) <= 2 * distance(
        theirs, expected
    )

    nodes = json.loads(desk.telegpu("inspect", path, "--precision=f16", "--format=json"))["written"]
    assert {node["dtype"] for node in nodes if node["op"] in ["Conv", "ConvTranspose", "Attention", "LSTM"]} == {"f16"}
    if network in [vit, whisper]:
        assert "Softmax" not in {node["op"] for node in nodes}
    for file in desk.folder.iterdir():
        file.unlink()


@pytest.mark.parametrize("opset", [7, 9, 10, 11])
def test_older_opsets(desk, opset):
    torch.manual_seed(0)
    # PyTorch cannot write an Upsample in opset 7.
    enlarge = nn.Upsample(scale_factor=2.0) if opset > 7 else nn.ConvTranspose2d(8, 8, 2, 2)
    layers = [block(3, 8, activation=nn.ReLU6), nn.MaxPool2d(2), enlarge, nn.ZeroPad2d(1), nn.AvgPool2d(3, 2, 1)]
    model, x = (
        nn.Sequential(*layers, nn.Flatten(), nn.Dropout(), nn.Linear(288, 5), nn.Softmax(1)).eval(),
        torch.randn(2, 3, 10, 10),
    )
    path = export(model.requires_grad_(False), x, desk.folder, opset=opset)
    assert distance(desk.run(path, {"x": x.numpy()})["y"], model(x).numpy()) < 1e-5


@pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
def test_corners_are_aligned_as_in_pytorch_where_a_scale_gives_a_fraction(desk, exporter):
    model = nn.Upsample(scale_factor=(0.5, 1.5), mode="bilinear", align_corners=True).eval()
    x = torch.randn(2, 3, 9, 7)
    path = export(model, x, desk.folder, exporter)
    assert distance(desk.run(path, {"x": x.numpy()})["y"], model(x).numpy()) < 1e-6


def test_a_detector_gives_the_boxes_that_its_nms_keeps(desk):
    torch.manual_seed(0)
    model, images = detector()
    model = Detections(model).eval().requires_grad_(False)
    path = export(model, images, desk.folder)
    counts = set()
    for x in [images[:1], images[1:], 0 * images[:1]]:
        expected = model(x).numpy()
        np.testing.assert_allclose(desk.run(path, {"x": x.numpy()})["y"], expected, rtol=1e-4, atol=1e-4)
        counts.add(len(expected))
    assert len(counts) == 3


def by_onnxruntime(path, inputs):
    """Its fused kernels for quantised models round otherwise, and on some CPUs they saturate."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.x64quantprecision", "1")
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"]).run(None, inputs)[0]


def assert_as_onnxruntime(desk, quantized, original, requests):
    """A last bit can tip one rounding, and later layers then round afresh. Without that, all integers are the same."""
    errors = []
    for inputs in requests:
        expected = by_onnxruntime(quantized, inputs)
        (result,) = desk.run(quantized, inputs).values()
        errors.append(distance(result, expected))
        assert errors[-1] < 1.5 * distance(by_onnxruntime(original, inputs), expected)
    assert np.median(errors) < 1e-5, errors


def test_a_dynamically_quantised_encoder(desk):
    torch.manual_seed(0)
    texts = torch.randint(TOKENS, 30000, (9, 1, 5))
    if IS_SEEDED:
        config = transformers.BertConfig(hidden_size=384, intermediate_size=1536, num_hidden_layers=6)
        original, quantized = (
            export(First(transformers.BertModel(config)).eval(), texts[0], desk.folder),
            desk.folder / "q.onnx",
        )
        quantization.quantize_dynamic(original, quantized)
        requests = [{"x": ids} for ids in texts.numpy()]
    else:
        original, quantized = (
            hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}.onnx") for name in ["model", "model_quantized"]
        )
        requests = [
            {"input_ids": ids, "attention_mask": 0 * ids + 1, "token_type_ids": 0 * ids} for ids in texts.numpy()
        ]
    assert_as_onnxruntime(desk, quantized, original, requests)


@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
def test_a_quantised_network_of_convolutions(desk, form):
    class Calibration(quantization.CalibrationDataReader):
        def get_next(self):
            return next(batches, None)

    torch.manual_seed(0)
    x = torch.randn(2, 3, 32, 32)
    model = nn.Sequential(
        block(3, 16), nn.MaxPool2d(2), block(16, 32, 2), nn.Flatten(), nn.Linear(2048, 100, bias=False)
    )
    original, quantized, batches = (
        export(model.eval(), x, desk.folder),
        desk.folder / "q.onnx",
        iter([{"x": x.numpy()}]),
    )
    if form == "dynamic":
        quantization.quantize_dynamic(original, quantized, weight_type=quantization.QuantType.QUInt8)
    else:
        quantization.quantize_static(
            original, quantized, Calibration(), quantization.QuantFormat[form], per_channel=True
        )
    assert_as_onnxruntime(desk, quantized, original, [{"x": image} for image in torch.randn(5, 1, 3, 32, 32).numpy()])
    if form == "dynamic":
        (in_f16,) = desk.run(quantized, {"x": x.numpy()}, "--precision=f16").values()
        expected = by_onnxruntime(quantized, {"x": x.numpy()})
        assert distance(in_f16, expected) < 1.5 * distance(by_onnxruntime(original, {"x": x.numpy()}), expected)


def test_onnxruntimes_own_quantised_operators_are_refused_with_the_form_to_use(desk):
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 18, "com.microsoft": 1]>
        g (uint8[4] x, float scale, uint8 zero) => (uint8[4] y) {
            y = com.microsoft.QLinearSigmoid(x, scale, zero, scale, zero)
        }""")
    with pytest.raises(Refused, match="QLinearSigmoid.*QDQ form"):
        desk.operations(model)
