"""The autoencoder's structure, in the names of diffusers' `AutoencoderKLWan`."""

from dataclasses import dataclass

from backends.engine.weights.stored import Shape


@dataclass(frozen=True)
class Stage:
    """Residual blocks at one resolution, then maybe a change of resolution."""

    resnets: tuple[str, ...]
    resampler: str | None
    resamples_time: bool
    in_channels: int
    channels: int
    out_channels: int


@dataclass(frozen=True)
class VaeConfig:
    """The sizes of one of Wan's autoencoders."""

    latent_channels: int
    encoder_width: int
    decoder_width: int
    multipliers: tuple[int, ...]
    resnets_per_stage: int
    time_downsamples: tuple[bool, ...]
    patch: int
    has_shortcuts: bool
    """Whether each stage has a path around it that only averages or repeats."""
    latents_mean: tuple[float, ...]
    latents_std: tuple[float, ...]

    @property
    def space_stride(self) -> int:
        """Pixels along a side of one latent."""
        return self.patch << (len(self.multipliers) - 1)

    @property
    def time_stride(self) -> int:
        """Frames for each latent frame after the first."""
        return 1 << sum(self.time_downsamples)

    @property
    def pixel_channels(self) -> int:
        """Of a patch of pixels."""
        return 3 * self.patch**2

    def encoder_stages(self) -> list[Stage]:
        """From the finest to the coarsest."""
        widths = [self.encoder_width * factor for factor in (1, *self.multipliers)]
        count = self.resnets_per_stage
        stages = []
        for index, in_time in enumerate((*self.time_downsamples, None)):
            if self.has_shortcuts:
                names = [f"encoder.down_blocks.{index}.resnets.{number}" for number in range(count)]
                resampler = f"encoder.down_blocks.{index}.downsampler"
            else:
                *names, resampler = (f"encoder.down_blocks.{index * (count + 1) + n}" for n in range(count + 1))
            width = widths[index + 1]
            last = in_time is None
            stages.append(Stage(tuple(names), None if last else resampler, bool(in_time), widths[index], width, width))
        return stages

    def decoder_stages(self) -> list[Stage]:
        """From the coarsest to the finest."""
        widths = [self.decoder_width * factor for factor in reversed(self.multipliers)]
        channels = widths[0]
        stages = []
        for index, (width, in_time) in enumerate(zip(widths, (*self.time_downsamples[::-1], None), strict=True)):
            block = f"decoder.up_blocks.{index}"
            names = tuple(f"{block}.resnets.{number}" for number in range(self.resnets_per_stage + 1))
            resampler = None if in_time is None else block + (".upsampler" if self.has_shortcuts else ".upsamplers.0")
            out_channels = width // 2 if resampler and not self.has_shortcuts else width
            stages.append(Stage(names, resampler, bool(in_time), channels, width, out_channels))
            channels = out_channels
        return stages

    def encoder_shapes(self) -> dict[str, Shape]:
        """Each of the encoder's tensors, by name."""
        stages = self.encoder_stages()
        moments = 2 * self.latent_channels
        width = stages[-1].channels
        shapes = _conv("encoder.conv_in", self.pixel_channels, stages[0].in_channels, 3, 3, 3)
        for stage in stages:
            shapes |= _stage(stage, time_outputs=1)
        shapes |= _middle("encoder.mid_block", width) | {"encoder.norm_out.gamma": (width, 1, 1, 1)}
        return (
            shapes | _conv("encoder.conv_out", width, moments, 3, 3, 3) | _conv("quant_conv", moments, moments, 1, 1, 1)
        )

    def decoder_shapes(self) -> dict[str, Shape]:
        """Each of the decoder's tensors, by name."""
        stages = self.decoder_stages()
        latent = self.latent_channels
        shapes = _conv("post_quant_conv", latent, latent, 1, 1, 1)
        shapes |= _conv("decoder.conv_in", latent, stages[0].channels, 3, 3, 3)
        shapes |= _middle("decoder.mid_block", stages[0].channels)
        for stage in stages:
            shapes |= _stage(stage, time_outputs=2)
        shapes["decoder.norm_out.gamma"] = (stages[-1].channels, 1, 1, 1)
        return shapes | _conv("decoder.conv_out", stages[-1].channels, self.pixel_channels, 3, 3, 3)


def is_enlarging(name: str) -> bool:
    """Whether this is the weight of a convolution that follows upsampling in space."""
    return name.startswith("decoder.") and name.endswith(".resample.1.weight")


def _conv(name: str, inputs: int, outputs: int, *kernel: int) -> dict[str, Shape]:
    return {f"{name}.weight": (outputs, inputs, *kernel), f"{name}.bias": (outputs,)}


def _resnet(name: str, inputs: int, outputs: int) -> dict[str, Shape]:
    shapes: dict[str, Shape] = {f"{name}.norm1.gamma": (inputs, 1, 1, 1), f"{name}.norm2.gamma": (outputs, 1, 1, 1)}
    shapes |= _conv(f"{name}.conv1", inputs, outputs, 3, 3, 3) | _conv(f"{name}.conv2", outputs, outputs, 3, 3, 3)
    return shapes | (_conv(f"{name}.conv_shortcut", inputs, outputs, 1, 1, 1) if inputs != outputs else {})


def _middle(name: str, width: int) -> dict[str, Shape]:
    attention = f"{name}.attentions.0"
    shapes = _resnet(f"{name}.resnets.0", width, width) | _resnet(f"{name}.resnets.1", width, width)
    shapes[f"{attention}.norm.gamma"] = (width, 1, 1)
    return (
        shapes | _conv(f"{attention}.to_qkv", width, 3 * width, 1, 1) | _conv(f"{attention}.proj", width, width, 1, 1)
    )


def _stage(stage: Stage, time_outputs: int) -> dict[str, Shape]:
    shapes: dict[str, Shape] = {}
    for index, name in enumerate(stage.resnets):
        shapes |= _resnet(name, stage.channels if index else stage.in_channels, stage.channels)
    if stage.resampler:
        shapes |= _conv(f"{stage.resampler}.resample.1", stage.channels, stage.out_channels, 3, 3)
    if stage.resamples_time:
        shapes |= _conv(f"{stage.resampler}.time_conv", stage.channels, time_outputs * stage.channels, 3, 1, 1)
    return shapes
