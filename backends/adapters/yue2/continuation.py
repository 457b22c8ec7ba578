"""Going on from an earlier take: how much of it stays, and what the request takes over from it."""

from dataclasses import dataclass

from backends.adapters.request import given
from backends.adapters.yue2.protocol import FRAMES_PER_SECOND
from backends.adapters.yue2.request import Sampling, SongRequest
from backends.adapters.yue2.take import Take, load_take
from backends.errors import BadInput
from backends.units import clock_time

ADDED_FRAMES = 3 * 60 * FRAMES_PER_SECOND
"""The most that is added to a kept part which fills the longest length already."""


@dataclass(frozen=True)
class Continuation:
    """The first frames of a take, which the new song starts with."""

    take: Take
    frames: int

    @classmethod
    def of(cls, request: SongRequest) -> "Continuation | None":
        """None for a song that starts afresh."""
        if request.continue_from is None:
            return None
        take = load_take(request.continue_from)
        length = len(take.codes.ids)
        frames = length if request.keep_seconds is None else round(request.keep_seconds * FRAMES_PER_SECOND)
        if frames >= length + FRAMES_PER_SECOND:  # A player rounds the length that it shows.
            raise BadInput(
                f'"keep_seconds" is {request.keep_seconds:g}, but the take lasts {length / FRAMES_PER_SECOND:g} '
                "seconds. Lower it, or leave it out to keep them all.",
                field="keep_seconds",
            )
        return cls(take, min(frames, length))

    @property
    def codes(self) -> list[int]:
        return self.take.codes.ids[: self.frames]

    def under(self, request: SongRequest) -> tuple[SongRequest, list[str]]:
        """The request with what it leaves out taken from the take, and what it asks for in vain."""
        earlier = self.take.request
        sampling = (earlier.config.semantic or Sampling.checked({})).model_dump(exclude={"max_tokens", "min_tokens"})
        if request.config.semantic:
            sampling |= request.config.semantic.model_dump(exclude_none=True)
        config = {"semantic": Sampling(**sampling), "ode_steps": request.config.ode_steps or earlier.config.ode_steps}
        update: dict[str, object] = {"config": request.config.model_copy(update=config)}
        if request.style is None and request.tags is None:
            update["style"] = earlier.style
        for name in ("lyrics", "cfg_scale"):
            if getattr(request, name) is None:
                update[name] = getattr(earlier, name)

        notices = []
        if request.abc is None:
            update |= {"cot": earlier.cot, "cover": None, "transpose": request.transpose or earlier.transpose}
            update["instrumental"] = request.instrumental or earlier.instrumental
            if request.cover:
                notices.append('The take\'s own score is used, so "cover" is not listened to again.')
            elif request.cot not in ("full", earlier.cot):
                notices.append(f'The take\'s own score is used, so "cot" stays {earlier.cot}.')
        return request.model_copy(update=update), notices

    def with_room(self, request: SongRequest) -> tuple[SongRequest, list[str]]:
        """For a filled-in request: one whose longest length leaves something to write."""
        sampling = given(request.config.semantic)
        most = given(sampling.max_tokens)
        if most > self.frames:
            return request, []
        most = self.frames + min(most, ADDED_FRAMES)
        config = request.config.model_copy(update={"semantic": sampling.model_copy(update={"max_tokens": most})})
        notice = f"The kept part fills the longest length, so that is now {clock_time(most / FRAMES_PER_SECOND)}."
        return request.model_copy(update={"config": config}), [notice]

    def notices(self, request: SongRequest) -> list[str]:
        """For a filled-in request: why the result may not be what was hoped for."""
        take = self.take
        notices = []
        keeps_all = self.frames == len(take.codes.ids)
        if keeps_all and not take.codes.is_truncated:
            notices.append('The take came to its end, and may end there again. Set "keep_seconds" to before its outro.')
        is_alike = all(
            getattr(request, name) == getattr(take.request, name) for name in ("seed", "style", "lyrics", "transpose")
        )
        if is_alike and not keeps_all and request.abc is None:
            notices.append('With the take\'s own seed and words, the rest may come out the same. Change "seed".')
        if missing := sorted(set(take.lora_names) - {lora.path.name for lora in request.loras}):
            names = ", ".join(missing)[:200]
            notices.append(
                f'The take was made with {names}. Add that to "loras", or the new part will sound different.'
            )
        return notices
