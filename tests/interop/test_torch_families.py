"""Networks that `transformers` builds from tiny configs: through `from_torch`, and through ONNX."""

import os

import pytest
from support import error, run

import hetu_bn as ht

torch = pytest.importorskip("torch", reason="needs PyTorch")
transformers = pytest.importorskip("transformers", reason="needs transformers")

from torch_checks import check_module, feeds_for, tensors_of  # noqa: E402

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:::torch", "ignore:::transformers"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
]
IMAGE, SOUND = (3, 32, 32), (200,)
ENCODER = dict(hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8)
STAGES = dict(hidden_sizes=[8, 16], depths=[1, 1])
RESNET = dict(model_type="resnet", embedding_size=8, out_indices=[1, 2], **STAGES)
WAVE = dict(ENCODER, conv_dim=[4, 4], conv_stride=[5, 2], conv_kernel=[10, 3], mask_time_prob=0,
            num_conv_pos_embeddings=4, num_conv_pos_embedding_groups=2,
                classifier_proj_size=4)  # fmt: skip
SEQ2SEQ = dict(d_model=8, encoder_layers=1, decoder_layers=1, encoder_attention_heads=2,
               decoder_attention_heads=2, encoder_ffn_dim=8, decoder_ffn_dim=8)  # fmt: skip
# By the model's class: the shape of one sample, and the config.
FAMILIES = {
    "ResNetForImageClassification": (IMAGE, dict(embedding_size=8, **STAGES)),
    "MobileNetV2ForImageClassification": (IMAGE, dict(depth_multiplier=0.1, output_stride=8,
        finegrained_output=False)),
    "EfficientNetForImageClassification": (IMAGE, dict(width_coefficient=0.25,
        depth_coefficient=1.0,
        kernel_sizes=[3, 5], in_channels=[32, 16], out_channels=[16, 24], strides=[1, 2],
        num_block_repeats=[1, 2], expand_ratios=[1, 6], hidden_dim=320)),
    "MobileNetV1ForImageClassification": ((3, 64, 64), dict(depth_multiplier=0.03)),
    "RegNetForImageClassification": (IMAGE, dict(embedding_size=8, groups_width=4, **STAGES)),
    "BitForImageClassification": (IMAGE, dict(embedding_size=8, hidden_sizes=[16, 32],
        depths=[1, 1], num_groups=2, global_padding="same", embedding_dynamic_padding=True)),
    "ConvNextV2ForImageClassification": (IMAGE, dict(num_stages=2, **STAGES)),
    "HGNetV2ForImageClassification": (IMAGE, dict(stem_channels=[3, 4, 4], stage_in_channels=[4],
        stage_mid_channels=[4], stage_out_channels=[8], stage_num_blocks=[1],
        stage_downsample=[False], stage_light_block=[True], stage_kernel_size=[3],
        stage_numb_of_layers=[2], hidden_sizes=[8], depths=[1], use_learnable_affine_block=True)),
    "PoolFormerForImageClassification": (IMAGE, dict(num_encoder_blocks=2, patch_sizes=[7, 3],
        strides=[4, 2], padding=[2, 1], **STAGES)),
    "FocalNetForImageClassification": (IMAGE, dict(embed_dim=8, focal_levels=[2, 2],
        focal_windows=[3, 3], **STAGES)),
    "LevitForImageClassification": ((3, 64, 64), dict(image_size=64, hidden_sizes=[16, 16, 16],
        num_attention_heads=[1, 1, 1], depths=[1, 0, 0], key_dim=[8, 8, 8])),
    "MobileViTForSemanticSegmentation": ((3, 64, 64), dict(hidden_sizes=[4, 4, 4],
        neck_hidden_sizes=[4] * 7, num_attention_heads=2, aspp_out_channels=4, output_stride=16)),
    "MobileViTV2ForImageClassification": ((3, 64, 64), dict(width_multiplier=0.125,
        n_attn_blocks=[1, 0, 0], output_stride=16)),
    "CvtForImageClassification": (IMAGE, dict(embed_dim=[4, 4, 8], num_heads=[1, 1, 2],
        depth=[1, 2, 3], patch_stride=[2, 2, 2])),
    "SwiftFormerForImageClassification": (IMAGE, dict(depths=[2, 1], embed_dims=[8, 8],
        downsamples=[True, True])),
    "ViTForImageClassification": (IMAGE, dict(image_size=32, patch_size=8, **ENCODER)),
    "SwinForImageClassification": (IMAGE, dict(image_size=32, embed_dim=4, depths=[2],
        num_heads=[2], window_size=3)),
    "PvtV2ForImageClassification": (IMAGE, dict(num_encoder_blocks=2, sr_ratios=[2, 1],
        num_attention_heads=[1, 2], **STAGES)),
    "SegformerForSemanticSegmentation": (IMAGE, dict(num_encoder_blocks=2, sr_ratios=[2, 1],
        decoder_hidden_size=4, **STAGES)),
    "UperNetForSemanticSegmentation": (IMAGE, dict(backbone_config=RESNET, hidden_size=4,
        pool_scales=[1, 2], use_auxiliary_head=False)),
    "BeitForSemanticSegmentation": (IMAGE, dict(ENCODER, num_hidden_layers=4, image_size=32,
        patch_size=8, out_indices=[1, 2, 3, 4], pool_scales=[1, 2], use_auxiliary_head=False,
        use_relative_position_bias=True)),
    "GLPNForDepthEstimation": (IMAGE, dict(num_encoder_blocks=2, sr_ratios=[2, 1],
        decoder_hidden_size=4, **STAGES)),
    "DetrForObjectDetection": (IMAGE, dict(backbone_config=RESNET, num_queries=3, **SEQ2SEQ)),
    "Swin2SRForImageSuperResolution": ((3, 8, 8), dict(image_size=8, embed_dim=4, depths=[2],
        num_heads=[2], window_size=4)),
    "SpeechT5HifiGan": ((6, 4), dict(model_in_dim=4, upsample_initial_channel=8,
        upsample_rates=[2, 2], upsample_kernel_sizes=[4, 4], resblock_kernel_sizes=[3],
        resblock_dilation_sizes=[[1, 3]])),
    "Wav2Vec2ForSequenceClassification": (SOUND, WAVE),
    "Wav2Vec2ConformerForSequenceClassification": (SOUND, dict(WAVE, conv_depthwise_kernel_size=3)),
    "HubertForSequenceClassification": (SOUND, dict(WAVE, conv_pos_batch_norm=True)),
    "WhisperForAudioClassification": ((4, 12), dict(num_mel_bins=4, max_source_positions=6,
        classifier_proj_size=4, **SEQ2SEQ)),
    "ASTForAudioClassification": ((12, 8), dict(max_length=12, num_mel_bins=8, patch_size=4,
        time_stride=3, frequency_stride=3, **ENCODER)),
}  # fmt: skip
# PyTorch takes seconds for each trace, so the others wait for ALL_FAMILIES=1.
USUAL = ("ResNet", "EfficientNet", "Levit", "Segformer", "SpeechT5", "Wav2Vec2Conformer")
CHOSEN = [name for name in FAMILIES if name.startswith(USUAL) or os.environ.get("ALL_FAMILIES")]


