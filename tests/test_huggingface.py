import copy
import subprocess
import sys
import warnings

import pytest
import torch
import transformers as hf
from torch import nn

import kan_kernels as kk
from kan_kernels.interop import from_pretrained

WORDS = {"input_ids": torch.arange(12).view(2, 6)}
IMAGES = {"pixel_values": torch.linspace(-2, 2, 2 * 3 * 64).sin().view(2, 3, 8, 8)}
SMALL = {"hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 2}
TEXT = {"vocab_size": 20, "intermediate_size": 12, **SMALL}
VISION = {"image_size": 8, "patch_size": 4, **SMALL}


def gpt2():
    tokens = {"vocab_size": 20, "bos_token_id": 0, "eos_token_id": 0}
    return hf.GPT2LMHeadModel(hf.GPT2Config(**tokens, **SMALL)).eval()


def bert():
    return hf.BertForSequenceClassification(hf.BertConfig(**TEXT)).eval()


def t5():
    return hf.T5EncoderModel(hf.T5Config(vocab_size=20, d_ff=12, d_kv=4, **SMALL)).eval()


def vit():  # it saves its layers under other names
    return hf.ViTForImageClassification(hf.ViTConfig(intermediate_size=12, **VISION)).eval()


def dinov2():  # it saves two linear layers as one
    return hf.Dinov2Model(hf.Dinov2Config(use_swiglu_ffn=True, **VISION)).eval()


def resnet():
    config = hf.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], layer_type="basic")
    return hf.ResNetForImageClassification(config).eval()


class Wave(kk.bases.Basis):
    size = 2

    def forward(self, x):
        return torch.stack([x.sin(), x.cos()], -1)


@torch.no_grad()
def trained(model):
    for name, weight in model.named_parameters():
        if name.endswith(("coefficients", "bias")):
            weight.normal_(0, 0.2)
    return model.eval()


@torch.no_grad()
def output(model):
    return model(**(WORDS if model.main_input_name == "input_ids" else IMAGES))[0]


def reloaded(model, folder, shard="1GB", **options):
    trained(model).save_pretrained(folder, max_shard_size=shard)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        loaded = from_pretrained(type(model), folder, **options)
    torch.testing.assert_close(output(loaded), output(model), rtol=0, atol=0)
    return loaded


def test_replace_linear_keeps_the_function_of_gpt2_and_trains_it():
    model = trained(gpt2())
    model.transformer.h[0].mlp.c_fc.weight.requires_grad_(False)
    before = output(model)
    with pytest.warns(UserWarning, match="lm_head .* tied"):
        kk.replace_linear(model)
    layers = [each for each in model.modules() if isinstance(each, kk.FusedKANLayer)]
    assert len(layers) == 8
    torch.testing.assert_close(output(model), before)
    model(**WORDS, labels=WORDS["input_ids"]).loss.backward()
    assert all(layer.coefficients.grad.any() for layer in layers)
    assert model.transformer.h[0].mlp.c_fc.base_weight.grad is None


@pytest.mark.parametrize("shard", ["1GB", "2KB"])
@pytest.mark.parametrize(
    ("build", "swap"),
    [
        (gpt2, lambda m: kk.replace_linear(m, "*.h.*", grid_size=7, grid_range=(-3, 3))),
        (bert, lambda m: kk.replace_linear(m.bert.encoder.layer, spline_order=2, outside="taper")),
        (t5, kk.replace_linear),
        (vit, lambda m: kk.replace_conv(kk.replace_linear(m), basis=kk.bases.Chebyshev(3))),
        (dinov2, kk.replace_linear),
        (resnet, lambda m: kk.replace_conv(m, grid_size=4)),
    ],
)
def test_a_saved_model_comes_back_but_not_through_transformers_alone(build, swap, shard, tmp_path):
    swap(model := build())
    loaded = reloaded(model, tmp_path / "first", shard)
    assert (len(list(tmp_path.glob("first/*.safetensors"))) > 1) == (shard == "2KB")
    reloaded(loaded, tmp_path / "second", shard)
    for folder in ("first", "second"):
        with pytest.raises(RuntimeError, match="mismatch"):
            type(model).from_pretrained(tmp_path / folder)


