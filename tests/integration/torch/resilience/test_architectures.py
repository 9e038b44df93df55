"""Healthy training of many kinds of model is bit-identical when watched, and raises no alarm."""

import inspect

import pytest
import torch
import transformers
from torch import nn
from watched import unharmed

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("either_path")]

SMALL = {
    **dict.fromkeys(["hidden_size", "d_model", "n_embd", "embedding_size", "dim", "emb_dim", "pooler_hidden_size"], 16),
    **dict.fromkeys(["intermediate_size", "d_ff", "ffn_dim", "hidden_dim", "d_inner", "moe_intermediate_size"], 32),
    **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim", "shared_expert_intermediate_size", "image_size"], 32),
    **dict.fromkeys(["num_hidden_layers", "encoder_layers", "decoder_layers", "num_decoder_layers"], 2),
    **dict.fromkeys(["num_attention_heads", "num_key_value_heads", "num_experts_per_tok"], 2),
    **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], 2),
    **dict.fromkeys(["num_experts", "num_local_experts", "rotary_dim"], 4),
    **dict.fromkeys(["head_dim", "d_kv", "patch_size", "word_embed_proj_dim"], 8),
    "vocab_size": 64,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "decoder_start_token_id": 1,
}
ARCHITECTURES = {
    "CausalLM": "gpt2 gptj gpt_neox gpt_bigcode bloom opt llama mistral mixtral qwen2 qwen3 qwen2_moe gemma gemma2 phi "
    "phi3 falcon olmo stablelm starcoder2 mamba",
    "MaskedLM": "bert roberta albert electra distilbert deberta-v2 mpnet modernbert",
    "Seq2SeqLM": "t5 bart pegasus marian",
    "ImageClassification": "vit beit resnet convnext swin mobilenet_v2",
}
OWN_SIZES = {
    "resnet": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
    "convnext": {"hidden_sizes": [8, 8, 16, 16], "depths": [1, 1, 1, 1]},
    "swin": {"embed_dim": 8, "depths": [2, 1], "num_heads": [2, 2], "window_size": 2, "image_size": 32},
    "mobilenet_v2": {"depth_multiplier": 0.1, "finegrained_output": False},
}
OPTIMIZERS = [
    kind
    for kind in vars(torch.optim).values()
    if isinstance(kind, type) and kind not in (torch.optim.Optimizer, torch.optim.SparseAdam)
]


def small(name):
    usual = transformers.AutoConfig.for_model(name)
    stored = vars(usual)
    sizes = {usual.attribute_map.get(key, key): value for key, value in SMALL.items()}
    chosen = OWN_SIZES.get(name) or {key: value for key, value in sizes.items() if key in stored or key.endswith("_id")}
    return transformers.AutoConfig.for_model(name, **chosen)


def trained(parameters, loss, turn):
    """Three steps of one of the optimizers. Muon takes only matrices, and LBFGS needs the closure."""
    kind, parameters = OPTIMIZERS[turn % len(OPTIMIZERS)], list(parameters)
    optimizer = kind([weight for weight in parameters if weight.dim() == 2 or kind.__name__ != "Muon"], lr=1e-3)

    def closure():
        optimizer.zero_grad()
        (value := loss()).backward()
        return value

    for _ in range(3):
        if kind is torch.optim.LBFGS:
            optimizer.param_groups[0].update(max_iter=2)
            optimizer.step(closure)
        else:
            closure()
            optimizer.step()
    return parameters


CASES = [(task, name) for task, names in ARCHITECTURES.items() for name in names.split()]


@pytest.mark.parametrize(("task", "name"), CASES, ids=[name for _, name in CASES])
def test_an_architecture_of_transformers(task, name):
    def program():
        model = getattr(transformers, f"AutoModelFor{task}").from_config(small(name)).train()
        if task == "ImageClassification":
            batch = {"pixel_values": torch.randn(4, 3, 32, 32), "labels": torch.randint(2, (4,))}
        else:
            mask = torch.arange(8) < torch.tensor([[8], [5], [2]])
            tokens = torch.randint(3, 64, (3, 8)) * mask
            batch = {"input_ids": tokens, "attention_mask": mask.long(), "labels": tokens.masked_fill(~mask, -100)}
        return trained(model.parameters(), lambda: model(**batch).loss, CASES.index((task, name)))

    unharmed(program, steps=3)


def rand(*shape):
    return lambda: (torch.rand(*shape),)


def pair(*shape):
    return lambda: (torch.rand(*shape), torch.rand(*shape))


def signs():
    return torch.tensor([1.0, -1.0, 1.0, -1.0])


def classes():
    return torch.rand(4, 4), torch.arange(4)