def build(name):
    """The model without dropout, with weights and statistics as uneven as trained ones."""
    torch.manual_seed(0)
    (shape, settings), kind = FAMILIES[name], getattr(transformers, name)
    config = kind.config_class(**settings)
    for key, value in config.to_dict().items():
        if "drop" in key and isinstance(value, float | list):
            setattr(config, key, [0.0] * len(value) if isinstance(value, list) else 0.0)
    model, x = kind(config), torch.randn(4, *shape)
    with torch.no_grad():
        for key, tensor in model.named_parameters():
            if tensor.ndim > 1:
                tensor.normal_(0, tensor[0].numel() ** -0.5)
            else:
                tensor.normal_(1 if key.endswith("weight") else 0, 0.2)
        norms = {m: m.momentum for m in model.modules() if hasattr(m, "momentum")}
        for layer in norms:
            layer.momentum = 1.0
        model.train()(torch.randn(8, *shape))
        for layer, momentum in norms.items():
            layer.momentum = momentum
    return model.eval(), x


@pytest.mark.parametrize("name", CHOSEN)
def test_inference_a_training_step_and_the_way_back(name):
    model, x = build(name)
    # In float64, so that the tolerance can be one that no mistake stays within.
    check_module(model.double(), x.double(), tolerance=1e-7, backends=["numpy"])


@pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])
@pytest.mark.parametrize("name", CHOSEN)
def test_inference_through_onnx(name, dynamo, tmp_path):
    pytest.importorskip("onnxscript", reason="needs onnx and onnxscript")
    if not dynamo and name.startswith("MobileViTV2"):
        pytest.skip("PyTorch's older exporter cannot write its fold")
    (model, x), path = build(name), tmp_path / "model.onnx"
    free = {"dynamic_shapes": [{0: "batch"}]} if dynamo else {"dynamic_axes": {"x": {0: "batch"}}}
    if not dynamo and name.startswith("Beit"):  # or that exporter fails
        free, x = {}, x[:2]
    if dynamo and name.startswith(("Beit", "SwinFor", "Wav2Vec2Conf")):  # or this one does
        model.set_attn_implementation("eager")
    options = {"dynamo": dynamo, "input_names": ["x"], **free}
    torch.onnx.export(Tensors(model).eval(), (x[:2],), path, **options)
    loaded = ht.onnx.load(path)
    results, _ = run(loaded.outputs, feeds_for(loaded, x), backends=["numpy"])
    with torch.no_grad():
        rounded = tensors_of(model(x))
        model.train().eval()  # which empties LeViT's cache
        exact = tensors_of(model.double()(x.double()))
    for got, theirs, want in zip(results, rounded, exact, strict=True):
        # A deep network with random weights magnifies rounding, in PyTorch too.
        assert error(got, want) < max(1e-5, 5 * error(theirs, want))


class Tensors(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return tensors_of(self.model(x))