def test_a_new_process_needs_only_the_folder(tmp_path):
    model = trained(kk.replace_linear(gpt2(), "*.mlp.*"))
    mlp = model.transformer.h[1].mlp
    mlp.c_fc.update_grid(3 * torch.randn(100, 8))
    mlp.c_proj = mlp.c_proj.refine(9)
    model.save_pretrained(tmp_path, max_shard_size="4KB")
    script = """
import torch, transformers, kan_kernels as kk
model = kk.interop.from_pretrained(transformers.AutoModelForCausalLM, ".")
torch.save(model(torch.arange(12).view(2, 6)).logits, "logits.pt")
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
    assert b"LOAD REPORT" not in result.stderr
    torch.testing.assert_close(torch.load(tmp_path / "logits.pt"), output(model))


@pytest.mark.parametrize(
    "head",
    [
        lambda: kk.FusedKANLayer(8, 2, bias=False, base_activation=None),
        lambda: kk.BasisKANLayer(8, 2, basis=kk.bases.Gaussian(4, (-1, 3))),
        lambda: kk.BasisKANLayer(8, 2, basis=kk.bases.BSpline(4, outside="taper")),
    ],
)
def test_a_layer_that_was_put_in_by_hand(head, tmp_path):
    model = bert()
    model.classifier = head()
    reloaded(model, tmp_path)
    with pytest.raises(RuntimeError, match="mismatch"):
        type(model).from_pretrained(tmp_path)
    head().load_state_dict(model.classifier.state_dict())


@pytest.mark.parametrize("kind", [torch.nn.Linear, kk.FusedKANLayer])
def test_watching_for_such_layers_leaves_other_wrappers_alone(kind):
    layer, x = kind(3, 2), torch.randn(4, 3)
    torch.testing.assert_close(torch.compile(layer, backend="eager")(x), layer(x))


def test_a_subclass_that_swaps_its_own_head_needs_no_help(tmp_path):
    class Headed(hf.BertForSequenceClassification):
        def __init__(self, config):
            super().__init__(config)
            self.classifier = kk.FusedKANLayer(8, 2)

    model = trained(Headed(hf.BertConfig(**TEXT)))
    model.save_pretrained(tmp_path)
    assert output(Headed.from_pretrained(tmp_path)).equal(output(model))


@pytest.mark.parametrize(
    ("head", "cause"),
    [
        (lambda: kk.BasisKANLayer(8, 2, basis=Wave()), "basis Wave is your own"),
        (lambda: kk.FusedKANLayer(8, 2, base_activation=torch.sin), "activation is your own"),
        (lambda: kk.FusedRBFLayer(8, 2), "no spline or basis layer"),
        (lambda: nn.Sequential(nn.Linear(8, 3), kk.FusedKANLayer(3, 2)), "no linear layer"),
        (lambda: kk.KAN([8, 3, 2]), "no spline or basis layer|no linear layer"),
    ],
)
def test_other_modules_need_prepare(head, cause, tmp_path):
    def prepare(model):
        model.classifier = head()

    model = bert()
    prepare(model)
    model.save_pretrained(tmp_path / "head")
    with pytest.raises(RuntimeError, match="mismatch"):
        type(model).from_pretrained(tmp_path / "head")
    kk.replace_linear(model, "*.query")
    reloaded(model, tmp_path, prepare=prepare)
    with pytest.raises(ValueError, match=f"classifier.*({cause}).*prepare="):
        from_pretrained(type(model), tmp_path)
    with pytest.raises(RuntimeError, match="does not fit classifier"):
        from_pretrained(
            type(model), tmp_path, prepare=lambda m: setattr(m, "classifier", nn.Linear(8, 2))
        )


def test_a_folder_of_version_0_1_0_needs_prepare(tmp_path):
    model = trained(kk.replace_linear(bert(), "classifier"))
    newer = ("classifier._extra_state", "classifier.weight")
    state = {key: value for key, value in model.state_dict().items() if key not in newer}
    model.save_pretrained(tmp_path, state_dict=state)
    with pytest.raises(ValueError, match="without its options"):
        from_pretrained(type(model), tmp_path)
    loaded = from_pretrained(
        type(model), tmp_path, prepare=lambda m: kk.replace_linear(m, "classifier")
    )
    assert output(loaded).equal(output(model))


def test_heads_may_come_and_go(tmp_path):
    model = trained(kk.replace_linear(bert()))
    model.save_pretrained(tmp_path / "whole")
    model.bert.save_pretrained(tmp_path / "bare")
    assert output(from_pretrained(hf.AutoModel, tmp_path / "whole")).equal(output(model.bert))
    with pytest.warns(UserWarning, match="classifier.weight.* random"):
        headed = from_pretrained(type(model), tmp_path / "bare")
    assert output(headed.bert).equal(output(model.bert))

    with pytest.raises(RuntimeError, match="sizes of .*classifier"):
        from_pretrained(type(model), tmp_path / "whole", num_labels=5)
    options = {"num_labels": 5, "ignore_mismatched_sizes": True, "output_loading_info": True}
    with pytest.warns(UserWarning, match="classifier.weight.* random"):
        wider, report = from_pretrained(type(model), tmp_path / "whole", **options)
    assert output(wider).shape == (2, 5)
    assert {key for key, *_ in report["mismatched_keys"]} == {
        "classifier.weight",
        "classifier.bias",
    }


def test_half_precision_keeps_the_knots(tmp_path):
    model = trained(kk.replace_linear(bert(), grid_size=7))
    model.save_pretrained(tmp_path, variant="tuned", max_shard_size="4KB")
    loaded = from_pretrained(type(model), tmp_path, dtype=torch.bfloat16, variant="tuned")
    assert loaded.classifier.coefficients.dtype == torch.bfloat16
    assert loaded.classifier.knots.equal(model.classifier.knots)
    torch.testing.assert_close(output(loaded), output(model.bfloat16()))


def test_state_dicts_load_with_or_without_the_guard_and_a_plain_one_does_not():
    plain = bert()
    model, fresh = (kk.replace_linear(copy.deepcopy(plain)) for _ in range(2))
    state = trained(model).state_dict()
    copy.deepcopy(fresh).load_state_dict(state)
    del state["classifier.weight"]
    fresh.load_state_dict(state)
    assert output(fresh).equal(output(model))
    assert "classifier.weight" in fresh.load_state_dict(plain.state_dict(), False).unexpected_keys
    assert "0.weight" not in kk.replace_linear(nn.Sequential(nn.Linear(2, 2))).state_dict()


def test_the_trainer_trains_resumes_and_saves(tmp_path):
    rows = [{"input_ids": row, "labels": row} for row in WORDS["input_ids"]]
    start = kk.replace_linear(gpt2(), "*.mlp.*")

    def run(resume):
        arguments = hf.TrainingArguments(
            tmp_path, max_steps=4, save_steps=2, learning_rate=0.01, use_cpu=True, report_to=[]
        )
        model = copy.deepcopy(start)
        hf.Trainer(model, arguments, train_dataset=rows).train(resume)
        return output(model.eval())

    whole = run(None)
    assert not torch.allclose(whole, output(start), atol=1e-2)
    assert output(from_pretrained(type(start), tmp_path / "checkpoint-4")).equal(whole)
    torch.testing.assert_close(run(str(tmp_path / "checkpoint-2")), whole)
