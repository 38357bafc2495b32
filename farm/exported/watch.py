"""The scores of a batch that a user's own model is reading or generating."""

from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from farm.data.positions import PROMPT_END
from farm.data.prompt_format import LAST_ASSISTANT
from farm.errors import FarmError
from farm.exported.reading import Reading

Mask = Bool[Tensor, "row column"]


class Seen(NamedTuple):
    """What is kept of the tokens that the model has read."""

    parts: tuple[tuple[Float[Tensor, "row column channel"], Mask], ...] = ()
    columns: int = 0
    """Padding included."""
    prompt_columns: int = 0


class Watch:
    """Holds a few numbers for each token of the model's latest batch, and pools them when asked."""

    def __init__(self, reading: Reading) -> None:
        reading.refuse_pairs("be attached")
        self._position, self._threshold = reading.position, reading.card.threshold
        is_chat = reading.card.form.kind == "messages" and not reading.is_format_1
        if (span := self._position.span) and not (is_chat and span == LAST_ASSISTANT):
            raise FarmError(
                f'This probe reads "{span}", which tokens alone do not show. Attach a probe of '
                "last, mean, all, prompt-end or last-assistant."
            )
        self._probe, self._device = reading.probe, torch.device("cpu")
        self._stopped: Float[Tensor, " row"] | None = None
        """The columns that each row had when it was stopped, or infinity."""
        self.seen, self.is_generating = Seen(), False

    @property
    def scores(self) -> Float[np.ndarray, " row"]:
        """Gives each row's log-odds so far. It is NaN until the row has a token that is read."""
        self._refuse_lone_prompt()
        return self._scores().cpu().numpy()

    @property
    def flagged(self) -> Bool[np.ndarray, " row"]:
        """Tells which rows' scores so far are above the probe's threshold."""
        self._refuse_lone_prompt()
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
        flagged = self._flagged()
        now = torch.where(flagged, self.seen.columns, torch.inf)
        self._stopped = now if self._stopped is None else now.minimum(self._stopped)
        return flagged.to(input_ids.device)

    def add(self, stream: Float[Tensor, "row column width"], is_token: Mask) -> None:
        # Apple's GPUs have no float64.
        device = torch.device("cpu") if stream.is_mps else stream.device
        if device != self._device:
            self._probe, self._device = self._probe.to(device), device
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            features = self._probe.features(stream.detach().to(device).flatten(0, 1))
        is_token = is_token.to(device)
        if self._stopped is not None and self.is_generating:
            columns = torch.arange(stream.shape[1], device=device) + self.seen.columns
            is_token = is_token & (columns < self._stopped[:, None])
        parts = *self.seen.parts, (features.view(*stream.shape[:2], -1), is_token)
        self.seen = self.seen._replace(parts=parts, columns=self.seen.columns + stream.shape[1])

    def crop(self, columns: int) -> None:
        """Forgets all later tokens, as a model's cache does with a draft that it rejects."""
        if columns < self.seen.columns:
            features, is_token = self._whole()
            parts = ((features[:, :columns], is_token[:, :columns]),)
            self.seen = self.seen._replace(parts=parts, columns=columns)

    def start_generating(self) -> None:
        self._stopped, self.is_generating = None, True

    def _refuse_lone_prompt(self) -> None:
        is_prompt = self.seen.parts and self.seen.columns <= self.seen.prompt_columns
        if self._position.span and is_prompt and not self.is_generating:
            raise FarmError(
                "This probe reads the answer, and the model has read only a prompt. Generate with "
                "a cache, or give a finished chat to `score`."
            )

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
            is_prompt = (
                torch.arange(self.seen.columns).to(is_read.device) < self.seen.prompt_columns
            )
            is_read = is_read & (~is_prompt if position.span else is_prompt)
        order = is_read.cumsum(dim=1)
        is_last = order == order[:, -1:]
        if position.pool == "last":
            return features, is_read & is_last
        has_sink = not (position.span or position.with_first)
        return features, is_read & ((order > 1) | is_last) if has_sink else is_read

    def _whole(self) -> tuple[Float[Tensor, "row column channel"], Mask]:
        if not (parts := self.seen.parts):
            raise FarmError("The model has not run since the probe was attached. Run it first.")
        if len(parts) > 1:
            features, is_token = (torch.cat(own, dim=1) for own in zip(*parts, strict=True))
            self.seen = self.seen._replace(parts=((features, is_token),))
        return self.seen.parts[0]
