"""The scores of a batch that a user's own model is reading or generating."""

from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from farm.data.positions import PROMPT_END
from farm.data.prompt_format import ASSISTANT, LAST_ASSISTANT
from farm.errors import FarmError
from farm.exported.reading import Reading

Mask = Bool[Tensor, "row column"]


class Watch:
    """Holds a few numbers for each token of the model's latest batch, and pools them when asked."""

    def __init__(self, reading: Reading) -> None:
        reading.refuse_pairs("be attached")
        self._position, self._threshold = reading.position, reading.card.threshold
        is_chat = reading.card.form.kind == "messages" and not reading.is_format_1
        if (span := self._position.span) and not (is_chat and span in (ASSISTANT, LAST_ASSISTANT)):
            raise FarmError(
                f'This probe reads "{span}", which tokens alone do not show. Attach a probe of '
                "last, mean, all, prompt-end or an assistant turn."
            )
        self._probe, self._device = reading.probe, torch.device("cpu")
        self._parts: list[tuple[Float[Tensor, "row column channel"], Mask]] = []
        self._stopped: Bool[Tensor, " row"] | None = None
        self.columns = self.prompt_columns = 0
        """How many the model has read, padding included; and how many of those are the prompt."""

    @property
    def scores(self) -> Float[np.ndarray, " row"]:
        """Gives each row's log-odds so far. It is NaN until the row has a token that is read."""
        return self._scores().cpu().numpy()

    @property
    def flagged(self) -> Bool[np.ndarray, " row"]:
        """Tells which rows' scores so far are above the probe's threshold."""
        return self._flagged().cpu().numpy()

    @property
    def token_scores(self) -> Float[np.ndarray, "row column"]:
        """Gives each token's part in its row's score, in the columns of the model's input.

        It is NaN for padding, and for the other tokens that are not read.
        """
        features, is_read = self._read()
        scores = torch.full_like(features[..., 0], torch.nan)
        for row in is_read.any(dim=1).nonzero()[:, 0].tolist():
            scores[row, is_read[row]] = self._probe.token_scores(features[row, is_read[row]])
        return scores.cpu().numpy()

    def stop_flagged(self, input_ids: Tensor, *_: Any, **__: Any) -> Bool[Tensor, " row"]:
        """Ends each row once it is flagged. Pass it to `generate` among `stopping_criteria`."""
        self.crop(input_ids.shape[1] - 1)
        self._stopped = self._flagged()
        return self._stopped.to(input_ids.device)

    def add(self, stream: Float[Tensor, "row column width"], is_token: Mask) -> None:
        # Apple's GPUs have no float64.
        device = torch.device("cpu") if stream.is_mps else stream.device
        if device != self._device:
            self._probe, self._device = self._probe.to(device), device
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            features = self._probe.features(stream.detach().to(device).flatten(0, 1))
        is_token = is_token.to(device)
        if self._stopped is not None:
            is_token = is_token & ~self._stopped[:, None]
        self._parts.append((features.view(*stream.shape[:2], -1), is_token))
        self.columns += stream.shape[1]

    def crop(self, columns: int) -> None:
        """Forgets all later tokens, as a model's cache does with a draft that it rejects."""
        if not columns:
            self._parts, self._stopped, self.columns = [], None, 0
        elif columns < self.columns:
            features, is_token = self._whole()
            self._parts, self.columns = [(features[:, :columns], is_token[:, :columns])], columns

    def resume(self) -> None:
        """Lets rows that were stopped take tokens again."""
        self._stopped = None

    def _flagged(self) -> Bool[Tensor, " row"]:
        if self._threshold is None:
            raise FarmError("This probe has no threshold. Export it with --fpr or --calibrate.")
        return self._scores() > self._threshold

    def _scores(self) -> Float[Tensor, " row"]:
        features, is_read = self._read()
        lengths = is_read.sum(dim=1)
        scores = torch.full_like(lengths, torch.nan, dtype=features.dtype)
        if len(read := features[is_read]):
            if not read.isfinite().all():
                raise FarmError("The model gives NaN or infinity. Use a dtype with more range.")
            scores[lengths > 0] = self._probe.pool(read, lengths[lengths > 0])
        return scores

    def _read(self) -> tuple[Float[Tensor, "row column channel"], Mask]:
        """Picks the position's tokens, as `Encoding.locate` does."""
        (features, is_read), position = self._whole(), self._position
        if position.span or position.name == PROMPT_END.name:
            is_prompt = torch.arange(self.columns, device=is_read.device) < self.prompt_columns
            is_read = is_read & (~is_prompt if position.span else is_prompt)
        order = is_read.cumsum(dim=1)
        is_last = order == order[:, -1:]
        if position.pool == "last":
            return features, is_read & is_last
        has_sink = not (position.span or position.with_first)
        return features, is_read & ((order > 1) | is_last) if has_sink else is_read

    def _whole(self) -> tuple[Float[Tensor, "row column channel"], Mask]:
        if not self._parts:
            raise FarmError("The model has not run since the probe was attached. Run it first.")
        if len(self._parts) > 1:
            features, is_token = (
                torch.cat(parts, dim=1) for parts in zip(*self._parts, strict=True)
            )
            self._parts = [(features, is_token)]
        return self._parts[0]
