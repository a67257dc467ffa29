"""PyTorch jobs to record traces from. None of them was used to tune Millpond."""

import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torchvision
import transformers

randrange = random.Random(5).randrange


def make_images(batch_size: int, side: int) -> Any:
    return torch.randn(batch_size, 3, side, side)


def make_tokens(batch_size: int, length: int) -> Any:
    return torch.randint(3, 1000, (batch_size, length))


def train(
    model: Any, generate_losses: Callable[[], Iterator[Any]], is_mixed_precision: bool = False
) -> None:
    optimizer = torch.optim.AdamW(model.parameters())
    losses = generate_losses()
    while True:
        with torch.autocast("cuda", torch.bfloat16, enabled=is_mixed_precision):
            loss = next(losses, None)
        if loss is None:
            return
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def train_efficientnet() -> None:
    model = torchvision.models.efficientnet_v2_s()
    train(model, lambda: (model(make_images(48, randrange(128, 301))).sum() for _ in range(10)))


def train_densenet() -> None:
    model = torchvision.models.densenet121()
    train(
        model,
        lambda: (model(make_images(randrange(16, 65), 224)).sum() for _ in range(8)),
        is_mixed_precision=True,
    )


def train_vit() -> None:
    model = torchvision.models.vit_b_16()
    train(
        model,
        lambda: (model(make_images(64, 224)).sum() for _ in range(10)),
        is_mixed_precision=True,
    )


def train_bert() -> None:
    model = transformers.BertForMaskedLM(transformers.BertConfig())
    batches = (make_tokens(32, randrange(48, 513)) for _ in range(24))
    train(
        model,
        lambda: (model(batch, labels=batch).loss for batch in batches),
        is_mixed_precision=True,
    )


def train_t5() -> None:
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(decoder_start_token_id=0))
    pairs = (
        (make_tokens(24, randrange(64, 700)), make_tokens(24, randrange(16, 200)))
        for _ in range(16)
    )
    train(model, lambda: (model(source, labels=target).loss for source, target in pairs))


def serve_requests() -> None:
    """Runs inference with three models on four streams."""
    torch.set_grad_enabled(False)
    zoo = torchvision.models
    models = [zoo.mobilenet_v3_large().eval(), zoo.regnet_y_3_2gf().eval(), zoo.swin_t().eval()]
    streams = [torch.cuda.Stream() for _ in range(4)]
    torch.cuda.synchronize()
    for _ in range(60):
        with torch.cuda.stream(streams[randrange(4)]):
            models[randrange(3)](make_images(randrange(4, 97), randrange(160, 385, 32)))


JOBS = {
    "efficientnet": train_efficientnet,
    "densenet": train_densenet,
    "vit": train_vit,
    "bert": train_bert,
    "t5": train_t5,
    "server": serve_requests,
}

if __name__ == "__main__":
    torch.set_default_device("cuda")
    JOBS[sys.argv[1]]()
