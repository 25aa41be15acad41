"""Box-prompted instance masks with Segment Anything 2."""

from collections.abc import Iterator

import cv2
import numpy as np
import torch

from berryscope.errors import BerryscopeError
from berryscope.segment import Mask

_SAM_INPUT_SIZE = 1024
_MEAN, _STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)
_PROMPT_BATCH_SIZE = 16
_MIN_WINDOW_SIZE = 640
_BOX_MARGIN = 0.1
"""How far a mask may extend past its box, as a fraction of the box size."""


class SamMaskPredictor:
    def __init__(self, model: str, device: str) -> None:
        from transformers import Sam2Model, logging

        logging.set_verbosity_error()  # it warns that the published weights are those of the video model
        try:
            self._model = Sam2Model.from_pretrained(model).to(device).eval()
        except (OSError, ValueError) as error:
            cause = str(error).partition("\n")[0]
            raise BerryscopeError(f"{model}: cannot be loaded ({cause}); pass its directory as --sam") from error
        self._device = device

    def __call__(self, bgr: np.ndarray, boxes: np.ndarray) -> list[Mask]:
        masks = {}
        for (x0, y0, x1, y1), rows in plan_windows(boxes, bgr.shape[1], bgr.shape[0]):
            window_masks = self._predict_window(bgr[y0:y1, x0:x1], boxes[rows] - (x0, y0, x0, y0))
            for row, (x, y, pixels) in zip(rows, window_masks, strict=True):
                masks[row] = Mask(x + x0, y + y0, pixels)
        return [masks[row] for row in range(len(boxes))]

    @torch.inference_mode()
    def _predict_window(self, bgr: np.ndarray, boxes: np.ndarray) -> Iterator[Mask]:
        size = np.array(bgr.shape[1::-1])
        interpolation = cv2.INTER_AREA if size.min() > _SAM_INPUT_SIZE else cv2.INTER_LINEAR
        rgb = cv2.resize(bgr, (_SAM_INPUT_SIZE, _SAM_INPUT_SIZE), interpolation=interpolation)[..., ::-1]
        embeddings = self._model.get_image_embeddings(self._to_batch_tensor(((rgb - _MEAN) / _STD).transpose(2, 0, 1)))
        for start in range(0, len(boxes), _PROMPT_BATCH_SIZE):
            batch = boxes[start : start + _PROMPT_BATCH_SIZE]
            prompts = self._to_batch_tensor(batch * _SAM_INPUT_SIZE / np.tile(size, 2))
            outputs = self._model(image_embeddings=embeddings, input_boxes=prompts, multimask_output=False)
            for logits, box in zip(outputs.pred_masks[0, :, 0].float().cpu().numpy(), batch, strict=True):
                yield _crop_mask_to_box(box, logits, size)

    def _to_batch_tensor(self, values: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(values[None]).to(self._device, self._model.dtype)


def plan_windows(boxes: np.ndarray, width: int, height: int) -> Iterator[tuple[list[int], list[int]]]:
    """Yield xyxy crops, each with the indices of its boxes. SAM's 256 x 256 mask is too coarse for a whole bush."""
    size, box_sizes = np.array([width, height]), (boxes[:, 2:] - boxes[:, :2]).max(axis=1)
    is_unassigned = np.ones(len(boxes), bool)
    while is_unassigned.any():
        first = np.flatnonzero(is_unassigned)[boxes[is_unassigned, :2].sum(axis=1).argmin()]
        window_size = max(_MIN_WINDOW_SIZE, 4 * box_sizes[first])
        extent = np.where(size <= 1.5 * window_size, size, np.ceil(window_size)).astype(int)
        low = (boxes[first, :2] - window_size / 5).clip(0, size - extent).astype(int)
        margin = _BOX_MARGIN * box_sizes[:, None]
        inside = ((boxes[:, :2] - margin).clip(0) >= low) & ((boxes[:, 2:] + margin).clip(max=size) <= low + extent)
        is_resolved = (box_sizes * 32 >= window_size) | (window_size == _MIN_WINDOW_SIZE)
        rows = np.flatnonzero(is_unassigned & inside.all(axis=1) & is_resolved)
        is_unassigned[rows] = False
        yield [*low.tolist(), *(low + extent).tolist()], rows.tolist()


def _crop_mask_to_box(box: np.ndarray, logits: np.ndarray, size: np.ndarray) -> Mask:
    """Upsample `logits`, which cover an image of `size` (width, height), and threshold them within the padded box."""
    margin = _BOX_MARGIN * (box[2:] - box[:2])
    low, high = np.floor(box[:2] - margin).clip(0).astype(int), np.ceil(box[2:] + margin).clip(max=size).astype(int)
    step = size / logits.shape[::-1]
    matrix = np.column_stack([np.diag(step), (step - 1) / 2 - low])
    pixels = cv2.warpAffine(logits, matrix, (high - low).tolist(), borderMode=cv2.BORDER_REPLICATE) > 0
    return Mask.from_pixels(pixels, *low)
