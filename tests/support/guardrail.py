"""A double of NVIDIA's guardrail, for tests and benchmarks."""

from types import SimpleNamespace


class GuardrailDouble:
    """The parts of cosmos_guardrail 0.3.2's `CosmosSafetyChecker` that we call, with its answers and its habits."""

    def __init__(self):
        self.texts, self.slices, self.fault = [], [], None
        models = [SimpleNamespace(is_safe=self._blocklist), SimpleNamespace(is_safe=self._language_model)]
        self.text_guardrail = SimpleNamespace(safety_models=models)

    def _blocklist(self, prompt):
        self.texts.append(prompt)
        if "*" in (censored := prompt.replace("darn", "****")):
            return False, f"Prompt blocked by censorship: Censored Prompt: {censored}"
        if "bleeding" in prompt:
            return False, f"Prompt blocked by exact match blocklist: Prompt: {prompt}, Exact Match Word: bleeding"
        return True, "Input is safe"

    def _language_model(self, prompt):
        return True, "Unexpected error occurred when running Qwen3Guard guardrail." if self.fault == "text" else ""

    def to(self, device):
        """The stock pipelines move it."""

    def check_text_safety(self, prompt):
        return all(model.is_safe(prompt)[0] for model in self.text_guardrail.safety_models)

    def check_video_safety(self, frames):
        self.slices.append(frames.shape)
        if self.fault == "frames raise":
            raise MemoryError
        if self.fault == "frames blocked" and len(self.slices) > 1:
            return None
        frames[:, :4, :4] = 7  # A face is pixelated in place.
        return frames
