"""The training loop of one process: alone, or as one rank of DistributedDataParallel."""

import copy
import ctypes
import io
import math
import platform
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import cv2
import torch
from torch import Tensor, distributed, nn
from torch.utils.data import DataLoader

from berryscope.bundles.checkpoint_paths import CHECKPOINT_FILE
from berryscope.errors import BerryscopeError
from berryscope.system.files import write_atomically
from berryscope_training.checkpoint import Checkpoint
from berryscope_training.data.augmentation.config import DEFAULT_AUGMENTATION, AugmentationConfig
from berryscope_training.data.training_dataset import Batch, TrainingDataset
from berryscope_training.engine.optimizer import build_optimizers
from berryscope_training.engine.options import RESUME_FILE
from berryscope_training.engine.progress import ProgressLogger, Validator

_WARMUP_FRACTION, _DECAY_FRACTION, _FINAL_LR_MULTIPLIER = 0.03, 0.75, 0.02
_MAX_GRADIENT_NORM = 10.0
_EMA_DECAY = 0.998
_SAVE_SECONDS = 60
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@dataclass(frozen=True)
class TrainingRecipe:
    """A model family's loss and hyperparameters."""

    loss_module: nn.Module
    """Maps a `Batch` to named losses, and owns the network."""
    crop_size: int
    batch_size: int
    learning_rate: float
    pixel_budget: float
    """The default length of training from scratch, in pixels of crops."""
    pretrained_lr_multiplier: tuple[str, float] = ("", 1.0)
    """A substring of the pretrained parameters' names, and their learning rate multiplier."""
    augmentation: AugmentationConfig = DEFAULT_AUGMENTATION
    use_muon: bool = False
    freeze_bn: bool = False
    """Keep the batch norm statistics, for images that are too similar to estimate new ones."""


@dataclass(frozen=True)
class TrainConfig:
    initial_checkpoint: Checkpoint
    recipe: TrainingRecipe
    dataset: TrainingDataset
    output_directory: Path
    """Receives the EMA checkpoint and the state for resuming."""
    devices: Sequence[str]
    epochs: float | None = None
    seconds: float | None = None
    """The duration, if `epochs` is None."""
    workers: int = 0
    seed: int = 0
    resume: bool = False
    compile: bool = False
    validate: Validator | None = None


def fit_model(config: TrainConfig) -> Checkpoint:
    """Train with one process for each of `config.devices`, and return the EMA checkpoint."""
    if len(config.devices) == 1:
        _Trainer(config, rank=0).train()
    else:
        rendezvous_file = (config.output_directory / ".rendezvous").resolve()
        rendezvous_file.unlink(missing_ok=True)
        torch.multiprocessing.spawn(_run_rank, (config, rendezvous_file), nprocs=len(config.devices))
    return Checkpoint.load(config.output_directory / CHECKPOINT_FILE)


def _run_rank(rank: int, config: TrainConfig, rendezvous_file: Path) -> None:
    backend = "gloo" if config.devices[rank] == "cpu" else "nccl"
    distributed.init_process_group(backend, rendezvous_file.as_uri(), rank=rank, world_size=len(config.devices))
    try:
        _Trainer(config, rank).train()
    finally:
        distributed.destroy_process_group()