def layer_cases():
    """The arguments of each class of torch.nn that needs some, and its inputs where a matrix will not do."""
    cases = {}
    for rank in (1, 2, 3):
        volume = rand(2, 4, *[4] * rank)
        sized = {"Conv": (4, 4, 3), "ConvTranspose": (4, 4, 3), "LazyConv": (4, 3), "LazyConvTranspose": (4, 3)}
        sized |= {"BatchNorm": (4,), "InstanceNorm": (4,), "LazyBatchNorm": (), "LazyInstanceNorm": (), "Dropout": ()}
        sized |= dict.fromkeys(["MaxPool", "AvgPool", "AdaptiveMaxPool", "AdaptiveAvgPool"], (2,))
        sized |= dict.fromkeys(["ReflectionPad", "ReplicationPad", "ZeroPad", "CircularPad"], (1,))
        sized |= {"ConstantPad": (1, 0.5), "LPPool": (2, 2), "FractionalMaxPool": (2, 2)}
        cases |= {f"{name}{rank}d": (arguments, volume) for name, arguments in sized.items()}
        pool = getattr(nn.functional, f"max_pool{rank}d")
        cases[f"MaxUnpool{rank}d"] = (2,), lambda pool=pool, volume=volume: pool(*volume(), 2, return_indices=True)
    image, sequence = rand(2, 4, 4, 4), rand(3, 2, 4)
    on_images = {"GroupNorm": (2, 4), "SyncBatchNorm": (4,), "Softmax2d": (), "Unfold": (2,), "FeatureAlphaDropout": ()}
    on_images |= dict.fromkeys(["LocalResponseNorm", "PixelShuffle", "PixelUnshuffle", "ChannelShuffle"], (2,))
    on_images |= dict.fromkeys(["Upsample", "UpsamplingNearest2d", "UpsamplingBilinear2d"], (8,))
    cases |= {name: (arguments, image) for name, arguments in {**on_images, "CrossMapLRN2d": (3,)}.items()}
    cases |= dict.fromkeys(["RNN", "GRU", "LSTM"], ((4, 4, 2), sequence))
    cases |= dict.fromkeys(["RNNCell", "GRUCell", "LSTMCell", "Linear"], ((4, 4), rand(4, 4)))
    cases |= dict.fromkeys(["LayerNorm", "RMSNorm", "LazyLinear"], ((4,), rand(4, 4)))
    cases |= dict.fromkeys(["Embedding", "EmbeddingBag"], ((8, 4), lambda: (torch.randint(8, (4, 3)),)))
    paired = "CosineSimilarity PairwiseDistance L1Loss MSELoss SmoothL1Loss HuberLoss KLDivLoss PoissonNLLLoss BCELoss"
    paired += " BCEWithLogitsLoss SoftMarginLoss MultiLabelSoftMarginLoss"
    cases |= dict.fromkeys(paired.split(), ((), pair(4, 4)))
    cases |= dict.fromkeys(["NLLLoss", "CrossEntropyLoss", "MultiMarginLoss"], ((), classes))
    triples = ["TripletMarginLoss", "TripletMarginWithDistanceLoss", "GaussianNLLLoss"]
    cases |= dict.fromkeys(triples, ((), lambda: torch.rand(3, 4, 4).unbind()))
    return cases | {
        "Threshold": ((0.5, 0.0), rand(4, 4)),
        "Unflatten": ((1, (2, 2)), rand(4, 4)),
        "Fold": ((3, 2), rand(2, 4, 4)),
        "Bilinear": ((4, 4, 4), pair(4, 4)),
        "MultiheadAttention": ((4, 2), lambda: sequence() * 3),
        "Transformer": ((4, 2, 1, 1, 8), pair(3, 2, 4)),
        "TransformerEncoderLayer": ((4, 2, 8), sequence),
        "TransformerDecoderLayer": ((4, 2, 8), pair(3, 2, 4)),
        "AdaptiveLogSoftmaxWithLoss": ((4, 4, [2]), classes),
        "LinearCrossEntropyLoss": ((4, 4), classes),
        "HingeEmbeddingLoss": ((), lambda: (torch.rand(4), signs())),
        "MarginRankingLoss": ((), lambda: (*pair(4)(), signs())),
        "CosineEmbeddingLoss": ((), lambda: (*pair(4, 4)(), signs())),
        "MultiLabelMarginLoss": ((), lambda: (torch.rand(1, 4), torch.tensor([[3, 0, -1, 1]]))),
        "CTCLoss": ((), lambda: (torch.rand(6, 2, 4), torch.tensor([[1, 2], [3, 1]]), (6, 5), (2, 2))),
    }


# Containers and bases, deprecated names, and the two stacks that Transformer is made of.
NO_LAYERS = "Module Container Sequential ModuleList ModuleDict ParameterList ParameterDict DataParallel RNNBase"
NO_LAYERS += " RNNCellBase NLLLoss2d TransformerEncoder TransformerDecoder"
LAYERS = [name for name, kind in inspect.getmembers(nn, inspect.isclass) if issubclass(kind, nn.Module)]
LAYERS = [name for name in LAYERS if name not in NO_LAYERS.split()]


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_of_torch_nn(name):
    arguments, make_inputs = layer_cases().get(name, ((), rand(4, 4)))

    def program():
        layer, gain, (first, *others) = getattr(nn, name)(*arguments), nn.Parameter(torch.eye(1) / 2), make_inputs()

        def loss():
            output = layer(first * gain[0] if first.is_floating_point() else first, *others)
            return (output[0] if isinstance(output, tuple) else output).square().mean()

        loss()  # a lazy layer makes its weights
        return [*trained([gain, *layer.parameters()], loss, LAYERS.index(name)), *layer.buffers()]

    unharmed(program, steps=3)