class _Trainer:
    def __init__(self, config: TrainConfig, rank: int) -> None:
        self.config, self.rank, self.device = config, rank, torch.device(config.devices[rank])
        self.on_gpu = self.device.type == "cuda"
        if self.on_gpu:
            torch.cuda.set_device(self.device)
            torch.backends.cudnn.benchmark = True
        else:
            _disable_malloc_trim()
        # Copies, because processes that torch spawns would otherwise share these weights' memory.
        self.network, self.loss_module = copy.deepcopy((config.initial_checkpoint.network, config.recipe.loss_module))
        self.loss_module.to(self.device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
        for module in self.loss_module.modules():
            if config.recipe.freeze_bn and isinstance(module, nn.BatchNorm2d):
                module.eval()
        self.ema_model = copy.deepcopy(self.network).eval().requires_grad_(False)
        self.ema_tensors, self.model_tensors = (
            [value for value in model.state_dict().values() if value.is_floating_point()]
            for model in (self.ema_model, self.network)
        )
        self.parameters = [weight for weight in self.loss_module.parameters() if weight.requires_grad]
        self.autocast_dtype = _select_autocast_dtype(self.device)
        pretrained_name, multiplier = config.recipe.pretrained_lr_multiplier
        self.optimizers = build_optimizers(
            self.loss_module,
            lambda name: multiplier if pretrained_name in name else 1,
            config.recipe.use_muon,
            self.autocast_dtype,
        )
        self.scaler = torch.GradScaler(self.device.type, enabled=self.autocast_dtype == torch.float16)
        self.batch_size = math.ceil(config.recipe.batch_size / len(config.devices))
        self.steps, self.epoch, self.progress = 0, 0.0, 0.0
        if config.resume:
            self._restore_state()
        torch.manual_seed(hash((config.seed, rank, self.steps)))

        if config.compile:
            for part in self.loss_module.children():
                part.compile(dynamic=False)
        self.compute_losses: nn.Module = self.loss_module
        if len(config.devices) > 1:
            self.compute_losses = nn.parallel.DistributedDataParallel(self.loss_module, broadcast_buffers=False)

    def train(self) -> None:
        batches = self._iterate_batches()
        logger = (
            ProgressLogger(self.config.output_directory, self.config.validate, str(self.device), self.config.resume)
            if not self.rank
            else None
        )
        first_batch = next(batches)
        if logger:
            logger.save_batch_preview(first_batch, self.config.initial_checkpoint.spec)
        self._set_learning_rate()
        self._train_step(first_batch)  # untimed: loading and compiling would consume the warm-up
        last_save_time = start_time = time.monotonic()
        initial_progress = self.progress
        while self.progress < 1:
            self._set_learning_rate()
            # Reading losses and progress synchronizes with the GPU, so it is done only every few steps.
            step_losses = [self._train_step(batch) for batch in islice(batches, 10 if self.on_gpu else 1)]
            losses = {name: float(torch.stack([step[name] for step in step_losses]).mean()) for name in step_losses[0]}
            if not all(map(math.isfinite, losses.values())):
                raise BerryscopeError(f"{self.config.output_directory}: training diverged; lower --learning-rate")
            self.progress = self._synchronize_progress(initial_progress, time.monotonic() - start_time)
            if logger:
                logger.log_progress(self.progress, self._count_crops(), self.epoch, losses, self._get_ema_checkpoint())
                if self.progress >= 1 or time.monotonic() - last_save_time > _SAVE_SECONDS:
                    self._save_state(logger.attach_last_validation(self._get_ema_checkpoint()))
                    last_save_time = time.monotonic()

    def _iterate_batches(self) -> Iterator[Batch]:
        workers = self.config.workers if self.on_gpu else 0  # on a CPU the network needs every core
        return iter(
            DataLoader(
                self.config.dataset,
                self.batch_size,
                num_workers=workers,
                collate_fn=Batch.from_crops,
                pin_memory=self.on_gpu,
                worker_init_fn=_use_one_thread,
            )
        )

    def _train_step(self, batch: Batch) -> dict[str, Tensor]:
        with torch.autocast(self.device.type, self.autocast_dtype, enabled=self.autocast_dtype is not None):
            losses = self.compute_losses(batch.to(self.device))
        self.scaler.scale(torch.stack(list(losses.values())).sum()).backward()
        for optimizer in self.optimizers:
            self.scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(self.parameters, _MAX_GRADIENT_NORM, foreach=True)
        for optimizer in self.optimizers:
            self.scaler.step(optimizer)
            optimizer.zero_grad()
        self.scaler.update()
        self.steps += 1
        self.epoch += self.batch_size * len(self.config.devices) / self.config.dataset.epoch_length
        torch._foreach_lerp_(self.ema_tensors, self.model_tensors, max(1 - _EMA_DECAY, 9 / (self.steps + 8)))
        return {name: loss.detach() for name, loss in losses.items()}

    def _set_learning_rate(self) -> None:
        lr_multiplier = min(
            0.05 + self.progress / _WARMUP_FRACTION,
            1.0,
            max(_FINAL_LR_MULTIPLIER, (1 - self.progress) / _DECAY_FRACTION),
        )
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = self.config.recipe.learning_rate * group["share"] * lr_multiplier

    def _synchronize_progress(self, initial_progress: float, seconds: float) -> float:
        """Return the completed fraction of the run, as rank 0 computes it."""
        config = self.config
        progress = (
            round(self.epoch / config.epochs, 9)
            if config.epochs
            else initial_progress + seconds / (config.seconds or 1e-3)
        )
        if len(config.devices) == 1:
            return progress
        shared = torch.tensor(progress, dtype=torch.float64, device=self.device)
        distributed.broadcast(shared, 0)
        return float(shared)

    def _count_crops(self) -> int:
        return self.steps * self.batch_size * len(self.config.devices)

    def _get_ema_checkpoint(self) -> Checkpoint:
        return Checkpoint(self.config.initial_checkpoint.spec, self.ema_model)

    def _save_state(self, checkpoint: Checkpoint) -> None:
        state = io.BytesIO()
        parts = [part.state_dict() for part in self._get_stateful_objects()]
        torch.save({"parts": parts, "steps": self.steps, "epoch": self.epoch, "done": self.progress}, state)
        write_atomically(self.config.output_directory / RESUME_FILE, state.getvalue())
        checkpoint.save(self.config.output_directory / CHECKPOINT_FILE)

    def _restore_state(self) -> None:
        state = torch.load(self.config.output_directory / RESUME_FILE, self.device, weights_only=True)
        for part, saved in zip(self._get_stateful_objects(), state["parts"], strict=True):
            if saved:  # a scaler that was off has no state
                part.load_state_dict(saved)
        self.steps, self.epoch, self.progress = state["steps"], state["epoch"], state["done"]

    def _get_stateful_objects(self) -> list[nn.Module | torch.optim.Optimizer | torch.GradScaler]:
        return [self.loss_module, self.ema_model, self.scaler, *self.optimizers]


def _select_autocast_dtype(device: torch.device) -> torch.dtype | None:
    """Return the mixed-precision type, or None on a CPU that would only emulate bfloat16."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else None


def _disable_malloc_trim() -> None:
    """Keep freed blocks in glibc's heap; otherwise page faults take an eighth of each step."""
    if platform.libc_ver()[0] == "glibc":
        for setting in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(setting, 1 << 30)


def _use_one_thread(_worker: int) -> None:
    cv2.setNumThreads(1)
